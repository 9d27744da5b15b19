"""GPTQ: rounding kernels to int8 levels with a small output error. A converter rounds each weight independently."""

import math
from collections.abc import Callable

import keras
import numpy as np

from nin_keras.layers import MLPConv
from nin_keras.models.graph import ModelGraph, Operation, clone_layer
from nin_keras.utils.arrays import Tensor, count_images_within

MAX_CALIBRATION_PIXELS = 64 * 224**2
MAX_BATCH_PIXELS = 8 * 224**2
PATCHES_PER_INPUT = 64  # the number of sampled patches, for each value in a patch
DAMPING_FRACTION = 0.01  # of the inputs' mean variance


class PatchStatistics:
    """Accumulates the mean and covariance of the input patches of a convolution, for each group of channels."""

    def __init__(self, layer: keras.layers.Conv2D | keras.layers.DepthwiseConv2D) -> None:
        self.layer = layer
        self.group_count = layer.kernel.shape[2] if isinstance(layer, keras.layers.DepthwiseConv2D) else layer.groups
        self.patch_count = 0
        self.patch_sum = np.zeros(1)
        self.outer_product_sum = np.zeros(1)

    def add_batch(self, feature_maps: np.ndarray, batch_count: int) -> None:
        """Add a random sample of the patches in `feature_maps`, which is one of `batch_count` batches of inputs."""
        windows = self._get_windows(feature_maps)
        *grid_shape, channel_count, kernel_height, kernel_width = windows.shape
        input_count = kernel_height * kernel_width * channel_count // self.group_count
        sample_count = min(math.prod(grid_shape), math.ceil(PATCHES_PER_INPUT * input_count / batch_count))
        positions = np.random.default_rng(self.patch_count).choice(math.prod(grid_shape), sample_count, replace=False)
        patches = windows[np.unravel_index(positions, grid_shape)]
        patches = patches.reshape(sample_count, self.group_count, -1, kernel_height * kernel_width)

        grouped_patches = patches.transpose(1, 0, 3, 2).astype("float64", order="C")
        patch_vectors = grouped_patches.reshape(self.group_count, sample_count, input_count)
        self.patch_count += sample_count
        self.patch_sum = self.patch_sum + patch_vectors.sum(axis=1)
        self.outer_product_sum = self.outer_product_sum + patch_vectors.mT @ patch_vectors

    def _get_windows(self, feature_maps: np.ndarray) -> np.ndarray:
        """Return a view of the layer's patches, of shape `(batch, rows, columns, channels, height, width)`."""
        layer = self.layer
        spans = np.multiply(np.subtract(layer.kernel_size, 1), layer.dilation_rate) + 1
        if layer.padding == "same":
            last_starts = np.subtract(feature_maps.shape[1:3], 1) // layer.strides * layer.strides
            paddings = np.maximum(last_starts + spans - feature_maps.shape[1:3], 0)
            borders = [(padding // 2, padding - padding // 2) for padding in paddings]
            feature_maps = np.pad(feature_maps, [(0, 0), *borders, (0, 0)]) if paddings.any() else feature_maps
        windows = np.lib.stride_tricks.sliding_window_view(feature_maps, tuple(spans), axis=(1, 2))
        (y_stride, x_stride), (y_dilation, x_dilation) = layer.strides, layer.dilation_rate
        return windows[:, ::y_stride, ::x_stride, :, ::y_dilation, ::x_dilation]

    def compute_quantized_weights(self, max_level: int) -> list[np.ndarray]:
        """Return the layer's kernel rounded to the levels from `-max_level` to `max_level`, and a corrected bias.

        The bias cancels the kernel's mean output error, which global average pooling would not average out.
        """
        kernel, bias = self.layer.get_weights()
        mean = self.patch_sum / self.patch_count
        covariance = self.outer_product_sum / self.patch_count - mean[:, :, None] * mean[:, None, :]
        float_kernels = kernel.reshape(mean.shape[1], self.group_count, -1).transpose(1, 0, 2)
        quantized_kernels = quantize_gptq(float_kernels, covariance, max_level)
        mean_output_error = (mean[:, None] @ (quantized_kernels - float_kernels)).ravel()
        return [quantized_kernels.transpose(1, 0, 2).reshape(kernel.shape), bias - mean_output_error]


class GPTQQuantizer:
    """Collects the input statistics of a model's convolutions once, and then quantizes them for each converter."""

    def __init__(self, model: keras.Model, calibration_images: np.ndarray) -> None:
        self.graph = ModelGraph(ModelGraph(model).build_model(_clone_as_plain_layers))
        convolution_types = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D)
        nodes = [
            node for node in self.graph.nodes if type(node.operation) in convolution_types and node.operation.use_bias
        ]
        self.statistics = {node.operation: PatchStatistics(node.operation) for node in nodes}
        if not nodes:
            return

        convolution_inputs = {str(index): node.inputs[0] for index, node in enumerate(nodes)}
        activation_model = keras.Model(self.graph.input, convolution_inputs)
        image_size = calibration_images.shape[1:3]
        image_count = min(count_images_within(MAX_CALIBRATION_PIXELS, image_size), len(calibration_images))
        batch_size = count_images_within(MAX_BATCH_PIXELS, image_size)
        batch_starts = range(0, image_count, batch_size)
        for start in batch_starts:
            batch = calibration_images[start : start + batch_size].astype("float32")
            for output_name, feature_maps in activation_model.predict_on_batch(batch).items():
                convolution = nodes[int(output_name)].operation
                self.statistics[convolution].add_batch(feature_maps, len(batch_starts))

    def build_quantized_model(self, max_level: int) -> keras.Model:
        """Return a copy of the model with its kernels rounded to the levels from `-max_level` to `max_level`.

        A converter that uses the same levels leaves these kernels unchanged.
        """

        def quantize_operation(operation: Operation) -> Callable[..., Tensor]:
            if operation not in self.statistics:
                return operation
            weights = self.statistics[operation].compute_quantized_weights(max_level)
            return clone_layer(operation, lambda clone: clone.set_weights(weights))

        return self.graph.build_model(quantize_operation)


def quantize_gptq(kernels: np.ndarray, covariance: np.ndarray, max_level: int) -> np.ndarray:
    """Return `kernels` rounded by GPTQ (arXiv:2210.17323).

    The weights are rounded one input at a time, and those of the remaining inputs compensate for the error. The
    largest weight of each output is unchanged, because it determines the quantization step.

    Args:
        kernels: Shape `(group_count, input_count, output_count)`.
        covariance: The covariance of the inputs, of shape `(group_count, input_count, input_count)`.
        max_level: The integer level of each output's largest weight.
    """
    input_count = kernels.shape[1]
    max_magnitudes = np.abs(kernels).max(axis=1)
    step_sizes = max_magnitudes / max_level + 1e-30
    damping = DAMPING_FRACTION * np.trace(covariance, axis1=1, axis2=2) / input_count + 1e-9
    cholesky_factor = np.linalg.cholesky(covariance + damping[:, None, None] * np.eye(input_count))
    error_coefficients = cholesky_factor / np.diagonal(cholesky_factor, axis1=1, axis2=2)[:, None, :]

    errors = np.zeros(kernels.shape)
    for input_index in reversed(range(input_count)):
        weights = kernels[:, input_index]
        rounded_inputs = slice(input_index + 1, None)
        compensation = (error_coefficients[:, None, rounded_inputs, input_index] @ errors[:, rounded_inputs])[:, 0]
        levels = np.clip(np.round((weights - compensation) / step_sizes), -max_level, max_level)
        errors[:, input_index] = np.where(np.abs(weights) == max_magnitudes, 0, levels * step_sizes - weights)
    return kernels + errors


def _clone_as_plain_layers(operation: Operation) -> Callable[..., Tensor]:
    """Return a clone of `operation`. A folded `MLPConv` block becomes separate `Conv2D` layers."""
    if not isinstance(operation, MLPConv):
        return clone_layer(operation)

    def apply_convolutions(feature_maps: Tensor, **_: object) -> Tensor:
        for index, convolution in enumerate(operation.convs):
            config = {**convolution.get_config(), "name": f"{operation.name}_plain_{index}"}
            clone = keras.layers.Conv2D.from_config(config)
            feature_maps = clone(feature_maps)
            clone.set_weights(convolution.get_weights())
            feature_maps = operation.activate(index, operation.pool(index, feature_maps))
        return feature_maps

    return apply_convolutions
