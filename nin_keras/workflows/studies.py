"""The definitions of the papers' comparisons, which `compare` runs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variant:
    """One configuration in a study.

    Args:
        name: The label in `results.csv`.
        settings: The settings that distinguish it from the other variants.
        paper_error: The published CIFAR-10 error in percent, at the paper's model size and training budget.
        same_time_as: The name of a variant whose training time this one matches, by adjusting its epoch count.
    """

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    paper_error: float | None = None
    same_time_as: str | None = None


@dataclass(frozen=True)
class Study:
    """A set of variants that are trained on the same split.

    Args:
        shared_settings: The settings of every variant.
        variants: The configurations to compare.
        extra_metric: `"gradients"` for each block's gradient norm at the start of fine-tuning, or `"shifted"` for the
            accuracy on translated held-out images.
        plan_settings: The settings that determine the image size and the default epoch count. The default suits every
            small network, and ZCA whitening.
    """

    shared_settings: dict[str, Any]
    variants: list[Variant]
    extra_metric: str | None = None
    plan_settings: dict[str, Any] = field(default_factory=lambda: {"preset": "cifar", "pretrain_epochs": 0.0})


STAGE_EPOCHS = 0.5
PRETRAINING_METHODS: dict[str, dict[str, Any]] = {
    "none": {"pretrain_epochs": 0.0},
    # A block has three layers, so layer-wise and mlpconv-wise pre-training process the same number of images.
    "layer-wise": {"pretraining": "layer", "pretrain_epochs": STAGE_EPOCHS / 3},
    "mlpconv-wise": {"pretrain_epochs": STAGE_EPOCHS},
    "DSN": {"companion_loss": "hinge"},
}
NORMALIZATIONS: dict[str, dict[str, Any]] = {"batch norm": {"batch_norm": True}, "no batch norm": {"batch_norm": False}}
HEADS: dict[str, dict[str, Any]] = {
    "dense": {"head": "dense"},
    "dense with dropout": {"head": "dense", "head_dropout": 0.5},
    "average pooling": {"head": "gap"},
}
HEAD_PAPER_ERRORS = {"nin": (11.59, 10.88, 10.41), "cnn": (17.56, 15.99, 16.46)}  # in the order of HEADS
NIN_SETTINGS = {"model": "nin"}
ALEXNET_SETTINGS = {"model": "alexnet"}
# In narrow layers, the NIN authors' Gaussian initializer scales the activations down at every layer, so gradients
# vanish with depth.
INITIALIZERS: dict[str, dict[str, Any]] = {"He": {"kernel_stddev": None}, "Gaussian 0.05": {"kernel_stddev": 0.05}}

STUDIES = {
    "networks": Study(
        shared_settings={},
        variants=[
            Variant("MPNIN", {"model": "mpnin"}),
            Variant("NIN", NIN_SETTINGS, paper_error=10.41),
            Variant("DSN", {"model": "dsn"}, paper_error=9.65),
            Variant("maxout", {"model": "maxout"}, paper_error=11.68),
            Variant("AlexNet", ALEXNET_SETTINGS),
            Variant("CNN", {"model": "cnn", "head_dropout": 0.5}, paper_error=15.99),
        ],
    ),
    "head": Study(
        shared_settings={},
        variants=[
            *(
                Variant(f"{model.upper()}, {head}", {"model": model, **head_settings}, paper_error)
                for model, paper_errors in HEAD_PAPER_ERRORS.items()
                for (head, head_settings), paper_error in zip(HEADS.items(), paper_errors, strict=True)
            ),
            Variant("NIN, dense with DropConnect", {**NIN_SETTINGS, "head": "dense", "head_dropconnect": 0.5}),
        ],
    ),
    "pretraining": Study(
        shared_settings=NIN_SETTINGS,
        variants=[
            *(
                Variant(f"{normalization}, {method}", {**settings, **PRETRAINING_METHODS[method]})
                for normalization, settings in NORMALIZATIONS.items()
                for method in PRETRAINING_METHODS
            ),
            *(
                Variant(
                    f"{normalization}, mlpconv-wise, 1×1 head",
                    {**settings, **PRETRAINING_METHODS["mlpconv-wise"], "head_grid": 1},
                )
                for normalization, settings in NORMALIZATIONS.items()
            ),
            *(
                Variant(
                    f"{normalization}, {method}, equal time",
                    {**settings, **PRETRAINING_METHODS[method]},
                    same_time_as=f"{normalization}, mlpconv-wise",
                )
                for normalization, settings in NORMALIZATIONS.items()
                for method in ("none", "layer-wise", "DSN")
            ),
        ],
        extra_metric="gradients",
    ),
    "depth": Study(
        shared_settings={**NIN_SETTINGS, "depth": 3, "width": 0.5},
        variants=[
            *(
                variant
                for initializer, settings in INITIALIZERS.items()
                for variant in (
                    Variant(f"{initializer}, none", settings),
                    Variant(f"{initializer}, mlpconv-wise", {**settings, **PRETRAINING_METHODS["mlpconv-wise"]}),
                    Variant(f"{initializer}, none, equal time", settings, same_time_as=f"{initializer}, mlpconv-wise"),
                )
            ),
            Variant("Gaussian 0.05, none, batch norm", {**INITIALIZERS["Gaussian 0.05"], "batch_norm": True}),
        ],
        extra_metric="gradients",
    ),
    "transfer": Study(
        shared_settings={"model": "mpnin"},
        variants=[
            Variant("head only", {"epochs": 0}),
            Variant("stagewise"),
            Variant("all at once", {"pretrain_epochs": 0.0}),
            Variant("all at once, equal time", {"pretrain_epochs": 0.0}, same_time_as="stagewise"),
        ],
        plan_settings={"backbone": "mobilenetv4"},
    ),
    "dropout": Study(
        shared_settings=NIN_SETTINGS,
        variants=[
            Variant("none", {"dropout": 0.0}, paper_error=14.51),
            Variant("0.5", {"dropout": 0.5}, paper_error=10.41),
        ],
    ),
    "whitening": Study(
        shared_settings=NIN_SETTINGS,
        variants=[
            Variant("standardised", {"whitening": "standard"}),
            Variant("global contrast", {"whitening": "gcn"}),
            Variant("global contrast and ZCA", {"whitening": "zca"}, paper_error=10.41),
            Variant("local contrast", {"whitening": "lcn"}),
        ],
    ),
    "activation": Study(
        shared_settings=ALEXNET_SETTINGS,
        variants=[
            Variant("ReLU"),
            Variant("tanh", {"activation": "tanh"}),
            Variant("sigmoid", {"activation": "sigmoid"}),
        ],
    ),
    "pooling": Study(
        shared_settings=ALEXNET_SETTINGS,
        variants=[Variant("overlapping, 3×3"), Variant("not overlapping, 2×2", {"pool_size": 2})],
    ),
    "lrn": Study(
        shared_settings=ALEXNET_SETTINGS,
        variants=[Variant("with response normalisation"), Variant("without", {"lrn": False})],
    ),
    "augmentation": Study(
        shared_settings={**NIN_SETTINGS, "cutout": 0.0, "color": 0.0},
        variants=[
            Variant("none", {"shift": 0.0, "flip": False}, paper_error=10.41),
            Variant("shifts", {"shift": 1 / 16, "flip": False}),
            Variant("shifts and flips", {"shift": 1 / 16, "flip": True}, paper_error=8.81),
        ],
    ),
    "translation": Study(
        shared_settings={**NIN_SETTINGS, "shift": 0.0},
        variants=[Variant(head, head_settings) for head, head_settings in HEADS.items()],
        extra_metric="shifted",
    ),
}
