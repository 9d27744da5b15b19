"""A model's inference form: float32, with batch norm folded into the kernels, no random layers, and named outputs."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.images.decoding import DEFAULT_IMAGE_RULE
from nin_keras.layers import Augmentation, Classification, MLPConv
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.layers.pooling import MapMeans
from nin_keras.models.geometry import compute_map_grid
from nin_keras.models.graph import Operation, clone_layer, identity
from nin_keras.models.heads import (
    convert_pooled_dense_head,
    ensure_output_layer,
    expand_binary_head,
    has_probability_activation,
)
from nin_keras.models.structure import DROPOUTS, ModelStructure, compute_weights_digest
from nin_keras.runs.records import FORMAT_VERSION, ModelMetadata
from nin_keras.tasks import get_task, infer_task_from_activation, infer_task_from_loss
from nin_keras.tasks.base import Task
from nin_keras.uncertainty.ood import OOD_LAYER_NAME, OOD_STATISTICS_FILE, OODScore, OODStatistics
from nin_keras.utils.arrays import Tensor

MAX_OOD_BLOCKS = 8


def build_inference_model(model: keras.Model) -> tuple[keras.Model, ModelMetadata]:
    """Return a folded copy with every named output that `model` can give, and the metadata of its exports."""
    model = ensure_output_layer(model)
    original, weights_digest = ModelStructure(model), compute_weights_digest(model)
    folded = _fold_model(model, original)
    spec, pool_features = folded.spec, _create_feature_pooler()
    task = get_spec_task(spec)

    outputs = task.build_serving_outputs(folded.output)
    if folded.class_maps is not None:
        outputs["class_maps"] = folded.class_maps
    if serialized := original.output_layer.assets.get(OOD_STATISTICS_FILE):
        statistics = OODStatistics.deserialize(serialized)
        if statistics.weights == weights_digest:  # otherwise the model has been trained further
            ood_inputs = [folded.input, folded.logits, *map(pool_features, _select_ood_features(folded))]
            outputs["unfamiliarity"] = OODScore(statistics, name=OOD_LAYER_NAME)(ood_inputs)
    concatenate = keras.layers.Concatenate(dtype="float32", name="whole_embedding")
    outputs["embedding"] = concatenate(list(map(pool_features, folded.head_inputs)))

    image_rule = spec.image_rule or DEFAULT_IMAGE_RULE
    metadata = ModelMetadata(
        format_version=FORMAT_VERSION,
        task=task.name,
        class_names=list(spec.class_names),
        named=spec.has_class_names,
        input_shape=list(folded.input_shape),
        activation=spec.activation,
        thresholds=list(spec.thresholds) if spec.thresholds else None,
        operating_point=spec.operating_point,
        outputs=list(outputs),
        image_rule=image_rule.format_description(),
        reading=asdict(image_rule),
        map_grid=None if folded.class_maps is None else compute_map_grid(folded, folded.class_maps),
        weights=weights_digest,
        backbone=spec.backbone,
    )
    return keras.Model(folded.input, outputs, name=folded.name), metadata


def build_feature_model(model: keras.Model) -> keras.Model:
    """Return a folded copy whose outputs are the logits, and then the pooled features of the OOD score."""
    folded = _fold_model(model, ModelStructure(model))
    pooled_features = map(_create_feature_pooler(), _select_ood_features(folded))
    outputs = {f"features_{index}": features for index, features in enumerate(pooled_features)}
    return keras.Model(folded.input, {"logits": folded.logits, **outputs})


def get_spec_task(spec: ModelSpec) -> Task:
    """Return the task of a model, with its thresholds."""
    return get_task(spec.task or infer_task_from_activation(spec.activation).name, spec.thresholds)


def get_deployed_spec(model: keras.Model, structure: ModelStructure) -> ModelSpec:
    """Return the model's spec. If the model returns logits, the spec gets the activation of its task."""
    spec = structure.spec
    if spec.activation not in (None, "linear"):
        return spec
    if has_probability_activation(structure.head[-1].operation):
        return replace(spec, activation=None)
    task = get_task(spec.task) if spec.task else infer_task_from_loss(getattr(model, "loss", None))
    return replace(spec, activation=task.activation, task=task.name)


def _select_ood_features(structure: ModelStructure) -> list[Tensor]:
    """On a backbone these are the head's inputs. Otherwise they are several blocks' outputs, to include texture."""
    block_outputs = [node.output for node in structure.body_and_head if node.kernels and node not in structure.head]
    return structure.head_inputs if structure.spec.backbone or not block_outputs else block_outputs[-MAX_OOD_BLOCKS:]


def _create_feature_pooler() -> Callable[[Tensor], Tensor]:
    """Return a function that averages feature maps, with one layer per tensor. Flat features pass through."""
    pooled_by_id: dict[int, Tensor] = {}

    def pool_features(features: Tensor) -> Tensor:
        if len(features.shape) == 4 and id(features) not in pooled_by_id:
            pooled_by_id[id(features)] = MapMeans(name=f"map_means_{len(pooled_by_id)}")(features)
        return pooled_by_id.get(id(features), features)

    return pool_features


def _fold_model(model: keras.Model, structure: ModelStructure) -> ModelStructure:
    if structure.input.shape[1:] != structure.input_shape:
        structure = ModelStructure(structure.build_model(input_shape=structure.input_shape))
    structure = expand_binary_head(convert_pooled_dense_head(structure))
    spec, head_operations = get_deployed_spec(model, structure), {node.operation for node in structure.head}
    replacements, new_weights = _fold_pixel_scale(structure)

    def fold_operation(operation: Operation) -> Callable[..., Tensor]:
        if operation in replacements:
            return replacements[operation]
        if isinstance(operation, (Augmentation, *DROPOUTS)):
            return identity
        if isinstance(operation, Classification):
            return Classification.from_spec(spec, operation.name)
        if isinstance(operation, MLPConv):
            weights = new_weights.get(operation) or operation.compute_folded_weights()
            if operation in head_operations and len(operation.filters) > 1:
                return _split_off_class_layer(operation, weights)
            return _clone_with_weights(operation, weights)
        if operation in new_weights:
            return _clone_with_weights(operation, new_weights[operation])
        return clone_layer(operation, dtype="float32")

    return ModelStructure(structure.build_model(fold_operation))


def _clone_with_weights(
    layer: keras.layers.Layer, weights: list[np.ndarray], **config_changes: Any
) -> Callable[..., Tensor]:
    if isinstance(layer, MLPConv):
        config_changes |= {"batch_norm": False, "kernel_initializer": "zeros", "kernel_regularizer": None}
    return clone_layer(layer, lambda clone: clone.set_weights(weights), dtype="float32", **config_changes)


def _split_off_class_layer(block: MLPConv, weights: list[np.ndarray]) -> Callable[..., Tensor]:
    """Return two blocks in place of one, so that the input of its last layer is a tensor of the graph."""
    hidden_layers = _clone_with_weights(block, weights[:-2], filters=block.filters[:-1], class_layer=False)
    pointwise = {"filters": block.filters[-1:], "kernel_size": 1, "strides": 1, "early_pool": False}
    class_layer = _clone_with_weights(block, weights[-2:], name=f"{block.name}_{CLASS_LAYER}", **pointwise)
    return lambda inputs, **_: class_layer(hidden_layers(inputs))


def _fold_pixel_scale(structure: ModelStructure) -> tuple[dict[Operation, Any], dict[Operation, list[np.ndarray]]]:
    """Move the scale of a final `Rescaling` into the first kernel. Its offset stays, as convolutions pad with zeros.

    Returns:
        The replacement of the `Rescaling` layer, and the new weights of the first convolution, by operation.
    """
    rescaling = structure.preprocessing[-1].operation if structure.preprocessing else None
    convolutions = structure.find_consuming_convolutions(structure.preprocessed)
    if not isinstance(rescaling, keras.layers.Rescaling) or len(convolutions) != 1:
        return {}, {}
    _, _, width, channel_count = structure.preprocessed.shape
    scale = np.broadcast_to(np.asarray(rescaling.scale, "float32"), channel_count)
    # Tiled to a whole row, since runtimes are slow to broadcast three values across an image.
    offset = np.tile(np.asarray(rescaling.offset, "float32") / scale, (1, 1, width, 1))
    (convolution,) = convolutions
    is_block = isinstance(convolution, MLPConv)
    kernel, *other_weights = convolution.compute_folded_weights() if is_block else convolution.get_weights()
    # It needs a name, since a generated one may already be in use in a loaded model.
    centering = keras.layers.Lambda(lambda pixels: pixels + offset, dtype="float32", name=rescaling.name)
    return {rescaling: centering}, {convolution: [kernel * scale[:, None], *other_weights]}
