"""The parts that every network has in addition to its body: the input, the preprocessing and the output layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras

from nin_keras.config.model_spec import ModelSpec
from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import Classification
from nin_keras.layers.common import Shape
from nin_keras.models.geometry import get_sliding_window_layer, get_window_size
from nin_keras.models.heads import remove_head
from nin_keras.models.structure import ModelStructure
from nin_keras.models.transfer import copy_weights
from nin_keras.tasks import get_task, infer_task_from_activation
from nin_keras.utils.arrays import Tensor
from nin_keras.utils.names import format_negative_class

Layers = Sequence[keras.layers.Layer]


def create_standardization(mean: Sequence[float] = (127.5,), std: Sequence[float] = (64.0,)) -> keras.layers.Layer:
    """Return a layer that computes `(pixels - mean) / std` per channel, for pixels in 0-255."""
    scale = [1 / float(channel_stddev) for channel_stddev in std]
    offset = [-float(channel_mean) * channel_scale for channel_mean, channel_scale in zip(mean, scale, strict=True)]
    return keras.layers.Rescaling(scale, offset, dtype="float32", name="standardization")


class ModelBuilder:
    """Adds the input, the preprocessing and the output layer around a network's body.

    A `build_...` function goes from `pixels` to logits with `apply`, and passes those to `build_model`. Most arguments
    are passed on from that function, which documents them.

    Args:
        pretrained: The model whose preprocessing and weights to copy, if there is one.
        default_size: The size to assume for a height or width of `None`, if the network allows a variable size.
        needs_rgb: Whether grayscale pixels must be repeated to three channels.
    """

    def __init__(
        self,
        name: str,
        input_shape: Shape,
        num_classes: int,
        class_names: Sequence[str] | None,
        preprocessing: Layers | None,
        classifier_activation: str | None,
        image_rule: ImageRule | None,
        task: str | None,
        pretrained: ModelStructure | None = None,
        default_size: int | None = None,
        needs_rgb: bool = False,
    ) -> None:
        self.name = name
        self.output_count = num_classes
        if num_classes == 1 and task is None:
            num_classes, class_names = 2, _complete_binary_class_names(class_names)
            classifier_activation = classifier_activation and "sigmoid"
        self.pretrained = pretrained
        self.task = get_task(task) if task else infer_task_from_activation(classifier_activation)
        self.image_size = self.stem_image_size = _validate_image_size(input_shape, default_size)
        if pretrained:
            source_spec, channel_count = pretrained.spec, pretrained.input_shape[2]
            if channel_count != input_shape[2]:
                raise NINError(f"`weights` takes {channel_count} channels, and `input_shape` has {input_shape[2]}.")
            self.image_size = _validate_image_size(input_shape, source_spec.image_size[0])
            self.stem_image_size = source_spec.image_size  # the stem must have the blocks that the weights are for
            if class_names is None and source_spec.has_class_names and len(source_spec.class_names) == num_classes:
                class_names = source_spec.class_names
        activation = self.task.activation if task else getattr(classifier_activation, "__name__", classifier_activation)
        self.spec = ModelSpec(
            _validate_class_names(num_classes, class_names, self.task.min_class_count),
            self.image_size,
            activation,
            image_rule,
            has_class_names=class_names is not None,
            task=self.task.name if activation == self.task.activation else None,
        )

        self.inputs = self.pixels = keras.Input(input_shape, name="images")
        if preprocessing is None and pretrained:
            self.pixels = pretrained.apply(self.inputs, end=pretrained.preprocessed)
            return
        if needs_rgb and input_shape[2] == 1:
            self.pixels = keras.layers.Concatenate(dtype="float32", name="grayscale_to_rgb")([self.inputs] * 3)
        if preprocessing is None:
            preprocessing = [create_standardization()]
        self.pixels = self.apply(self.pixels, *preprocessing)

    def apply(self, feature_maps: Tensor, *layers: keras.layers.Layer) -> Tensor:
        """Apply `layers` to `feature_maps` in order. Raise `NINError` if the maps become too small for a layer."""
        for layer in layers:
            if (window_layer := get_sliding_window_layer(layer)) and window_layer.padding == "valid":
                self._check_min_size(feature_maps.shape[1:3], get_window_size(window_layer))
            feature_maps = layer(feature_maps)
            self._check_min_size(feature_maps.shape[1:3], (1, 1))
        return feature_maps

    def _check_min_size(self, sizes: Shape, min_sizes: Shape) -> None:
        if any(size is not None and size < min_size for size, min_size in zip(sizes, min_sizes, strict=False)):
            height, width = self.image_size
            raise NINError(
                f"Images of {height}×{width} are too small for {self.name}. Use larger images or another preset."
            )

    def build_model(
        self, logits: Tensor, include_top: bool, backbone: str | None = None, **network_settings: Any
    ) -> keras.Model:
        """Return the model that classifies from `logits`. `backbone` and `network_settings` are stored in its spec."""
        spec = replace(self.spec, backbone=backbone, network_settings=network_settings)
        model = keras.Model(self.inputs, Classification.from_spec(spec, "classes")(logits), name=self.name)
        if self.pretrained:
            copy_weights(self.pretrained, ModelStructure(model))
        return model if include_top else remove_head(model)


def validate_activation(name: str) -> str:
    try:
        keras.activations.get(name)
    except ValueError as error:
        raise NINError(f"Unknown activation {name!r}. Choose one of Keras's, such as relu, tanh or sigmoid.") from error
    return name


def _validate_image_size(input_shape: Shape, default_size: int | None) -> tuple[int, int]:
    """Return the height and width of `input_shape`, with `default_size` for one that is `None`."""
    if len(input_shape) != 3 or input_shape[2] not in (1, 3):
        raise NINError(
            "`input_shape` must be (height, width, channels), with 1 or 3 channels last. "
            f"Received input_shape={tuple(input_shape)}."
        )
    height, width = (default_size if size is None else size for size in input_shape[:2])
    if height is None or width is None or min(height, width) < 1:
        raise NINError(
            f"This network needs a fixed, positive height and width. Received input_shape={tuple(input_shape)}."
        )
    return int(height), int(width)


def _complete_binary_class_names(class_names: Sequence[str] | None) -> Sequence[str] | None:
    """Return the names of the labels 0 and 1. A single name is that of the label 1."""
    if class_names is not None and len(class_names) == 1:
        return [format_negative_class(class_names[0]), class_names[0]]
    return class_names


def _validate_class_names(num_classes: int, class_names: Sequence[str] | None, min_count: int) -> tuple[str, ...]:
    """Return `class_names` as strings, or the class indices as strings if `class_names` is `None`."""
    if num_classes < min_count:
        raise NINError(f"`num_classes` must be at least {min_count}. Received num_classes={num_classes}.")
    names = tuple(map(str, range(num_classes) if class_names is None else class_names))
    if len(names) != num_classes or len(set(names)) != num_classes:
        raise NINError(
            f"`class_names` must have {num_classes} distinct names. "
            f"Received {len(names)} names, of which {len(set(names))} are distinct."
        )
    return names
