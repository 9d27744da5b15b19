"""The maxout networks of Goodfellow et al."""

from collections.abc import Sequence
from typing import Any

import keras

from nin_keras.errors import check_choice
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import CeilMaxPooling2D, Maxout
from nin_keras.layers.common import Shape
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.models.builder import Layers, ModelBuilder

# The convolutions as (channel_count, pieces, kernel_size, padding, pool_size), then dense layers as (units, pieces).
MAXOUT_PRESETS: dict[str, tuple[list[tuple[int, ...]], list[tuple[int, int]]]] = {
    "cifar": ([(96, 2, 8, 4, 4), (192, 2, 8, 3, 4), (192, 2, 5, 3, 2)], [(500, 5)]),
    "mnist": ([(48, 2, 8, 0, 4), (48, 2, 8, 3, 4), (24, 4, 5, 3, 2)], []),
}
# The max-norm constraints of the first convolution's kernel, and of every other kernel.
FIRST_MAX_NORM, MAX_NORM = 0.9, 1.9365


def build_maxout(
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    preset: str | None = None,
    *,
    dropout: float = 0.5,
    include_top: bool = True,
    kernel_regularizer: Any = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Layers | None = None,
    classifier_activation: str | None = "softmax",
    image_rule: ImageRule | None = None,
    task: str | None = None,
) -> keras.Model:
    """Build a maxout network, with a max-norm constraint on every filter.

    Args:
        input_shape: `(height, width, channels)`, with 1 or 3 channels.
        num_classes: The number of classes. With 1, the model has one sigmoid output, for the labels 0 and 1.
        preset: `"cifar"` or `"mnist"`. The default is `"mnist"` for one channel, and `"cifar"` for three.
        dropout: The dropout rate after each hidden layer. The rate on the input is 0.4 times this.
        include_top: Whether to include the head. Without it, the model returns its last hidden feature maps.
        kernel_regularizer: A Keras regularizer for every kernel.
        class_names: One name per class, saved with the model.
        preprocessing: Layers that replace the default standardization, which scales pixels to about ±2.
        classifier_activation: The output activation. With `None`, the model returns logits.
        image_rule: How the training images are decoded and resized.
        task: A task's name, such as `"multilabel"`. It overrides `classifier_activation`.

    >>> build_maxout((28, 28, 1), 10).count_params()
    418714
    """
    builder = ModelBuilder(
        "maxout", input_shape, num_classes, class_names, preprocessing, classifier_activation, image_rule, task
    )
    preset = preset or ("mnist" if input_shape[2] == 1 else "cifar")
    check_choice("maxout preset", preset, MAXOUT_PRESETS)
    convolution_specs, dense_specs = MAXOUT_PRESETS[preset]

    def create_kernel_options(max_norm: float = MAX_NORM, axis: int | list[int] = 0) -> dict[str, Any]:
        return {
            "kernel_constraint": keras.constraints.MaxNorm(max_norm, axis),
            "kernel_regularizer": kernel_regularizer,
        }

    body = [keras.layers.Dropout(0.4 * dropout)]
    for index, (channel_count, pieces, kernel_size, padding, pool_size) in enumerate(convolution_specs):
        kernel_options = create_kernel_options(MAX_NORM if index else FIRST_MAX_NORM, axis=[0, 1, 2])
        body += [
            keras.layers.ZeroPadding2D(padding),
            keras.layers.Conv2D(channel_count * pieces, kernel_size, **kernel_options),
            # Max pooling and maxout commute. Pooling first gives the slower maxout a smaller input.
            CeilMaxPooling2D(pool_size),
            Maxout(pieces),
            keras.layers.Dropout(dropout),
        ]
    body.append(keras.layers.Flatten())
    for units, pieces in dense_specs:
        body += [
            keras.layers.Dense(units * pieces, **create_kernel_options()),
            Maxout(pieces),
            keras.layers.Dropout(dropout),
        ]
    body.append(keras.layers.Dense(num_classes, name=CLASS_LAYER, **create_kernel_options()))
    return builder.build_model(builder.apply(builder.pixels, *body), include_top, model="maxout")
