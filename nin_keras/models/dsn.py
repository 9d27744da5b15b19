"""Deeply supervised nets."""

from typing import Any

import keras

from nin_keras.config.signatures import check_keywords, expand_forwarded_signature
from nin_keras.layers.common import Shape
from nin_keras.models.nin import build_nin
from nin_keras.models.structure import get_output_layer
from nin_keras.models.supervision import DeepSupervision

DSN_DEFAULTS: dict[str, Any] = {"pool": "max", "name": "dsn"}


@expand_forwarded_signature(build_nin, without=("backbone",), **DSN_DEFAULTS)
def build_dsn(
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    preset: str | None = None,
    *,
    companion_loss: str | None = "hinge",
    companion_weight: float = 0.3,
    decay_steps: int = 50_000,
    threshold: float = 0.05,
    **options: Any,
) -> keras.Model:
    """Build a NIN that uses only max pooling, wrapped in `DeepSupervision`.

    Args:
        companion_loss: The loss of the auxiliary classifiers: `"hinge"` or `"softmax"`. With `None`, or without the
            head, the result is the plain functional network.
        companion_weight: The weight of each auxiliary loss at the first step.
        decay_steps: The number of steps over which that weight decays linearly to zero.
        threshold: An auxiliary loss below this value contributes nothing.
        **options: The other arguments of `build_nin`.

    >>> build_dsn((32, 32, 3), 10).network.count_params()
    966986
    """
    check_keywords(build_dsn, options)
    network = build_nin(input_shape, num_classes, preset, **{**DSN_DEFAULTS, **options})
    if companion_loss is None or not options.get("include_top", True):
        return network
    activation = get_output_layer(network).spec.activation
    return DeepSupervision(network, companion_loss, companion_weight, decay_steps, threshold, activation)
