"""The maxout unit."""

import functools
from typing import Any

import keras
from keras import ops

from nin_keras.errors import NINError
from nin_keras.layers.common import Shape, get_attribute_config, serializable
from nin_keras.utils.arrays import Tensor


@serializable
class Maxout(keras.layers.Layer):
    """Takes the maximum of each group of `pieces` consecutive channels. It follows a linear layer.

    Maps `(..., channels * pieces)` to `(..., channels)`.

    Args:
        pieces: The number of input channels per output channel.

    >>> Maxout(2)(np.array([[1.0, 4.0, 3.0, 2.0]])).numpy().tolist()
    [[4.0, 3.0]]
    """

    def __init__(self, pieces: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pieces = pieces

    def build(self, input_shape: Shape) -> None:
        if self.pieces < 1 or input_shape[-1] % self.pieces:
            raise NINError(f"Maxout needs a multiple of {self.pieces} input channels. Received {input_shape[-1]}.")

    def call(self, inputs: Tensor) -> Tensor:
        pieces = ops.unstack(ops.reshape(inputs, (-1, self.pieces)), self.pieces, axis=1)
        maxima = functools.reduce(ops.maximum, pieces)
        return ops.reshape(maxima, self.compute_output_shape(ops.shape(inputs)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], input_shape[-1] // self.pieces)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "pieces")}
