"""Building the network that a run's settings describe."""

import pkgutil
from typing import Any, NamedTuple

import keras
import numpy as np

from nin_keras.config.model_spec import get_default_thresholds
from nin_keras.config.networks import NETWORKS
from nin_keras.config.settings import STORED_NETWORK_SETTINGS, Settings, serialize_settings
from nin_keras.data.dataset import Dataset
from nin_keras.data.image_store import ImageStore
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import GlobalContrastNormalization, LocalContrastNormalization, ZCAWhitening
from nin_keras.models.builder import Layers, create_standardization
from nin_keras.models.folding import get_spec_task
from nin_keras.models.graph import ModelGraph, clone_layer
from nin_keras.models.structure import ModelStructure, update_spec
from nin_keras.models.transfer import load_network, replace_head
from nin_keras.tasks import MULTICLASS, get_task
from nin_keras.tasks.base import Task

MAX_STANDARDIZATION_SAMPLES = 2000


class DataShape(NamedTuple):
    """What a network's layers and spec depend on, apart from the settings and the fitted preprocessing."""

    input_shape: tuple[int, int, int]
    class_names: list[str]
    has_class_names: bool
    task: Task
    image_rule: ImageRule


def build_network(settings: Settings, dataset: Dataset) -> keras.Model:
    """Return the float32 model that the run will save, with its preprocessing fitted to the training images."""
    data_shape = DataShape(
        dataset.images.shape,
        dataset.class_names,
        dataset.targets.has_class_names,
        dataset.task,
        dataset.images.image_rule,
    )
    return build_network_for_shape(settings, data_shape, fit_preprocessing(settings, dataset))


def build_network_for_shape(settings: Settings, data_shape: DataShape, preprocessing: Layers | None) -> keras.Model:
    input_shape, class_names, has_class_names, task, image_rule = data_shape
    if settings.init:
        initial_network = load_network(settings.init)
        remove_balance_offsets(ModelStructure(initial_network))
        network = replace_head(initial_network, class_names, input_shape, image_rule, task, has_class_names)
    else:
        network = build_architecture(
            settings,
            input_shape,
            len(class_names),
            task,
            class_names=class_names,
            image_rule=image_rule,
            preprocessing=preprocessing,
        )
    if isinstance(settings.backbone, keras.Model):  # training must not change the user's model
        network = ModelGraph(network).build_model(clone_layer)
    network_settings = {name: getattr(settings, name) for name in STORED_NETWORK_SETTINGS}
    update_spec(network, network_settings=serialize_settings(network_settings))
    return network


def build_architecture(
    settings: Settings, input_shape: Any, class_count: int, task: Task, **builder_arguments: object
) -> keras.Model:
    """Return the network without anything that is fitted to data."""
    if settings.init:
        return replace_head(load_network(settings.init), list(map(str, range(class_count))), input_shape, task=task)
    network = NETWORKS[settings.model]
    options = {name: value for name in network.options if (value := getattr(settings, name)) is not None}
    build_model = pkgutil.resolve_name(f"nin_keras.models.{network.builder}")
    return build_model(
        input_shape, class_count, task=task.name, **options, **network.fixed_arguments, **builder_arguments
    )


def remove_balance_offsets(structure: ModelStructure) -> None:
    """Give a balanced model the logits that it had in training, or the new run would count the class prior twice."""
    spec = structure.spec
    task_name = MULTICLASS.name if structure.is_binary else get_spec_task(spec).name
    task = get_task(task_name, get_default_thresholds(spec.thresholds, spec.operating_point))
    offsets = task.compute_decision_logits(np.zeros(len(spec.class_names), "float32"))
    structure.transform_logits(1.0, offsets - offsets.mean())


def fit_preprocessing(settings: Settings, dataset: Dataset) -> Layers | None:
    """Return the preprocessing layers for the training images, or None if the network has its own."""
    if settings.backbone or settings.init:
        return None
    whitening, images, training_indices = settings.whitening, dataset.images, dataset.splits["train"]
    if whitening == "standard":
        stride = max(1, len(training_indices) // MAX_STANDARDIZATION_SAMPLES)
        return [_fit_standardization(images, training_indices[::stride])]
    if whitening == "lcn":
        return [GlobalContrastNormalization(1.0), LocalContrastNormalization()]
    contrast_normalization = GlobalContrastNormalization()
    if whitening == "gcn":
        return [contrast_normalization]
    zca = ZCAWhitening()
    zca.adapt(contrast_normalization(batch.astype("float32")) for batch in images.iterate_batches(training_indices))
    return [contrast_normalization, zca]


def _fit_standardization(images: ImageStore, sample_indices: np.ndarray) -> keras.layers.Layer:
    histograms = np.zeros((images.channel_count, 256))
    for batch in images.iterate_batches(sample_indices):
        histograms += [
            np.bincount(batch[..., channel].ravel(), minlength=256) for channel in range(images.channel_count)
        ]
    frequencies, levels = histograms / histograms.sum(axis=1, keepdims=True), np.arange(256)
    mean = frequencies @ levels
    stddev = np.sqrt(np.maximum(frequencies @ levels**2 - mean**2, 1))
    return create_standardization(mean.tolist(), stddev.tolist())
