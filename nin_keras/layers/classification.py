"""The last layer of every model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras

from nin_keras.config.model_spec import ModelSpec, OperatingPoint
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers.common import Float32Layer, serializable
from nin_keras.runs.migrations import migrate_layer_config
from nin_keras.utils.arrays import Tensor


@serializable
class Classification(Float32Layer):
    """Converts logits to probabilities, and stores the model's description as `spec`.

    Args:
        class_names: One name per output.
        image_size: The height and width that images are resized to.
        activation: `"softmax"`, `"sigmoid"`, or `None` for logits.
        image_rule: How the training images were decoded and resized. `None` means that this is unknown.
        named: False if `class_names` are only the output indices.
        backbone: The name of the pretrained network that the model is built on, if any.
        thresholds: With a sigmoid, the probability from which each class is predicted. The default is 0.5. With a
            softmax, the label is the class with the highest ratio of probability to threshold.
        task: The task's name. The default follows from `activation`.
        network_settings: The builder's settings, which `init` and `weights=` read.
        operating_point: The target recall that `thresholds` were fitted for, if any.

    >>> layers.Classification(["cat", "dog"], (64, 64))(np.zeros((1, 2))).numpy().tolist()
    [[0.5, 0.5]]
    """

    def __init__(
        self,
        class_names: Sequence[str],
        image_size: Sequence[int],
        activation: str | None = "softmax",
        image_rule: ImageRule | None = None,
        named: bool = True,
        backbone: str | None = None,
        thresholds: Sequence[float] | None = None,
        task: str | None = None,
        network_settings: Mapping[str, Any] | None = None,
        operating_point: OperatingPoint | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spec = ModelSpec(
            class_names=tuple(class_names),
            image_size=(int(image_size[0]), int(image_size[1])),
            activation=getattr(activation, "__name__", activation),
            image_rule=image_rule,
            has_class_names=named,
            backbone=backbone,
            thresholds=tuple(thresholds) if thresholds else None,
            task=task,
            network_settings=dict(network_settings or {}),
            operating_point=operating_point,
        )
        # Files that are saved in the `.keras` archive. They are not weights, so that `load_weights` fits a new model.
        self.assets: dict[str, bytes] = {}

    @classmethod
    def from_spec(cls, spec: ModelSpec, name: str) -> "Classification":
        layer = cls(spec.class_names, spec.image_size, name=name)
        layer.spec = spec
        return layer

    def call(self, inputs: Tensor) -> Tensor:
        return keras.activations.get(self.spec.activation)(inputs)

    def save_assets(self, directory: str) -> None:
        for name, content in self.assets.items():
            Path(directory, name).write_bytes(content)

    def load_assets(self, directory: str | None) -> None:
        if directory:
            self.assets = {path.name: path.read_bytes() for path in Path(directory).glob("*.npz")}

    def get_config(self) -> dict[str, Any]:
        spec_config = asdict(self.spec)
        spec_config["named"] = spec_config.pop("has_class_names")
        return {**super().get_config(), **json.loads(json.dumps(spec_config))}  # with lists in place of tuples

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Classification":
        rule_config = config.get("image_rule")
        return cls(**{**migrate_layer_config(config), "image_rule": rule_config and ImageRule(**rule_config)})
