"""Disabling the reduced-precision float32 arithmetic of accelerators."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Compute float32 matrix products in full precision.

    By default, a GPU rounds their operands to a 10-bit mantissa (TF32), and a TPU to a 7-bit one. A linear probe's
    logits are a small difference of large sums, so that rounding would change them.
    """
    if keras.backend.backend() == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
        return
    import tensorflow as tf

    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
