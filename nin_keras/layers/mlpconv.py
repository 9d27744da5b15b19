"""The mlpconv block."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nin_keras.errors import NINError
from nin_keras.layers.common import Shape, get_attribute_config, serializable
from nin_keras.layers.convolution import Conv2D
from nin_keras.layers.normalization import MapNormalization
from nin_keras.utils.arrays import Tensor

CLASS_LAYER = "class_layer"
# With Keras's default of 0.99, the moving statistics lag so far after a short run that the model evaluates at chance.
BATCH_NORM_MOMENTUM = 0.8


@serializable
class MLPConv(keras.layers.Layer):
    """A multilayer perceptron that is applied to every image patch: a k×k convolution, then 1×1 convolutions.

    Maps `(batch, height, width, channels)` to `(batch, new_height, new_width, filters[-1])`.

    Args:
        filters: The number of filters in each layer, such as `(192, 160, 96)`.
        kernel_size: The height and width of the first convolution's kernel.
        strides: The first convolution's stride.
        padding: `"same"` or `"valid"`.
        batch_norm: Whether to apply batch normalization before each activation, instead of adding a bias.
        activation: The activation of every hidden layer.
        class_layer: Whether the last layer outputs class activation maps. It then has a bias and no batch norm.
        class_activation: The activation of the class layer. The default is linear.
        kernel_initializer: The initializer of every kernel.
        early_pool: Whether 2×2 max pooling directly follows the first convolution. The rest of the block, including
            that convolution's batch norm, then costs a quarter as much.
        kernel_regularizer: The regularizer of every kernel.

    >>> MLPConv((192, 160, 96), 5)(keras.Input((32, 32, 3))).shape
    (None, 32, 32, 96)
    """

    def __init__(
        self,
        filters: Sequence[int],
        kernel_size: int,
        strides: int = 1,
        padding: str = "same",
        batch_norm: bool = False,
        activation: Any = "relu",
        class_layer: bool = False,
        class_activation: Any = None,
        kernel_initializer: Any = "he_normal",
        early_pool: bool = False,
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if np.ndim(filters) != 1 or len(filters) == 0 or min(filters) < 1:
            raise NINError(
                f"`filters` must have one positive integer per layer, such as (192, 160, 96). Received {filters!r}."
            )
        self.filters = tuple(map(int, filters))
        self.kernel_size = kernel_size
        self.strides = strides
        self.padding = padding
        self.batch_norm = batch_norm
        self.activation = keras.activations.get(activation)
        self.class_layer = class_layer
        self.class_activation = keras.activations.get(class_activation)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.early_pool = early_pool
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.input_spec = keras.InputSpec(ndim=4)

        # The list is flat, since Keras 3.13 silently fails to save the layers of a nested list.
        # The attribute names `sequence` and `convs` are part of the paths of saved weights, and must not change.
        self.sequence = [layer for index in range(len(self.filters)) for layer in self._create_unit(index)]

    def _is_class_layer(self, index: int) -> bool:
        return self.class_layer and index == len(self.filters) - 1

    def _has_pool(self, index: int) -> bool:
        return self.early_pool and index == 0

    def _create_unit(self, index: int) -> list[keras.layers.Layer]:
        """Return the sublayers of the perceptron's layer `index`: a convolution, and its batch norm if it has one."""
        is_class_layer = self._is_class_layer(index)
        has_batch_norm = self.batch_norm and not is_class_layer
        conv = Conv2D(
            self.filters[index],
            1 if index else self.kernel_size,
            strides=1 if index else self.strides,
            padding=self.padding,
            data_format="channels_last",
            use_bias=not has_batch_norm,
            # A shared initializer object would give the same values to kernels of the same shape.
            kernel_initializer=self.kernel_initializer.clone(),
            kernel_regularizer=self.kernel_regularizer,
            dtype=self.dtype_policy,
            name=CLASS_LAYER if is_class_layer else f"{self.name}_conv_{index + 1}",
        )
        if not has_batch_norm:
            return [conv]
        normalization = MapNormalization(
            momentum=BATCH_NORM_MOMENTUM,
            epsilon=1e-5,
            # A learned scale may become negative, and could then not be folded into the kernel through max pooling.
            scale=not self._has_pool(index),
            dtype=self.dtype_policy,
            name=f"{self.name}_norm_{index + 1}",
        )
        return [conv, normalization]

    @property
    def units(self) -> list[list[keras.layers.Layer]]:
        """The perceptron's layers, each as `[convolution]` or `[convolution, batch_norm]`."""
        layers = list(self.sequence)
        unit_length = 2 if self.batch_norm else 1
        return [layers[start : start + unit_length] for start in range(0, len(layers), unit_length)]

    @property
    def convs(self) -> list[keras.layers.Conv2D]:
        return [unit[0] for unit in self.units]

    def build(self, input_shape: Shape) -> None:
        for layer in self.sequence:
            layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    def apply_linear(self, index: int, inputs: Tensor, **call_kwargs: bool | None) -> Tensor:
        """Apply the perceptron's layer `index` to `inputs`, without its activation.

        `call_kwargs` may hold `training`. Omit it when building a functional graph, since Keras would store even
        `None` and use that instead of the value that `fit` passes.
        """
        conv, *normalizations = self.units[index]
        feature_maps = self.pool(index, conv(inputs))
        return normalizations[0](feature_maps, **call_kwargs) if normalizations else feature_maps

    def pool(self, index: int, inputs: Tensor) -> Tensor:
        """Apply the max pooling that follows the convolution `index`, or return `inputs` if there is none."""
        return keras.ops.max_pool(inputs, 2, 2, data_format="channels_last") if self._has_pool(index) else inputs

    def activate(self, index: int, inputs: Tensor) -> Tensor:
        return self.class_activation(inputs) if self._is_class_layer(index) else self.activation(inputs)

    def apply_units(self, indices: range, inputs: Tensor, **call_kwargs: bool | None) -> Tensor:
        """Apply the perceptron's layers `indices` to `inputs`, with their activations."""
        for index in indices:
            inputs = self.activate(index, self.apply_linear(index, inputs, **call_kwargs))
        return inputs

    def compute_activations(self, inputs: Tensor) -> list[Tensor]:
        """Return the output of each of the perceptron's layers, after its activation. The last is the block's output.

        `inputs` may be symbolic: `keras.Model(model.input, block.compute_activations(block.input))`.
        """
        activations = []
        for index in range(len(self.filters)):
            inputs = self.apply_units(range(index, index + 1), inputs)
            activations.append(inputs)
        return activations

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.apply_units(range(len(self.convs)), inputs, training=training)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch_size, *conv_sizes, _ = self.convs[0].compute_output_shape(input_shape)
        output_sizes = [size // 2 if size and self.early_pool else size for size in conv_sizes]
        return (batch_size, *output_sizes, self.filters[-1])

    def compute_folded_weights(self) -> list[np.ndarray]:
        """Return the weights with which the same block without batch norm gives this block's inference output."""
        weights = []
        for conv, *normalizations in self.units:
            if normalizations:
                *gamma, beta, mean, variance = normalizations[0].get_weights()
                scale = (gamma[0] if gamma else 1) / np.sqrt(variance + normalizations[0].epsilon)
                weights += [conv.get_weights()[0] * scale, beta - mean * scale]
            else:
                weights += conv.get_weights()
        return weights

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.kernel_initializer)
        # Newer Keras versions serialize unset options that the version on Colab would reject.
        initializer["config"] = {name: value for name, value in initializer["config"].items() if value is not None}
        return {
            **super().get_config(),
            **get_attribute_config(
                self, "filters", "kernel_size", "strides", "padding", "batch_norm", "class_layer", "early_pool"
            ),
            "activation": keras.activations.serialize(self.activation),
            "class_activation": keras.activations.serialize(self.class_activation),
            "kernel_initializer": initializer,
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
        }
