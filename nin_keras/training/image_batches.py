"""Batches for a user's call of `fit`, with images decoded and resized exactly as in every export."""

import math
from typing import Any

import keras
import numpy as np

from nin_keras.config.settings import DATA_GROUP, validate_overrides
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.options import parse_label_options
from nin_keras.data.sources import build_manifest, load_data
from nin_keras.data.splits import prepare_splits
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.errors import NINError
from nin_keras.images.decoding import convert_channels
from nin_keras.images.image_rule import ImageRule
from nin_keras.utils.console import log_message


class ImageBatches(keras.utils.PyDataset):
    """The batches of one split, as uint8 images and their labels. The training split is reshuffled every epoch.

    Pass the attributes `input_shape`, `class_names` and `image_rule` to a model builder, such as `build_mpnin`.
    """

    def __init__(self, dataset: Dataset, split: str, batch_size: int, seed: int) -> None:
        super().__init__()
        self.input_shape: tuple[int, int, int] = dataset.images.shape
        self.class_names: list[str] = dataset.class_names
        self.image_rule: ImageRule = dataset.images.image_rule
        self.batch_size = batch_size
        # `dataset` itself is not stored, since its source may not be picklable for worker processes.
        self._pixels = dataset.images.pixels
        self._labels = dataset.labels.astype("int32")
        self._sample_indices = dataset.splits[split]
        self._shuffle_generator = np.random.default_rng(seed) if split == "train" else None
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self._sample_indices) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        batch_starts = range(0, len(self._sample_indices), self.batch_size)
        start = batch_starts[index]  # supports a negative index, and raises IndexError beyond the end
        batch_indices = self._sample_indices[start : start + self.batch_size]
        return convert_channels(self._pixels[batch_indices], self.input_shape[2]), self._labels[batch_indices]

    def on_epoch_end(self) -> None:
        if self._shuffle_generator:
            self._sample_indices = self._shuffle_generator.permutation(self._sample_indices)


@expand_settings_signature(group=DATA_GROUP)
def image_batches(
    data: Any = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int = 32,
    *,
    validation_fraction: float = 0.2,
    seed: int = 0,
    **settings: Any,
) -> tuple[ImageBatches, ImageBatches]:
    """Return training and validation batches for `fit`. A test split is not included, and remains for `evaluate`.

    Args:
        data: Anything that `train` accepts, such as a directory with one subdirectory per class.
        image_size: The size of a square, or `(height, width)`. The default is the same as in `train`.
        batch_size: The number of images per batch.
        validation_fraction: The fraction of each class to hold out, if the data has no validation split.
        seed: The seed for shuffling the training images.
        **settings: The data settings of `train`.

    Returns:
        A `PyDataset` for training and one for validation. Each has the attributes `input_shape`, `class_names` and
        `image_rule`, to pass to a model builder.

    >>> training, validation = image_batches("photos", 16)
    >>> training.input_shape, training.class_names
    ((16, 16, 3), ['blue', 'green', 'red'])
    """
    overrides = validate_overrides(
        {"image_size": image_size, "batch_size": batch_size, "validation_fraction": validation_fraction}
    )
    manifest = build_manifest(data, parse_label_options(settings))
    log_message(format_summary(summarize_manifest(manifest)))
    dataset = load_data(manifest, overrides.get("image_size"), verbose=True)
    dataset = prepare_splits(dataset, validation_fraction)
    if "validation" not in dataset.splits:
        raise NINError("The data has no validation split, so `validation_fraction` must be above 0.")
    for line in summarize_audit(dataset):
        log_message(line)
    return ImageBatches(dataset, "train", batch_size, seed), ImageBatches(dataset, "validation", batch_size, seed)
