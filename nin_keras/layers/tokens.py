"""The layers that a vision transformer needs in addition to Keras's dense and normalization layers."""

from typing import Any

import keras
import numpy as np
from keras import ops

from nin_keras.errors import NINError
from nin_keras.layers.common import Shape, get_attribute_config, serializable
from nin_keras.utils.arrays import Tensor


def _compute_bicubic_matrix(source_size: int, target_size: int) -> np.ndarray:
    """Return the matrix that resamples an axis from `source_size` to `target_size`.

    It matches PyTorch's bicubic `interpolate`: a = -0.75, edge padding and no antialiasing.
    """
    centers = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    source_indices = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    distances = np.abs(source_indices - centers[:, None])
    inner_weights = (1.25 * distances - 2.25) * distances**2 + 1
    outer_weights = -0.75 * (((distances - 5) * distances + 8) * distances - 4)
    weights = np.where(distances < 1, inner_weights, outer_weights)
    matrix = np.zeros((target_size, source_size), "float32")
    np.add.at(matrix, (np.arange(target_size)[:, None], source_indices.clip(0, source_size - 1)), weights)
    return matrix


@serializable
class Tokens(keras.layers.Layer):
    """Converts a grid of patch embeddings to a class token and one token per patch, with position embeddings.

    Maps `(batch, height, width, channels)` to `(batch, 1 + height * width, channels)`.

    Args:
        side: The height and width of the stored grid of position embeddings, which is resampled to the input's size.
    """

    def __init__(self, side: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side = side

    def build(self, input_shape: Shape) -> None:
        if None in input_shape[1:]:
            raise NINError("A transformer backbone needs a fixed height and width in `input_shape`.")
        self.class_token = self.add_weight(shape=input_shape[-1:], initializer="zeros", name="class_token")
        # It is stored as a vector, since a weight with more than one axis would be treated as a kernel.
        self.positions = self.add_weight(shape=(self.side**2 * input_shape[-1],), initializer="zeros", name="positions")

    def call(self, patches: Tensor) -> Tensor:
        _, height, width, channel_count = patches.shape
        y_resampling = ops.cast(_compute_bicubic_matrix(self.side, height), self.compute_dtype)
        x_resampling = ops.cast(_compute_bicubic_matrix(self.side, width), self.compute_dtype)
        positions = ops.matmul(y_resampling, ops.reshape(self.positions, (self.side, -1)))
        positions = ops.matmul(x_resampling, ops.reshape(positions, (height, self.side, channel_count)))
        tokens = ops.reshape(patches + positions, (-1, height * width, channel_count))
        return ops.concatenate([ops.zeros_like(tokens[:, :1]) + self.class_token, tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], 1 + input_shape[1] * input_shape[2], input_shape[3]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "side")}


@serializable
class SelfAttention(keras.layers.Layer):
    """Multi-head scaled dot-product attention. The input has each token's query, key and value concatenated.

    Maps `(batch, tokens, 3 * channels)` to `(batch, tokens, channels)`.

    Args:
        heads: The number of attention heads.
    """

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def call(self, inputs: Tensor) -> Tensor:
        _, token_count, channel_count = self.compute_output_shape(inputs.shape)
        head_size = channel_count // self.heads
        query, key, value = (
            ops.transpose(ops.reshape(projection, (-1, token_count, self.heads, head_size)), (0, 2, 1, 3))
            for projection in ops.split(inputs, 3, axis=-1)
        )
        scores = ops.matmul(query * head_size**-0.5, ops.transpose(key, (0, 1, 3, 2)))
        attention_weights = ops.cast(ops.softmax(ops.cast(scores, "float32")), value.dtype)
        head_outputs = ops.matmul(attention_weights, value)
        return ops.reshape(ops.transpose(head_outputs, (0, 2, 1, 3)), (-1, token_count, channel_count))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[1], input_shape[2] // 3

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "heads")}


@serializable
class TokenMaps(keras.layers.Layer):
    """Converts `[tokens, patches]` to feature maps of the shape of `patches`, and the class token as 1×1 maps."""

    def call(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        tokens, patches = inputs
        patch_maps = ops.reshape(tokens[:, 1:], (-1, *patches.shape[1:]))
        class_token_maps = ops.expand_dims(tokens[:, :1], 1)
        return patch_maps, class_token_maps

    def compute_output_shape(self, input_shape: list[Shape]) -> tuple[Shape, Shape]:
        batch_size, height, width, channel_count = input_shape[1]
        return (batch_size, height, width, channel_count), (batch_size, 1, 1, channel_count)
