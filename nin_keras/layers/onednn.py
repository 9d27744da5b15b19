"""A workaround for oneDNN's reference convolution, which is over 100 times slower than its optimized ones.

For a float32 2-D convolution of one image with a kernel that is not a constant, TensorFlow asks oneDNN to take the
kernel in its plain layout. Without AVX-512, only the reference implementation accepts that layout. A 3-D convolution
of depth 1 gives the same values, and TensorFlow lets oneDNN choose its layout.
"""

import functools
import os
import platform
from typing import Any

import keras
import numpy as np

from nin_keras.layers.common import is_tensorflow_on_cpu
from nin_keras.utils.arrays import Tensor

# The graphs that Keras traces for `fit`, `evaluate` and `predict`. Any other may be for export, and is not changed.
KERAS_GRAPH_PREFIXES = ("one_step_on_data", "multi_step_on_")


def is_limited_to_avx2() -> bool:
    """Return whether oneDNN runs on an x86 processor and cannot use AVX-512."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    available_extensions = extensions.get("baseline", []) + extensions.get("found", [])
    has_avx512 = not {"X86_V4", "AVX512_SKX"}.isdisjoint(available_extensions)
    return not has_avx512 or os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith(("SSE", "AVX2"))


def reroute_single_image_convolutions() -> None:
    """Wrap `tf.nn.convolution`, which every Keras convolution layer calls, if this processor needs it.

    Importing `nin_keras` enables oneDNN for the whole process, so Keras's built-in layers need the workaround too.
    """
    is_onednn_disabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0"
    if keras.backend.backend() != "tensorflow" or is_onednn_disabled or not is_limited_to_avx2():
        return
    import tensorflow as tf

    original_convolution = tf.nn.convolution

    @functools.wraps(original_convolution)
    @tf.autograph.experimental.do_not_convert
    def convolve(
        input: Tensor,
        filters: Tensor,
        strides: Any = None,
        padding: Any = "VALID",
        data_format: str | None = None,
        dilations: Any = None,
        name: str | None = None,
    ) -> Tensor:
        def convolve_2d() -> Tensor:
            return original_convolution(input, filters, strides, padding, data_format, dilations, name)

        def convolve_3d() -> Tensor:
            volume, volume_filters = tf.expand_dims(input, 1), tf.expand_dims(filters, 0)
            return tf.squeeze(original_convolution(volume, volume_filters, (1, *strides), padding), 1)

        is_plain_2d = data_format == "NHWC" and np.shape(strides) == (2,) and np.all(np.equal(dilations, 1))
        if not (is_plain_2d and _may_reach_reference_kernel(input, filters)):
            return convolve_2d()
        if input.shape[0] == 1:
            return convolve_3d()
        return tf.cond(tf.equal(tf.shape(input)[0], 1), convolve_3d, convolve_2d)

    tf.nn.convolution = convolve


def _may_reach_reference_kernel(inputs: Tensor, kernel: Tensor) -> bool:
    import tensorflow as tf

    if not tf.is_tensor(inputs) or inputs.dtype != tf.float32 or inputs.shape.rank != 4:
        return False
    runs_locally = tf.executing_eagerly() or tf.compat.v1.get_default_graph().name.startswith(KERAS_GRAPH_PREFIXES)
    is_grouped = inputs.shape[-1] != kernel.shape[-2]
    return runs_locally and inputs.shape[0] in (1, None) and not is_grouped and is_tensorflow_on_cpu()
