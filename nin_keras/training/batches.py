"""Training and validation batches, all of one shape.

A training batch depends only on the seed, the step and any recorded losses, so a resumed run sees the same data.
"""

import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor

import keras
import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.training.devices import get_process_rank
from nin_keras.utils.arrays import group_indices

HORIZONTAL_FLIP = np.array([[-1, 0, 1], [0, 1, 0]], "float32")  # in the format of `Augmentation`'s transforms
PREFETCH_BATCH_COUNT = 2
HARD_EXAMPLE_FRACTION = 0.8  # the fraction of an epoch that `skip_easy` fills with the highest losses


def _get_process_shard(global_batch: np.ndarray) -> np.ndarray:
    """Return the slice of `global_batch` that this process handles."""
    process_index, process_count = get_process_rank()
    return np.split(global_batch, process_count)[process_index]


class TrainingBatches(keras.utils.PyDataset):
    """The batches of one epoch at a time, taken from an endless sequence of shuffled passes over the samples.

    A "position" is an index into `sample_indices`. `epoch_positions` lists the current epoch's samples in order.

    Args:
        dataset: Provides the samples, which are those in `splits.optimization_indices`.
        batch_size: The number of samples per step, over all processes.
        steps_per_epoch: The number of batches in an epoch.
        seed: Determines the order of the samples.
        balance: Whether to sample all classes equally often.
        alternate_flip: Whether to flip each image horizontally on every second visit.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        steps_per_epoch: int,
        seed: tuple[int, ...],
        balance: bool,
        alternate_flip: bool = False,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.batch_size = batch_size
        self.steps_per_epoch = steps_per_epoch
        self.seed = seed
        self.sample_indices = dataset.splits.optimization_indices
        positions = np.arange(len(self.sample_indices))
        # Every stratum is sampled equally often. Without `balance`, all samples form a single stratum.
        self._positions_by_stratum = (
            group_indices(positions, dataset.targets.strata[self.sample_indices]) if balance else [positions]
        )
        # 1 for each image that is flipped on its first visit, and 0 for the others.
        self._initial_flips = np.random.default_rng(seed).integers(0, 2, len(positions)) if alternate_flip else None
        self._executor = ThreadPoolExecutor(1)
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        """Switch to the batches of `epoch`."""
        epoch_size = self.steps_per_epoch * self.batch_size
        sequence_indices = epoch * epoch_size + np.arange(epoch_size)
        pass_indices, offsets = np.divmod(sequence_indices, len(self.sample_indices))
        positions_by_pass = [
            self._shuffle_positions(int(pass_index))[offsets[pass_indices == pass_index]]
            for pass_index in np.unique(pass_indices)
        ]
        self._set_epoch_samples(np.concatenate(positions_by_pass), visit_counts=pass_indices)

    def select_hard_examples(self, epoch: int, losses: np.ndarray, visit_counts: np.ndarray) -> np.ndarray:
        """Switch to the batches of an epoch that holds the samples with the highest losses, and some random others.

        Args:
            epoch: Seeds the selection.
            losses: Each sample's loss, by position.
            visit_counts: The number of epochs that have included each sample, by position.

        Returns:
            A weight for each sample of the epoch: the fraction of its stratum that it represents.
        """
        generator = np.random.default_rng((*self.seed, epoch))
        epoch_size = self.steps_per_epoch * self.batch_size
        stratum_count = len(self._positions_by_stratum)
        count_per_stratum = math.ceil(epoch_size / stratum_count)
        selected_positions, weights = [], []
        for stratum_positions in self._positions_by_stratum:
            stratum_size = len(stratum_positions)
            shuffled_positions = generator.permutation(stratum_positions)  # breaks ties between equal losses
            ranked_positions = shuffled_positions[np.argsort(-losses[shuffled_positions], kind="stable")]
            hard_count = int(HARD_EXAMPLE_FRACTION * count_per_stratum) if count_per_stratum < stratum_size else 0
            hard_positions, easy_positions = np.split(ranked_positions, [hard_count])
            random_positions = np.resize(generator.permutation(easy_positions), count_per_stratum - hard_count)
            selected_positions += [hard_positions, random_positions]
            weights += [
                np.full(hard_count, 1 / stratum_size),
                np.full(len(random_positions), len(easy_positions) / len(random_positions) / stratum_size),
            ]
        order = generator.permutation(count_per_stratum * stratum_count)[:epoch_size]
        epoch_positions = np.concatenate(selected_positions)[order]
        self._set_epoch_samples(epoch_positions, visit_counts[epoch_positions])
        return np.concatenate(weights)[order]

    def _shuffle_positions(self, pass_index: int) -> np.ndarray:
        """Return the positions of one pass in random order, with the same number from every stratum."""
        generator = np.random.default_rng((*self.seed, pass_index))
        count_per_stratum = math.ceil(len(self.sample_indices) / len(self._positions_by_stratum))
        resampled_positions = [
            np.resize(generator.permutation(stratum_positions), count_per_stratum)
            for stratum_positions in self._positions_by_stratum
        ]
        return generator.permutation(np.concatenate(resampled_positions))

    def _set_epoch_samples(self, positions: np.ndarray, visit_counts: np.ndarray) -> None:
        """Make `positions` the current epoch. `visit_counts` has an entry for each, which determines its flip."""
        self.epoch_positions = positions
        if self._initial_flips is None:
            is_flipped = np.zeros(len(positions), bool)
        else:
            is_flipped = (self._initial_flips[positions] + visit_counts) % 2 == 1
        indices_by_step = self.sample_indices[positions].reshape(self.steps_per_epoch, -1)
        flips_by_step = is_flipped.reshape(self.steps_per_epoch, -1)

        @functools.lru_cache(PREFETCH_BATCH_COUNT + 1)
        def request_batch(step: int) -> Future[tuple[np.ndarray, np.ndarray]]:
            sample_indices = _get_process_shard(indices_by_step[step])
            return self._executor.submit(self._load_batch, sample_indices, _get_process_shard(flips_by_step[step]))

        self._request_batch = request_batch

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the batch at `index`, and prefetch the next ones in another thread so that no step waits."""
        end_step = min(index + PREFETCH_BATCH_COUNT + 1, len(self))
        current_batch, *_ = (self._request_batch(step) for step in range(index, end_step))
        return current_batch.result()

    def _load_batch(self, sample_indices: np.ndarray, is_flipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, labels = self.dataset.images.read(sample_indices), self.dataset.targets.get_batch(sample_indices)
        if is_flipped.any():
            reversed_columns = np.arange(images.shape[2])[::-1]
            images[is_flipped] = images[is_flipped].take(reversed_columns, axis=2)
            if self.dataset.task.has_spatial_annotations:
                transforms = np.tile(HORIZONTAL_FLIP, (is_flipped.sum(), 1, 1))
                flipped_labels = self.dataset.task.transform_annotations(labels[is_flipped], transforms)
                labels[is_flipped] = keras.ops.convert_to_numpy(flipped_labels)
        return images, labels


class ValidationBatches(keras.utils.PyDataset):
    """The batches of the validation split. The last one is padded with samples whose weight is 0."""

    def __init__(self, dataset: Dataset, batch_size: int) -> None:
        super().__init__()
        self.dataset = dataset
        sample_indices = dataset.splits["validation"]
        sample_count = len(sample_indices)
        batch_count = math.ceil(sample_count / batch_size)
        padded_count = batch_count * batch_size
        self._indices_by_step = np.resize(sample_indices, (batch_count, batch_size))
        is_real_sample = np.arange(padded_count).reshape(batch_count, batch_size) < sample_count
        # Keras divides the loss by the padded count, so the weights of the real samples make up for the padding.
        self._weights_by_step = (is_real_sample * padded_count / sample_count).astype("float32")

    def __len__(self) -> int:
        return len(self._indices_by_step)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sample_indices = _get_process_shard(self._indices_by_step[index])
        weights = _get_process_shard(self._weights_by_step[index])
        return self.dataset.images.read(sample_indices), self.dataset.targets.get_batch(sample_indices), weights
