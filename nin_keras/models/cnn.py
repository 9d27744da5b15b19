"""The conventional network of the NIN paper's ablation."""

from typing import Any

import keras

from nin_keras.config.presets import Block
from nin_keras.config.signatures import check_keywords, expand_forwarded_signature
from nin_keras.layers.common import Shape
from nin_keras.models.nin import build_nin

# A block with one layer is a plain convolution. The last block has no hidden layers, only the layer that `build_nin`
# appends. That convolution replaces the paper's locally connected layer.
CNN_BLOCKS = (*[Block((64,), 5, "max")] * 3, Block((), 3))
CNN_DEFAULTS: dict[str, Any] = {"blocks": CNN_BLOCKS, "head": "dense", "name": "cnn"}


@expand_forwarded_signature(build_nin, without=("preset", "backbone"), **CNN_DEFAULTS)
def build_cnn(input_shape: Shape = (32, 32, 3), num_classes: int = 10, **options: Any) -> keras.Model:
    """Build three 5×5 convolutions of 64 filters, each with max pooling, then a 3×3 convolution and a dense head.

    Args:
        **options: The other arguments of `build_nin`.

    >>> build_cnn((32, 32, 3), 10, head="gap").output_shape
    (None, 10)
    """
    check_keywords(build_cnn, options)
    return build_nin(input_shape, num_classes, **{**CNN_DEFAULTS, **options})
