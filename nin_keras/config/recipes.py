"""Recipes: named overrides of the default settings. docs/benchmarks.md has the hardware for the figures here."""

from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    # `nin train`: 91% on the sample in half a minute. The defaults of `Settings` are this recipe.
    "fast": {},
    # `nin train CIFAR10 --flip --recipe best --epochs 70 --skip-easy 0`: 92.07% at 50 s per epoch, in float32.
    "best": {
        "epochs": 60,
        "learning_rate": 0.07,
        "label_smoothing": 0.1,
        "shift": 1 / 8,
        "cutout": 3 / 8,
        "color": 0.2,
    },
    # `nin train CIFAR10 --recipe paper --epochs 26`: 85.3%. That is a tenth of the NIN authors' schedule.
    "paper": {
        "model": "nin",
        "preset": "cifar",
        "epochs": 260,
        "batch_size": 128,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "label_smoothing": 0.0,
        "whitening": "zca",
        "dropout": 0.5,
        "class_relu": True,
        "kernel_stddev": 0.05,
        "balance": False,
        "calibration_fraction": 0.0,
        "flip": False,
        "shift": 0.0,
    },
}
# `nin train CIFAR10 --preset sprint --flip --epochs 9`: 91.7% in 158 s. Such a short run overfits little.
FAST_SETTINGS_BY_PRESET: dict[str, dict[str, Any]] = {"sprint": {"shift": 1 / 32}}
# These presets minimize the time to accuracy, so by default they are NINs with batch norm and no pre-training stages.
PRESETS_WITHOUT_STAGES = {"sprint"}
# The NIN authors used ZCA whitening only for CIFAR.
PAPER_WHITENING_BY_PRESET = {"svhn": "lcn", "mnist": "standard", "imagenet": "standard"}
# Without batch norm, a layer's output depends on the scale of its kernel, so Muon needs lower learning rates.
RATES_WITHOUT_BATCH_NORM = {"learning_rate": 0.04, "adam_ratio": 0.05}
# On a pretrained backbone, these override any recipe. docs/backbones.md has the scores and times of
# `nin train PHOTOS --flip`.
BACKBONE_SETTINGS: dict[str, Any] = {
    "pretrain_epochs": 1.0,
    "learning_rate": 0.005,
    "adam_ratio": 0.4,
    "label_smoothing": 0.1,
    "shift": 0.0,
    "crop": 0.4,
}
