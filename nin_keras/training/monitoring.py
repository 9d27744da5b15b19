"""Monitoring a phase: progress output, stopping on failure, and gradient norms."""

import math
import threading
import time
from typing import Any

import keras
import numpy as np

from nin_keras.errors import TrainingError
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks.base import Task
from nin_keras.training.devices import should_use_xla
from nin_keras.training.optimizers import compile_for_logits
from nin_keras.utils.console import create_progress_bar, log_message

# Accuracy is compared with the chance level only after this many steps, and this fraction of the epochs.
MIN_STEPS_BEFORE_CHECK = 200
MIN_EPOCH_FRACTION_BEFORE_CHECK = 0.25
# To count as above the chance level, accuracy must exceed it by three standard errors, or by this margin if smaller.
MAX_CHANCE_MARGIN = 0.02


class ProgressLogger(keras.callbacks.Callback):
    """Shows a progress bar with the epoch, speed and remaining time, logs each epoch, and adds `seconds` to `logs`.

    Args:
        title: The title of the phase.
        batch_size: Converts steps to images. If it is None, the bar counts steps.
        verbose: Whether to show anything.
        epochs: The total number of epochs of the phase. The default is the `epochs` of `fit`.
    """

    # Keras then calls `on_train_batch_end` from other threads, and does not wait for the device after each step.
    async_safe = True

    def __init__(self, title: str, batch_size: int | None, verbose: bool, epochs: int | None = None) -> None:
        super().__init__()
        self.title = title
        self.batch_size = batch_size
        self.verbose = verbose
        self.epochs = epochs
        self.progress_bar: Any = None
        self.lock = threading.Lock()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        total_epochs, steps_per_epoch = self._get_total_epochs(), self.params["steps"]
        self.heading = f"{self.title}, epoch {epoch + 1}/{total_epochs}"
        if self.progress_bar is None:
            self.progress_bar = create_progress_bar(
                self.heading,
                steps_per_epoch and steps_per_epoch * total_epochs,
                self.verbose,
                initial=(steps_per_epoch or 0) * epoch,
                unit=" images" if self.batch_size else " steps",
                unit_scale=self.batch_size or False,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left",
            )
        self.progress_bar.set_description_str(self.heading)
        self.step_count = 0
        self.epoch_start_time = self.last_step_time = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        with self.lock:
            self.progress_bar.update()
            self.step_count += 1
            self.last_step_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics_text = ", ".join(f"{name} {value:.4f}" for name, value in logs.items())
        seconds = logs["seconds"] = max(self.last_step_time - self.epoch_start_time, 1e-9)
        timing_text = f"{seconds:.1f} s"
        if self.batch_size:
            timing_text += f", {self.step_count * self.batch_size / seconds:,.0f} images/s"
        if remaining_epochs := self._get_total_epochs() - epoch - 1:
            timing_text += f", about {remaining_epochs * seconds:.0f} s left"
        log_message(f"{self.heading}: {metrics_text} ({timing_text})", self.verbose)

    def on_train_end(self, logs: Any = None) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()

    def _get_total_epochs(self) -> int:
        return self.epochs or self.params["epochs"]


class TerminateOnFailure(keras.callbacks.Callback):
    """Raises `TrainingError` if the loss is not finite, or if training accuracy stays at a given `chance_level`."""

    def __init__(
        self, phase_title: str, chance_level: float | None = None, batch_size: int = 1, epochs: int = 0
    ) -> None:
        super().__init__()
        self.phase_title = phase_title
        self.chance_level = chance_level
        self.batch_size = batch_size
        self.epochs = epochs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        completed_epochs, chance_level = epoch + 1, self.chance_level
        if not math.isfinite(logs["loss"]):
            raise TrainingError(
                f"The loss became non-finite ({logs['loss']}) in {self.phase_title}, epoch {completed_epochs}. "
                "Lower the learning rate, or use batch norm or float32 precision."
            )
        if chance_level is None or completed_epochs * self.params["steps"] < MIN_STEPS_BEFORE_CHECK:
            return
        if completed_epochs < MIN_EPOCH_FRACTION_BEFORE_CHECK * self.epochs:
            return
        samples_per_epoch = self.params["steps"] * self.batch_size
        standard_error = math.sqrt(chance_level * (1 - chance_level) / samples_per_epoch)
        if logs["accuracy"] <= chance_level + min(3 * standard_error, MAX_CHANCE_MARGIN):
            raise TrainingError(
                f"Training is stuck at chance: accuracy is {logs['accuracy']:.1%} after epoch {completed_epochs}, and "
                f"the chance level is {chance_level:.1%}. Check that the labels match the images, lower the learning "
                "rate, or use batch norm."
            )


def compute_gradient_norms(model: keras.Model, images: np.ndarray, labels: np.ndarray, task: Task) -> list[float]:
    """Return the L2 norm of the loss gradient on each block's kernels, for one batch. `model` must return logits.

    Keras has no backend-neutral way to compute a gradient. Instead, a clone of `model` takes one SGD step at a learning
    rate of 1, after which the momentum equals the negative gradient.
    """
    clone = keras.models.clone_model(keras.Model(model.input, model.output))
    clone.set_weights(model.get_weights())
    optimizer = keras.optimizers.SGD(1.0, momentum=0.5)
    compile_for_logits(clone, optimizer, task, label_smoothing=0.0, jit_compile=should_use_xla())
    clone.train_on_batch(images, labels.astype("int32"))
    momentums_by_variable_id = dict(zip(map(id, clone.trainable_variables), clone.optimizer.momentums, strict=True))

    def compute_squared_norm(kernel: keras.Variable) -> float:
        momentum = keras.ops.convert_to_numpy(momentums_by_variable_id[id(kernel)])
        return np.square(momentum.astype("float64")).sum()

    return [
        float(np.sqrt(sum(compute_squared_norm(conv.kernel) for conv in block.convs)))
        for block in ModelStructure(clone).blocks
    ]
