"""The table of pretrained backbones. `nin_keras.backbones` has the code that builds each one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nin_keras.errors import NINError
from nin_keras.utils.files import compute_file_digest

NO_BACKBONE = "none"
CUSTOM_BACKBONE = "own"  # the stored name of a Keras model that was passed as `backbone`
DEFAULT_BACKBONE = "mobilenetv4"
BACKBONE_IMAGE_SIZE = 224  # both backbones were pretrained at this size
BACKBONE_WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class Backbone:
    """The source of a backbone's weights, and its fine-tuning defaults.

    Args:
        name: The backbone's name, which is also the name of its module in `nin_keras.backbones`.
        repository: The Hugging Face repository.
        revision: The commit that has these weights.
        sha256: The digest of `model.safetensors`.
        license: A sentence about the weights' license, for the model card.
        trainable_fraction: The default `tuned_share`: the fraction of multiply-adds, from the top, to fine-tune.
        fine_tuning_samples: The default length of fine-tuning, as epochs times training images.
        shrink: The default `shrink`: the fraction by which each side of a fine-tuning image is reduced.
    """

    name: str
    repository: str = ""
    revision: str = ""
    sha256: str = ""
    license: str = ""
    trainable_fraction: float = 0.3
    fine_tuning_samples: int = 10_000
    shrink: float = 0.0


BACKBONES = {
    "mobilenetv4": Backbone(
        "mobilenetv4",
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
        "They are under Apache-2.0, and were trained on ImageNet, whose own terms of use may bear on yours.",
        trainable_fraction=0.62,
        fine_tuning_samples=24_000,
        shrink=2 / 7,
    ),
    "dinov2": Backbone(
        "dinov2",
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        "They are under Apache-2.0.",
        trainable_fraction=0.16,
        fine_tuning_samples=0,
    ),
}


def identify_backbone(backbone: Any) -> Backbone:
    """Return the entry for a `backbone` setting: a name, a directory with a weights file, or a Keras model."""
    if not isinstance(backbone, str) or backbone == CUSTOM_BACKBONE:
        return Backbone(CUSTOM_BACKBONE)
    if backbone in BACKBONES:
        return BACKBONES[backbone]
    weights_path = Path(backbone).expanduser() / BACKBONE_WEIGHTS_FILE
    if not weights_path.is_file():
        raise NINError(
            f"Unknown backbone {backbone!r}. Choose one of {', '.join([*BACKBONES, NO_BACKBONE])}, or a directory "
            f"with the {BACKBONE_WEIGHTS_FILE} of one."
        )
    return match_weights_file(weights_path, BACKBONES.values())


def match_weights_file(weights_path: Path, candidates: Collection[Backbone]) -> Backbone:
    """Return the one of `candidates` whose digest the file has."""
    digest = _compute_cached_digest(weights_path, weights_path.stat().st_mtime_ns)
    for candidate in candidates:
        if candidate.sha256 == digest:
            return candidate
    repositories = " or ".join(candidate.repository for candidate in candidates)
    raise NINError(
        f"{weights_path.resolve()} is corrupt, or is not the {BACKBONE_WEIGHTS_FILE} of {repositories}. "
        "Delete it and download it again."
    )


@functools.cache
def _compute_cached_digest(path: Path, modification_time: int) -> str:
    return compute_file_digest(path)
