"""Learning-rate schedules, the NIN paper's optimizer, and compiling a model for a phase. Muon is in `muon.py`."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from nin_keras.layers.common import serializable
from nin_keras.models.graph import iterate_sublayers
from nin_keras.tasks import Task
from nin_keras.utils.arrays import Tensor

# With Keras's default of 32,768, a short run would skip its first steps while the loss scale decreases.
INITIAL_LOSS_SCALE = 512.0
WARMUP_FRACTION = 0.02
PAPER_WEIGHT_DECAY = 1e-4
PAPER_EPOCH_COUNT = 260
PAPER_DECAY_EPOCHS = (200, 230)


class SharedLossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica if any of them overflowed. Under `tf.distribute`, Keras checks only the first."""

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            replica_context = tf.distribute.get_replica_context()
            if replica_context.num_replicas_in_sync > 1:
                has_overflow = 1 - ops.cast(self.check_finite(grads), "float32")
                overflow_count = replica_context.all_reduce("SUM", has_overflow)
                # Adding NaN to the gradients of every replica makes Keras skip the step on all of them.
                overflow_marker = ops.where(overflow_count > 0, float("nan"), 0.0)
                grads = [gradient if gradient is None else gradient + overflow_marker for gradient in grads]
        super().apply(grads, trainable_variables)


def compile_for_logits(
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer,
    task: Task,
    label_smoothing: float,
    jit_compile: bool,
    metrics: Sequence[keras.Metric] = (),
) -> None:
    """Compile `model`, which returns logits, with the loss and metric of `task`. Labels may be sparse or one-hot."""

    def compute_loss(labels: Tensor, logits: Tensor) -> Tensor:
        return task.compute_loss(labels, logits, label_smoothing)

    # Keras enables loss scaling from the model's dtype policy, which here may differ from that of the layers.
    uses_float16 = any(layer.compute_dtype == "float16" for layer in iterate_sublayers(model))
    if uses_float16 and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = SharedLossScale(optimizer, initial_scale=INITIAL_LOSS_SCALE)
    primary_metric = keras.metrics.MeanMetricWrapper(task.compute_sample_metric, name=task.primary_metric.name)
    model.compile(optimizer, compute_loss, weighted_metrics=[primary_metric, *metrics], jit_compile=jit_compile)


class PaperSGD(keras.optimizers.SGD):
    """The NIN paper's SGD, with momentum 0.9 and L2 weight decay on kernels.

    The learning rate is multiplied by 0.1 for `class_weights`, the weights of the class layer, and by 2 for other
    biases.
    """

    def __init__(self, learning_rate: Any, class_weights: Sequence[keras.Variable]) -> None:
        super().__init__(learning_rate, momentum=0.9)
        self._class_weight_ids = frozenset(map(id, class_weights))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._learning_rate_factors = tuple(map(self._get_learning_rate_factor, variables))

    def _get_learning_rate_factor(self, variable: keras.Variable) -> float:
        if id(variable) in self._class_weight_ids:
            return 0.1
        return 2.0 if variable.name == "bias" else 1.0

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        if len(variable.shape) > 1:
            gradient = gradient + PAPER_WEIGHT_DECAY * variable
        learning_rate_factor = self._learning_rate_factors[self._get_variable_index(variable)]
        super().update_step(gradient, variable, learning_rate * learning_rate_factor)


@serializable
class WarmUpAndDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that rises linearly to `peak` over the first 2% of `steps`, and then decays linearly to zero."""

    def __init__(self, peak: float, steps: int) -> None:
        self.peak = peak
        self.steps = steps

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        warmup_steps = max(1.0, WARMUP_FRACTION * self.steps)
        warmup_factor = (step + 1) / warmup_steps
        decay_factor = (self.steps - step) / max(1, self.steps - warmup_steps)
        return self.peak * ops.clip(ops.minimum(warmup_factor, decay_factor), 0, 1)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps}


def create_paper_schedule(peak_rate: float, total_steps: int) -> keras.optimizers.schedules.LearningRateSchedule:
    """Return a schedule that divides `peak_rate` by 10 at 200/260 of `total_steps`, and again at 230/260."""
    boundaries = [round(total_steps * epoch / PAPER_EPOCH_COUNT) for epoch in PAPER_DECAY_EPOCHS]
    return keras.optimizers.schedules.PiecewiseConstantDecay(boundaries, [peak_rate, peak_rate / 10, peak_rate / 100])
