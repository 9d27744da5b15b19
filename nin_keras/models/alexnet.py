"""AlexNet, and a reduced version for small images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from nin_keras.errors import check_choice
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import GroupedConv2D, LocalResponseNormalization
from nin_keras.layers.common import Shape
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.models.builder import Layers, ModelBuilder, validate_activation


class AlexNetPreset(NamedTuple):
    first_kernel_size: int
    first_stride: int
    padding: str  # of the first convolution, and of every pooling layer
    filters: tuple[int, int, int, int, int]
    dense_units: int


ALEXNET_PRESETS = {
    "original": AlexNetPreset(11, 4, "valid", filters=(96, 256, 384, 384, 256), dense_units=4096),
    "small": AlexNetPreset(5, 1, "same", filters=(24, 64, 96, 96, 64), dense_units=512),
}
MIN_IMAGE_SIZE_FOR_ORIGINAL = 128  # smaller images get the preset "small" by default


def build_alexnet(
    input_shape: Shape = (227, 227, 3),
    num_classes: int = 1000,
    preset: str | None = None,
    *,
    dropout: float = 0.5,
    activation: str = "relu",
    lrn: bool = True,
    pool_size: int = 3,
    include_top: bool = True,
    kernel_regularizer: Any = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Layers | None = None,
    classifier_activation: str | None = "softmax",
    image_rule: ImageRule | None = None,
    task: str | None = None,
) -> keras.Model:
    """Build AlexNet, with its two channel groups, local response normalization, overlapping pooling and dropout.

    Args:
        input_shape: `(height, width, channels)`, with 1 or 3 channels.
        num_classes: The number of classes. With 1, the model has one sigmoid output, for the labels 0 and 1.
        preset: `"original"` or `"small"`. The default is `"small"` for images below 128 pixels.
        dropout: The dropout rate after each hidden dense layer.
        activation: The activation of the hidden layers.
        lrn: Whether local response normalization follows the first two convolutions.
        pool_size: The pooling window's size: 3 for overlapping pooling, 2 for non-overlapping.
        include_top: Whether to include the head. Without it, the model returns its last hidden feature maps.
        kernel_regularizer: A Keras regularizer for every kernel.
        class_names: One name per class, saved with the model.
        preprocessing: Layers that replace the default standardization, which scales pixels to about ±2.
        classifier_activation: The output activation. With `None`, the model returns logits.
        image_rule: How the training images are decoded and resized.
        task: A task's name, such as `"multilabel"`. It overrides `classifier_activation`.

    >>> build_alexnet((32, 32, 3), 10, lrn=False).output_shape
    (None, 10)
    """
    builder = ModelBuilder(
        "alexnet", input_shape, num_classes, class_names, preprocessing, classifier_activation, image_rule, task
    )
    preset = preset or ("small" if min(builder.image_size) < MIN_IMAGE_SIZE_FOR_ORIGINAL else "original")
    check_choice("AlexNet preset", preset, ALEXNET_PRESETS)
    kernel_size, stride, padding, filters, dense_units = ALEXNET_PRESETS[preset]
    hidden_options = {
        "activation": validate_activation(activation),
        "kernel_initializer": "he_normal",
        "kernel_regularizer": kernel_regularizer,
    }

    def create_pooling_layers(has_lrn: bool) -> Layers:
        pooling = keras.layers.MaxPooling2D(pool_size, 2, padding)
        return [LocalResponseNormalization(), pooling] if has_lrn else [pooling]

    body = [
        keras.layers.Conv2D(filters[0], kernel_size, stride, padding, **hidden_options),
        *create_pooling_layers(has_lrn=lrn),
        GroupedConv2D(filters[1], 5, groups=2, activation=activation, kernel_regularizer=kernel_regularizer),
        *create_pooling_layers(has_lrn=lrn),
        keras.layers.Conv2D(filters[2], 3, padding="same", **hidden_options),
        GroupedConv2D(filters[3], 3, groups=2, activation=activation, kernel_regularizer=kernel_regularizer),
        GroupedConv2D(filters[4], 3, groups=2, activation=activation, kernel_regularizer=kernel_regularizer),
        *create_pooling_layers(has_lrn=False),
        keras.layers.Flatten(),
        keras.layers.Dense(dense_units, **hidden_options),
        keras.layers.Dropout(dropout),
        keras.layers.Dense(dense_units, **hidden_options),
        keras.layers.Dropout(dropout),
        keras.layers.Dense(num_classes, kernel_regularizer=kernel_regularizer, name=CLASS_LAYER),
    ]
    return builder.build_model(builder.apply(builder.pixels, *body), include_top, model="alexnet")
