"""The base class, the registration decorator and the utilities that the layers have in common."""

from typing import Any

import keras

Shape = tuple[Any, ...]

# Saved models contain these registered names, so the package name must not change.
serializable = keras.saving.register_keras_serializable(package="nin_keras")


class Float32Layer(keras.layers.Layer):
    """A layer that computes in float32 under every precision policy."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def get_attribute_config(layer: keras.layers.Layer, *names: str) -> dict[str, Any]:
    """Return the attributes `names` of `layer` as config entries, with Keras's tracked lists as plain lists."""
    values = {name: getattr(layer, name) for name in names}
    return {name: list(value) if isinstance(value, list | tuple) else value for name, value in values.items()}


def is_tensorflow_on_cpu() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def is_jax_on_cpu() -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    return jax.default_backend() == "cpu"
