"""The table of networks that `train` can build. A new one is a module in `nin_keras.models` and an entry here."""

from dataclasses import dataclass, field
from typing import Any

MLPCONV_OPTIONS = frozenset(
    {"blocks", "width", "depth", "kernel_size", "batch_norm", "dropout", "activation", "pool_size", "kernel_stddev"}
    | {"head", "head_dropout", "head_dropconnect", "class_relu"}
)


@dataclass(frozen=True)
class Network:
    """One value of the `model` setting.

    Args:
        builder: The builder function, as `module:function` under `nin_keras.models`.
        options: The settings that the builder takes as keyword arguments.
        defaults: Default settings that differ from those of `Settings`.
        image_sizes: The default side of a large image by preset, with the key `None` for any other preset. If this is
            empty, the size comes from the NIN preset.
        fixed_arguments: Keyword arguments that `train` always passes to the builder.
    """

    builder: str
    options: frozenset[str]
    defaults: dict[str, Any]
    image_sizes: dict[str | None, int] = field(default_factory=dict)
    fixed_arguments: dict[str, Any] = field(default_factory=dict)


NETWORKS = {
    "mpnin": Network(
        "nin:build_mpnin",
        MLPCONV_OPTIONS | {"preset", "backbone"},
        {"preset": "tiny", "batch_norm": True, "dropout": 0.0},
    ),
    "nin": Network("nin:build_nin", MLPCONV_OPTIONS | {"preset", "backbone"}, {"preset": "tiny", "dropout": 0.0}),
    "dsn": Network(
        "dsn:build_dsn",
        MLPCONV_OPTIONS | {"preset"},
        {"preset": "tiny", "dropout": 0.0, "companion_loss": "hinge"},
        # The training phase adds the auxiliary classifiers, so that the run saves the plain network.
        fixed_arguments={"companion_loss": None},
    ),
    "cnn": Network("cnn:build_cnn", MLPCONV_OPTIONS, {"dropout": 0.0, "head": "dense"}, image_sizes={None: 32}),
    "maxout": Network(
        "maxout:build_maxout",
        frozenset({"preset", "dropout"}),
        {"dropout": 0.2, "learning_rate": 0.02, "adam_ratio": 0.1},
        image_sizes={None: 32, "mnist": 28},
    ),
    "alexnet": Network(
        "alexnet:build_alexnet",
        frozenset({"preset", "dropout", "activation", "lrn", "pool_size"}),
        {"learning_rate": 0.02, "adam_ratio": 0.03},
        image_sizes={None: 227, "small": 32},
    ),
}
