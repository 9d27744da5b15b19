"""What a model stores about itself, beside its layers and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from nin_keras.images.image_rule import ImageRule, Size


class OperatingPoint(TypedDict):
    """The recall by class that a model's thresholds were fitted for, and the thresholds that it had before."""

    target_recall: dict[str, float]
    default_thresholds: list[float] | None


def get_default_thresholds(
    thresholds: Sequence[float] | None, operating_point: OperatingPoint | None
) -> Sequence[float] | None:
    """Return the thresholds that a model would have without its operating point."""
    return operating_point["default_thresholds"] if operating_point else thresholds


@dataclass(frozen=True)
class ModelSpec:
    """The description that a builder stores in a model's last layer, and that every export copies.

    Args:
        class_names: One name per output.
        image_size: The height and width that images are resized to.
        activation: The last layer's activation, or None if the model returns logits.
        image_rule: How the training images were decoded and resized, or None if that is unknown.
        has_class_names: False if `class_names` are only the output indices.
        backbone: The name of the pretrained backbone, if there is one.
        thresholds: Each class's decision threshold, if thresholds were fitted.
        task: The task's name, or None if only the activation, or the loss of the user's own `fit`, shows the task.
        network_settings: The settings that describe the network, such as `preset` and `batch_norm`. `init` and
            `weights=` read them. A model that no builder made has none.
        operating_point: What `thresholds` were fitted for, if `target_recall` was set.
    """

    class_names: tuple[str, ...]
    image_size: Size
    activation: str | None = "softmax"
    image_rule: ImageRule | None = None
    has_class_names: bool = True
    backbone: str | None = None
    thresholds: tuple[float, ...] | None = None
    task: str | None = None
    network_settings: Mapping[str, Any] = field(default_factory=dict)
    operating_point: OperatingPoint | None = None
