"""Loading a trained model, and transferring its weights to one with other classes."""

import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from nin_keras.config.model_spec import ModelSpec
from nin_keras.errors import NINError
from nin_keras.images.decoding import DEFAULT_IMAGE_RULE, GRAYSCALE_WEIGHTS
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import Classification
from nin_keras.models.graph import Operation, clone_layer, identity
from nin_keras.models.heads import (
    ensure_output_layer,
    expand_binary_head,
    get_output_count_config,
    has_probability_activation,
)
from nin_keras.models.structure import ModelStructure, get_output_layer
from nin_keras.runs.directory import KERAS_MODEL_FILE, Run, is_run_directory, locate_model
from nin_keras.runs.migrations import migrate_model_spec
from nin_keras.tasks import MULTICLASS
from nin_keras.tasks.base import Task
from nin_keras.utils.arrays import Tensor
from nin_keras.utils.files import PathLike


def load_network(model: PathLike | keras.Model) -> keras.Model:
    """Open a run directory, a `.keras` file or bundled weights as a Keras model. A model in memory is copied."""
    if isinstance(model, keras.Model):
        original = ModelStructure(ensure_output_layer(model))
        copy = original.build_model(clone_layer)
        get_output_layer(copy).assets = dict(original.output_layer.assets)
        return copy
    path = locate_model(model)
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise NINError(f"{path} is not a complete .keras file. Pass a run directory, a .keras file or bundled weights.")
    try:
        network = keras.saving.load_model(path, compile=False)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, OSError) as error:
        raise NINError(f"Cannot load {path}, which is corrupt or has unknown layers: {str(error)[:300]}") from error
    network = ensure_output_layer(network)
    if path.name == KERAS_MODEL_FILE and is_run_directory(path.parent):
        output_layer = get_output_layer(network)
        output_layer.spec = migrate_model_spec(output_layer.spec, Run.open(path.parent).record)
    return network


class WeightTransfer:
    """Copies a trained model's weights layer by layer. A class keeps its weights if its name is in both models."""

    def __init__(self, source: ModelStructure, class_names: Sequence[str], has_class_names: bool = True) -> None:
        # Output indices that stand in for names match only each other, even if real names look the same.
        can_match = source.spec.has_class_names or not has_class_names
        source_indices = {name: index for index, name in enumerate(source.output_names) if can_match}
        self._target_indices = [index for index, name in enumerate(class_names) if name in source_indices]
        self._source_indices = [source_indices[class_names[index]] for index in self._target_indices]
        self._class_weight_ids = set(map(id, source.get_class_weights()))
        self._first_layers = {node.operation for node in source.get_consumers(source.preprocessed)}

    def copy_layer(self, source: Layer, target: Layer) -> None:
        values = target.get_weights()
        if len(values) != len(source.weights):
            raise ValueError(f"{source.name} has {len(source.weights)} weights, and {target.name} has {len(values)}")
        for index, (variable, trained) in enumerate(zip(source.weights, source.get_weights(), strict=True)):
            is_first_kernel = source in self._first_layers and index == 0
            if is_first_kernel and trained.shape[2:3] == (1,) and values[0].shape[2:3] == (3,):
                trained = trained * np.array(GRAYSCALE_WEIGHTS, "float32")[:, None]  # RGB input gives the same output
            if id(variable) in self._class_weight_ids and trained.shape[:-1] == values[index].shape[:-1]:
                values[index][..., self._target_indices] = trained[..., self._source_indices]
            else:
                values[index] = trained
        target.set_weights(values)


def copy_weights(source: ModelStructure, target: ModelStructure) -> None:
    """Copy the weights of `source` to a `target` with the same architecture."""
    transfer = WeightTransfer(source, target.output_names, target.spec.has_class_names)
    source_layers = [node.operation for node in source.body_and_head if node.weights]
    target_layers = [node.operation for node in target.body_and_head if node.weights]
    try:
        for source_layer, target_layer in zip(source_layers, target_layers, strict=True):
            transfer.copy_layer(source_layer, target_layer)
    except ValueError as error:
        raise NINError(
            f"The weights are for another network ({source.name}, {source.count_parameters():,} parameters) than this "
            f"one ({target.name}, {target.count_parameters():,}). "
            "Use the builder, preset and options that trained them."
        ) from error


def replace_head(
    model: keras.Model,
    class_names: Sequence[str],
    input_shape: tuple[int, int, int],
    image_rule: ImageRule = DEFAULT_IMAGE_RULE,
    task: Task = MULTICLASS,
    has_class_names: bool = True,
) -> keras.Model:
    """Return a copy of a trained model with a head for `class_names`. A grayscale model can be given RGB input."""
    source = expand_binary_head(ModelStructure(model))
    transfer, head_nodes = (
        WeightTransfer(source, class_names, has_class_names),
        {node.operation: node for node in source.head},
    )
    spec = ModelSpec(
        tuple(class_names),
        input_shape[:2],
        task.activation,
        image_rule,
        backbone=source.spec.backbone,
        task=task.name,
        network_settings=source.spec.network_settings,
    )
    # A grayscale model on an RGB backbone repeats its one channel, which RGB input does not need.
    first_operations = [node.operation for node in source.get_consumers(source.input)]
    channel_repeats = [
        operation
        for operation in first_operations
        if isinstance(operation, keras.layers.Concatenate) and source.input_shape[2] == 1
    ]

    def rebuild_operation(operation: Operation) -> Callable[..., Tensor]:
        if isinstance(operation, Classification):
            return Classification.from_spec(spec, operation.name)
        if operation in channel_repeats and input_shape[2] == 3:
            return lambda channels, **_: channels[0]
        config_changes: dict[str, Any] = {}
        if operation in head_nodes and has_probability_activation(operation):  # training needs logits
            if not operation.weights:
                return identity
            config_changes["activation"] = None
        if operation in head_nodes and head_nodes[operation].kernels:
            config_changes |= get_output_count_config(operation, len(class_names))
        return clone_layer(operation, lambda clone: transfer.copy_layer(operation, clone), **config_changes)

    try:
        return source.build_model(rebuild_operation, input_shape)
    except ValueError as error:
        raise NINError(
            f"The model {model.name!r} cannot be rebuilt for {len(class_names)} classes and images of {input_shape}: "
            f"{str(error)[:200]}. One with a dense head works only at its own size."
        ) from error
