"""Auxiliary classifiers on hidden layers, which deep supervision and stagewise pre-training use during training."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from nin_keras.errors import check_choice
from nin_keras.layers import GlobalAveragePooling, MLPConv
from nin_keras.layers.common import get_attribute_config, serializable
from nin_keras.models.graph import ModelGraph, Operation
from nin_keras.tasks import infer_task_from_activation
from nin_keras.utils.arrays import Tensor

AUXILIARY_GRID_SIZE = 8  # deep supervision pools each feature map to at most this height and width


@serializable
class DeepSupervision(keras.Model):
    """Trains `network` with an auxiliary classifier on each block's k×k convolution, before its activation.

    The DSN paper calls their losses companion losses. This model predicts as `network` does, and `save` writes only
    `network`.

    Args:
        network: A functional model with `MLPConv` blocks.
        companion_loss: The loss of the auxiliary classifiers: `"hinge"` (squared, one-vs-rest) or `"softmax"`.
        weight: The weight of each auxiliary loss at the first step.
        decay_steps: The number of steps over which that weight decays linearly to zero.
        threshold: An auxiliary loss below this value contributes nothing.
        activation: The network's output activation. Pass `"sigmoid"` for multi-label data, so that the `"softmax"`
            companion loss becomes a binary cross-entropy.

    >>> DeepSupervision(build_nin((32, 32, 3), 10), "softmax").network.name
    'nin'
    """

    def __init__(
        self,
        network: keras.Model,
        companion_loss: str = "hinge",
        weight: float = 0.3,
        decay_steps: int = 50_000,
        threshold: float = 0.05,
        activation: str | None = "softmax",
    ) -> None:
        super().__init__(name="dsn", dtype="float32")
        check_choice("companion loss", companion_loss, ("hinge", "softmax"))
        self.companion_loss = companion_loss
        self.weight = weight
        self.decay_steps = decay_steps
        self.threshold = threshold
        self.activation = activation
        self.network = network
        self.tapped = _add_auxiliary_outputs(network)
        self.steps = self.add_weight(
            shape=(), initializer="zeros", trainable=False, aggregation="only_first_replica", name="steps"
        )
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not training:
            return self.network(inputs, training=False)
        outputs, *auxiliary_logits = self.tapped(inputs, training=True)
        # `fit` passes only the outputs on to `compute_loss`. A closure keeps Keras from tracking these tensors.
        self._get_auxiliary_logits = lambda: auxiliary_logits
        return outputs

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if not training:
            return loss
        auxiliary_weight = self.weight * ops.relu(1 - self.steps / self.decay_steps)
        self.steps.assign(self.steps + 1)
        task = infer_task_from_activation(self.activation)
        targets = task.encode_tensor_targets(y, y_pred.shape[-1])
        replica_count = self.distribute_strategy.num_replicas_in_sync if hasattr(self, "distribute_strategy") else 1
        for logits in self._get_auxiliary_logits():
            if self.companion_loss == "hinge":
                margins = (2 * targets - 1) * logits
                sample_losses = ops.mean(ops.square(ops.relu(1 - margins)), axis=-1)
            else:
                sample_losses = task.compute_loss(targets, logits)
            if sample_weight is not None:
                sample_losses *= ops.reshape(ops.cast(sample_weight, sample_losses.dtype), (-1,))
            loss += auxiliary_weight * ops.relu(ops.mean(sample_losses) - self.threshold) / replica_count
        return loss

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        config = get_attribute_config(self, "companion_loss", "weight", "decay_steps", "threshold", "activation")
        return {"network": network, **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DeepSupervision":
        return cls(**{**config, "network": keras.saving.deserialize_keras_object(config["network"])})

    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.network.save(*args, **kwargs)


def _add_auxiliary_outputs(network: keras.Model) -> keras.Model:
    """Return a model that shares the layers of `network`, and also outputs the logits of each auxiliary classifier."""
    auxiliary_logits = []

    def attach_auxiliary_head(operation: Operation) -> Callable[..., Tensor]:
        if not isinstance(operation, MLPConv):
            return operation

        def call_block(inputs: Tensor, **_: Any) -> Tensor:
            preactivations = operation.apply_linear(0, inputs)
            class_count, head_name = network.output_shape[-1], f"{operation.name}_companion"
            auxiliary_logits.append(build_auxiliary_head(preactivations, class_count, AUXILIARY_GRID_SIZE, head_name))
            return operation.apply_units(range(1, len(operation.units)), operation.activate(0, preactivations))

        return call_block

    model = ModelGraph(network).build_model(attach_auxiliary_head)
    return keras.Model(model.input, [model.output, *auxiliary_logits])


def unwrap_model(model: keras.Model) -> keras.Model:
    """Return the network inside a `DeepSupervision` model, or else `model` itself."""
    return model.network if isinstance(model, DeepSupervision) else model


def build_auxiliary_head(feature_maps: Tensor, num_classes: int, grid_size: int, name: str) -> Tensor:
    """Return the float32 logits of a new dense layer on `feature_maps`.

    The maps are first average-pooled to at most `grid_size`×`grid_size` cells, or to one cell if their size is unknown.
    """
    if grid_size == 1 or None in feature_maps.shape[1:3]:
        features = GlobalAveragePooling(name=f"{name}_pool")(feature_maps)
    else:
        pool_size = [math.ceil(size / grid_size) for size in feature_maps.shape[1:3]]
        pooling = keras.layers.AveragePooling2D(pool_size, padding="same", dtype="float32", name=f"{name}_pool")
        pooled_maps = pooling(feature_maps)
        # Without the scale, more cells would give larger logits, and so a larger effective learning rate.
        features = keras.layers.Flatten(dtype="float32", name=f"{name}_cells")(pooled_maps) * (1 / grid_size)
    return keras.layers.Dense(num_classes, dtype="float32", name=name)(features)
