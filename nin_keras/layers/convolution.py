"""Convolution layers that train faster on a CPU than their Keras equivalents."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from nin_keras.layers.common import Shape, get_attribute_config, is_jax_on_cpu, is_tensorflow_on_cpu, serializable
from nin_keras.layers.winograd import convolve_winograd, is_winograd_faster
from nin_keras.utils.arrays import Tensor

# oneDNN processes a feature map row by row. If a layer has more filters than this per column of its input, the rows are
# so short that oneDNN's kernel gradient is two to three times slower than a matrix product.
MAX_FILTERS_PER_COLUMN = 16


class Conv2D(keras.layers.Conv2D):
    """Keras's `Conv2D`, which trains on a CPU with the fastest algorithm for its shapes.

    Inference, and so every export, uses the direct convolution. The class name must stay the same as Keras's, since it
    is part of the paths of saved weights.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        convolve = self.select_training_algorithm(inputs.shape) if training else None
        if convolve is None:
            return super().call(inputs)
        outputs = convolve(inputs, ops.convert_to_tensor(self.kernel))
        return self.activation(ops.add(outputs, self.bias) if self.use_bias else outputs)

    def select_training_algorithm(self, input_shape: Shape) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return a function of the inputs and the kernel that is faster than the direct convolution, if any is."""
        _, height, width, _ = input_shape
        keeps_size = self.strides == (1, 1) and (self.padding == "same" or self.kernel_size == (1, 1))
        is_plain = (self.groups, self.dilation_rate, self.data_format) == (1, (1, 1), "channels_last")
        if not (is_plain and keeps_size and height and width):
            return None
        if self.compute_dtype == "float32" and (is_tensorflow_on_cpu() or is_jax_on_cpu()):
            if self.kernel_size == (1, 1):
                return convolve_1x1
            return convolve_winograd if is_winograd_faster((height, width), tuple(self.kernel.shape)) else None
        has_short_rows = MAX_FILTERS_PER_COLUMN * width < self.filters
        if (
            self.compute_dtype == "bfloat16"
            and self.kernel_size == (3, 3)
            and has_short_rows
            and is_tensorflow_on_cpu()
        ):
            return convolve_3x3
        return None


def convolve_1x1(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Convolve `inputs` with a 1×1 `kernel`, as one matrix product with a row per pixel."""
    _, height, width, channel_count = inputs.shape
    outputs = ops.matmul(ops.reshape(inputs, (-1, channel_count)), ops.reshape(kernel, (channel_count, -1)))
    return ops.reshape(outputs, (-1, height, width, kernel.shape[-1]))


def convolve_3x3(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Convolve `inputs` with a 3×3 `kernel` and `same` padding, with a kernel gradient that is one matrix product.

    The product of three horizontal shifts of the inputs and three vertical shifts of the output gradient gives the
    gradient at all nine kernel positions.
    """
    import tensorflow as tf

    _, height, width, _ = inputs.shape
    _, _, input_channel_count, filter_count = kernel.shape

    @tf.custom_gradient
    def convolve(feature_maps: Tensor, weights: Tensor) -> Tensor:
        def compute_gradients(output_gradient: Tensor) -> tuple[Tensor, Tensor]:
            padded_inputs = tf.pad(feature_maps, [(0, 0), (0, 0), (1, 1), (0, 0)])
            padded_gradient = tf.pad(output_gradient, [(0, 0), (1, 1), (0, 0), (0, 0)])
            shifted_inputs = tf.concat([padded_inputs[:, :, x : x + width] for x in (0, 1, 2)], -1)
            input_matrix = tf.reshape(shifted_inputs, (-1, 3 * input_channel_count))
            shifted_gradients = tf.concat([padded_gradient[:, y : y + height] for y in (2, 1, 0)], -1)
            gradient_matrix = tf.reshape(shifted_gradients, (-1, 3 * filter_count))
            product = tf.matmul(input_matrix, gradient_matrix, transpose_a=True)
            # Its axes are (x, input channel, y, filter), and a kernel's are (y, x, input channel, filter).
            product = tf.reshape(product, (3, input_channel_count, 3, filter_count))
            input_gradient = tf.nn.conv2d_transpose(output_gradient, weights, tf.shape(feature_maps), 1, "SAME")
            kernel_gradient = tf.transpose(product, (2, 0, 1, 3))
            return input_gradient, kernel_gradient

        return tf.nn.conv2d(feature_maps, weights, 1, "SAME"), compute_gradients

    return convolve(inputs, tf.convert_to_tensor(kernel))


@serializable
class GroupedConv2D(keras.layers.Layer):
    """Splits the channels into groups, convolves each group with `same` padding, and concatenates the results.

    `Conv2D(groups=...)` computes the same function, but trains slowly on a CPU and exports invalid ONNX.

    Args:
        filters: The total number of output channels.
        kernel_size: The height and width of the kernels.
        groups: The number of channel groups.
        activation: The activation's name. The default is linear.
        kernel_regularizer: The regularizer of each group's kernel.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        groups: int,
        activation: str | None = None,
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = kernel_size
        self.groups = groups
        self.activation = activation
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.convs = [
            keras.layers.Conv2D(
                filters // groups,
                kernel_size,
                padding="same",
                activation=activation,
                kernel_initializer="he_normal",
                kernel_regularizer=self.kernel_regularizer,
                dtype=self.dtype_policy,
            )
            for _ in range(groups)
        ]

    def build(self, input_shape: Shape) -> None:
        for conv in self.convs:
            conv.build((*input_shape[:-1], input_shape[-1] // self.groups))

    def call(self, inputs: Tensor) -> Tensor:
        input_groups = ops.split(inputs, self.groups, axis=-1)
        output_groups = [conv(group) for conv, group in zip(self.convs, input_groups, strict=True)]
        return ops.concatenate(output_groups, axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.filters)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **get_attribute_config(self, "filters", "kernel_size", "groups", "activation"),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
        }
