"""A dense layer with DropConnect."""

from typing import Any

import keras
from keras import ops

from nin_keras.errors import NINError
from nin_keras.layers.common import get_attribute_config, serializable
from nin_keras.utils.arrays import Tensor


@serializable
class DropConnect(keras.layers.Dense):
    """A dense layer that zeroes a random fraction of its weights in each training step.

    The whole batch uses one mask. The remaining weights are scaled by `1 / (1 - rate)`, so that the layer is a plain
    dense layer at inference.

    Args:
        units: The number of outputs.
        rate: The fraction of weights to drop.
        seed: The random seed of the masks.

    >>> DropConnect(10, 0.5)(keras.Input((64,))).shape
    (None, 10)
    """

    def __init__(self, units: int, rate: float = 0.5, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        if not 0 <= rate < 1:
            raise NINError(f"DropConnect's `rate` must be at least 0 and below 1. Received rate={rate}.")
        self.rate = rate
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not training:
            return super().call(inputs)
        kernel = keras.random.dropout(ops.convert_to_tensor(self.kernel), self.rate, seed=self.seed_generator)
        outputs = ops.matmul(inputs, kernel)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "rate", "seed")}
