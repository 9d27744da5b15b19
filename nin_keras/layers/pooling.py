"""Layers that reduce feature maps: global average pooling, max pooling, and the sum of several maps."""

import functools
import math
from typing import Any

import keras
from keras import ops

from nin_keras.layers.common import Float32Layer, Shape, get_attribute_config, serializable
from nin_keras.utils.arrays import Tensor


@serializable
class GlobalAveragePooling(Float32Layer):
    """Averages each feature map in float32, which gives one logit per class activation map of any size.

    Maps `(batch, height, width, classes)` to `(batch, classes)`.

    >>> GlobalAveragePooling()(np.arange(4.0).reshape(1, 2, 2, 1)).numpy().tolist()
    [[1.5]]
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_spec = keras.InputSpec(ndim=4)

    def call(self, inputs: Tensor) -> Tensor:
        return ops.mean(inputs, axis=(1, 2))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[-1])


@serializable
class CeilMaxPooling2D(keras.layers.Layer):
    """Stride-2 max pooling whose last window may extend past the border, as in the maxout networks.

    Args:
        pool_size: The height and width of the window.
    """

    strides = 2
    padding = "valid"

    def __init__(self, pool_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_size = pool_size

    def call(self, inputs: Tensor) -> Tensor:
        # Repeating the last row or column changes no maximum.
        if (inputs.shape[1] - self.pool_size) % 2:
            inputs = ops.concatenate([inputs, inputs[:, -1:]], axis=1)
        if (inputs.shape[2] - self.pool_size) % 2:
            inputs = ops.concatenate([inputs, inputs[:, :, -1:]], axis=2)
        return ops.max_pool(inputs, self.pool_size, self.strides, data_format="channels_last")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        height, width = ((size - self.pool_size + 1) // 2 + 1 for size in input_shape[1:3])
        return (input_shape[0], height, width, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "pool_size")}


@serializable
class SumOfMaps(Float32Layer):
    """Sums a list of feature maps, after bilinear upsampling to the largest size. Upsampling by 2 keeps the mean."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        sums_by_size: dict[Shape, Tensor] = {}
        for feature_maps in inputs:  # maps of equal size are summed first, so that fewer are upsampled
            size = tuple(feature_maps.shape[1:3])
            sums_by_size[size] = sums_by_size[size] + feature_maps if size in sums_by_size else feature_maps
        max_size = max(sums_by_size, key=math.prod)
        upsampled_maps = (
            feature_maps if size in (max_size, (1, 1)) else ops.image.resize(feature_maps, max_size)
            for size, feature_maps in sums_by_size.items()
        )
        return functools.reduce(ops.add, upsampled_maps)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return max(input_shape, key=lambda shape: math.prod(shape[1:3]))


class MapMeans(Float32Layer):
    """Averages each feature map, and multiplies the result by a kernel that is initialized to ones.

    Like the kernel of a convolution, it can absorb a rescaling of the input channels.
    """

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight((input_shape[-1], 1), "ones", name="kernel")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.mean(inputs, axis=(1, 2)) * self.kernel[:, 0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[-1]
