"""Data that is passed to a tuner's `search`, as in keras-tuner's guides, and not to the hypermodel."""

import json
from dataclasses import asdict
from typing import Any

import keras

from nin_keras.config.settings import Settings
from nin_keras.data.dataset import Dataset
from nin_keras.data.loaders import is_loader
from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.tasks import get_task
from nin_keras.training.building import DataShape, build_network_for_shape, fit_preprocessing

# A fixed hyperparameter that describes the data. With it, a later process can build a trial's model without the data.
DATA_HYPERPARAMETER = "tuner/data"


def parse_search_arguments(
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    validation_split: float | None = None,
    validation_data: Any = None,
    **other_arguments: Any,
) -> tuple[Any, dict[str, Any]]:
    """Return the DATA argument and the settings that these arguments of Keras's `fit` stand for."""
    if other_arguments:
        raise NINError(f"`search` does not take `{min(other_arguments)}` here. Pass settings to NINHyperModel.")
    if x is None or (y is None) != is_loader(x):
        raise NINError("Pass `search` images `x` with labels `y`, or only `x`: a tf.data.Dataset or PyDataset.")
    if not is_loader(validation_data) and validation_data is not None and len(validation_data) != 2:
        raise NINError("`validation_data` must be `(x_val, y_val)`, a tf.data.Dataset or a PyDataset.")
    settings = {"batch_size": batch_size, "validation_fraction": validation_split or None}
    training_data = x if y is None else (x, y)
    if validation_data is None:
        return training_data, settings
    if is_loader(x) or is_loader(validation_data):
        return {"train": training_data, "validation": validation_data}, settings
    return {"x_train": x, "y_train": y, "x_val": validation_data[0], "y_val": validation_data[1]}, settings


def describe_data(settings: Settings, dataset: Dataset) -> str:
    """Return the value of `DATA_HYPERPARAMETER`."""
    preprocessing = fit_preprocessing(settings, dataset)
    description = {
        "fingerprint": dataset.compute_fingerprint(),
        "input_shape": dataset.images.shape,
        "class_names": dataset.class_names,
        "has_class_names": dataset.targets.has_class_names,
        "task": dataset.task.name,
        "image_rule": asdict(dataset.images.image_rule),
        "preprocessing": preprocessing and list(map(keras.layers.serialize, preprocessing)),
    }
    return json.dumps(description)


def get_fingerprint(description_text: str) -> str:
    return json.loads(description_text)["fingerprint"]


def build_described_network(settings: Settings, description_text: str) -> keras.Model:
    """Return the untrained network for the data that `describe_data` described."""
    description = json.loads(description_text)
    height, width, channel_count = description["input_shape"]
    data_shape = DataShape(
        (height, width, channel_count),
        description["class_names"],
        description["has_class_names"],
        get_task(description["task"]),
        ImageRule(**description["image_rule"]),
    )
    layer_configs = description["preprocessing"]
    return build_network_for_shape(
        settings, data_shape, layer_configs and list(map(keras.layers.deserialize, layer_configs))
    )
