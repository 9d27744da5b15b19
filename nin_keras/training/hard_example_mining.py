"""Hard example mining for `skip_easy`: filling each epoch mostly with the samples that have the highest losses."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nin_keras.tasks import Task
from nin_keras.training.batches import TrainingBatches
from nin_keras.utils.arrays import Tensor

# Below this accuracy, the highest losses may be mostly label errors, so the least visited samples are selected instead.
MIN_ACCURACY_FOR_MINING = 0.7


class PerSampleLossTracker(keras.metrics.Metric):
    """Records each sample's loss and accuracy during an epoch, without copying them off the device.

    `entries[step, index_in_batch]` holds the two values of a sample.
    """

    def __init__(self, task: Task, steps_per_epoch: int, batch_size: int) -> None:
        super().__init__(name="per_sample_loss", dtype="float32")
        self.task = task
        self.steps_per_epoch = steps_per_epoch
        # The extra step receives the validation batches, which follow the training batches.
        self.entries = self.add_variable((steps_per_epoch + 1, batch_size, 2), "zeros", name="entries")
        self.step = self.add_variable((), "zeros", name="step")

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        losses = self.task.compute_loss(labels, logits)
        sample_accuracies = self.task.compute_sample_metric(labels, logits)
        batch_entries = ops.stack([losses, sample_accuracies], axis=-1)
        step = ops.cast(ops.minimum(self.step, self.steps_per_epoch), "int32")
        start_indices = ops.stack([step, _get_replica_offset(batch_entries), 0])
        self.entries.assign(ops.slice_update(self.entries.value, start_indices, batch_entries[None]))
        self.step.assign(self.step + 1)

    def result(self) -> dict[str, Tensor]:
        return {}

    def reset_state(self) -> None:
        """Keep the entries, since Keras calls this before validation, when they have not been read yet."""

    def clear_entries(self) -> None:
        super().reset_state()


def _get_replica_offset(batch_entries: Tensor) -> Any:
    """Return the index in the global batch at which this replica's `batch_entries` start.

    Under `tf.distribute`, each replica writes only its slice of a batch, and the replicas' copies are summed when read.
    """
    if keras.backend.backend() != "tensorflow":
        return 0
    import tensorflow as tf

    replica_context = tf.distribute.get_replica_context()  # None while Keras builds the metric
    return replica_context.replica_id_in_sync_group * tf.shape(batch_entries)[0] if replica_context else 0


class HardExampleSampler(keras.callbacks.Callback):
    """Selects each epoch's samples by their latest losses, and reweights the logged accuracy to represent all samples.

    Compile the model with `loss_tracker` as a metric, and save `variables` in the checkpoint.
    """

    def __init__(self, batches: TrainingBatches) -> None:
        super().__init__()
        self.batches = batches
        self.loss_tracker = PerSampleLossTracker(batches.dataset.task, len(batches), batches.batch_size)
        # The variables are indexed by position in `batches.sample_indices`, since an unrelated new file would shift the
        # sample indices. They hold the values of each sample's latest visit. An unvisited sample has infinite loss.
        sample_count = len(batches.sample_indices)
        self.losses = keras.Variable(np.full(sample_count, np.inf, "float32"), trainable=False)
        self.visit_counts = keras.Variable(np.zeros(sample_count, "int32"), dtype="int32", trainable=False)
        self.epoch_accuracy = keras.Variable(0.0, trainable=False)
        self.sample_accuracies = keras.Variable(np.zeros(sample_count, "float32"), trainable=False)
        self.variables = [self.losses, self.visit_counts, self.epoch_accuracy, self.sample_accuracies]

    def get_correct_indices(self) -> np.ndarray:
        """Return the indices of the samples that were predicted correctly on their latest visit."""
        return self.batches.sample_indices[ops.convert_to_numpy(self.sample_accuracies) == 1]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.loss_tracker.clear_entries()
        visit_counts = ops.convert_to_numpy(self.visit_counts)
        is_mining = ops.convert_to_numpy(self.epoch_accuracy) >= MIN_ACCURACY_FOR_MINING
        priorities = ops.convert_to_numpy(self.losses) if is_mining else -visit_counts
        self.sample_weights = self.batches.select_hard_examples(epoch, priorities, visit_counts)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        positions = self.batches.epoch_positions
        training_entries = ops.convert_to_numpy(self.loss_tracker.entries)[:-1]
        losses, sample_accuracies = training_entries.reshape(-1, 2).T
        visit_counts = ops.convert_to_numpy(self.visit_counts)[positions] + 1
        _assign_at_positions(self.losses, positions, losses)
        _assign_at_positions(self.visit_counts, positions, visit_counts)
        _assign_at_positions(self.sample_accuracies, positions, sample_accuracies)
        logs["accuracy"] = float(np.average(sample_accuracies, weights=self.sample_weights))
        self.epoch_accuracy.assign(logs["accuracy"])


def _assign_at_positions(variable: keras.Variable, positions: np.ndarray, new_values: np.ndarray) -> None:
    values = np.array(ops.convert_to_numpy(variable))
    values[positions] = new_values
    variable.assign(values)
