"""The copy of a network that is trained: it augments its input, computes in mixed precision, and returns logits."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from nin_keras.config.settings import Settings
from nin_keras.errors import TrainingError
from nin_keras.layers import Augmentation
from nin_keras.layers.convolution import Conv2D
from nin_keras.models.graph import ModelGraph, Operation, clone_layer
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks.base import Task
from nin_keras.training import devices
from nin_keras.utils.arrays import Tensor


class TrainingModel:
    """Holds that copy as `model`. The original stays in float32, and is the model that the run saves."""

    def __init__(self, network: keras.Model, settings: Settings) -> None:
        structure = ModelStructure(network)
        # A linear probe's logits are a small difference of large sums, so a head on a backbone stays in float32.
        float32_nodes = [*structure.preprocessing, *(structure.head if structure.spec.backbone else ())]
        float32_operations = {node.operation for node in float32_nodes}
        if not devices.list_accelerators():  # on a CPU, a depthwise convolution's gradient is slow in half precision
            float32_operations |= {
                layer for layer in structure.layers if isinstance(layer, keras.layers.DepthwiseConv2D)
            }
        self._clones: dict[Layer, Layer] = {}

        def clone_operation(operation: Operation) -> Callable[..., Tensor]:
            def initialize(clone: Layer) -> None:
                clone.set_weights(operation.get_weights())
                self._clones[operation] = clone

            dtype = "float32" if operation in float32_operations else settings.precision
            layer_class = Conv2D if type(operation) is keras.layers.Conv2D else None
            return clone_layer(operation, initialize, layer_class, dtype=dtype)

        inputs = keras.Input(structure.input.shape[1:], name="images")
        # The paper augments whitened images. Color jitter needs the raw pixels.
        if settings.whitening in ("zca", "lcn") and not settings.color:
            features = _augment_images(structure.apply(inputs, clone_operation, end=structure.preprocessed), settings)
        else:
            features = structure.apply(_augment_images(inputs, settings), clone_operation, end=structure.preprocessed)
        logits = structure.apply(features, clone_operation, structure.preprocessed, structure.logits)
        self.model = keras.Model(inputs, logits, name=structure.name)

    def copy_weights_to_original(self) -> None:
        for original, clone in self._clones.items():
            weights = clone.get_weights()
            if not all(np.isfinite(weight).all() for weight in weights):  # the last step's loss would not show it
                raise TrainingError("The weights became non-finite. Lower the learning rate, or use float32 precision.")
            original.set_weights(weights)


def _augment_images(images: Tensor, settings: Settings) -> Tensor:
    options: dict[str, Any] = {name: getattr(settings, name) for name in ("shift", "cutout", "color", "crop", "shrink")}
    options["flip"] = settings.flip and not settings.flip_in_turn  # `TrainingBatches` does the alternating flips
    if not any(options.values()):
        return images
    return Augmentation(**options, seed=settings.seed, name="run_augmentation")(images)


class _AugmentationWithTransform(Layer):
    """Keras requires a layer to have the same number of outputs in every graph, so this one wraps it."""

    def __init__(self, augmentation: Augmentation) -> None:
        super().__init__(dtype="float32")
        self.augmentation = augmentation

    def call(self, images: Tensor, training: bool | None = None) -> tuple[Tensor, Tensor]:
        return self.augmentation(images, training=training, return_transform=True)

    def compute_output_spec(self, images: Tensor, training: bool | None = None) -> tuple[Tensor, Tensor]:
        return self.augmentation.compute_output_spec(images, return_transform=True)


class SpatialAnnotationModel(keras.Model):
    """Trains `network` for a task whose labels must follow the crops, shifts and flips of its augmentation.

    In training, `call` returns the transforms beside the logits, which is how they reach the loss and the metrics.
    """

    def __init__(self, network: keras.Model, task: Task) -> None:
        super().__init__(name=network.name, dtype="float32")
        transforms = []

        def record_transform(operation: Operation) -> Callable[..., Tensor]:
            def augment(images: Tensor, **_: Any) -> Tensor:
                images, transform = _AugmentationWithTransform(operation)(images)
                transforms.append(transform)
                return images

            return augment if isinstance(operation, Augmentation) else operation

        model = ModelGraph(network).build_model(record_transform)
        self.network = keras.Model(model.input, {"logits": model.output, "transforms": transforms})
        self.task = task
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Any:
        outputs = self.network(inputs, training=training)
        return outputs if training else outputs["logits"]

    def compute_loss(
        self, x: Tensor = None, y: Tensor = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        return super().compute_loss(x, *self._align_labels(y, y_pred), sample_weight, training)

    def compute_metrics(self, x: Tensor, y: Tensor, y_pred: Any, sample_weight: Any = None) -> dict[str, Tensor]:
        return super().compute_metrics(x, *self._align_labels(y, y_pred), sample_weight)

    def _align_labels(self, labels: Tensor, outputs: Any) -> tuple[Tensor, Tensor]:
        """Return the labels of the augmented images, and the logits."""
        if not isinstance(outputs, dict):
            return labels, outputs
        for transform in outputs["transforms"]:
            labels = self.task.transform_annotations(labels, transform)
        return labels, outputs["logits"]
