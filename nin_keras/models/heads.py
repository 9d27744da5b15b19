"""Rewriting a model's head: removing it, and converting other kinds of head to class maps under an output layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from nin_keras.errors import NINError
from nin_keras.layers import Classification, GlobalAveragePooling, MLPConv
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.models.graph import Operation, clone_layer, identity, iterate_sublayers
from nin_keras.models.structure import DROPOUTS, GLOBAL_POOLS, ModelStructure
from nin_keras.models.supervision import unwrap_model
from nin_keras.tasks import MULTICLASS, infer_task_from_loss
from nin_keras.utils.arrays import Tensor


def remove_head(model: keras.Model) -> keras.Model:
    """Return a copy of `model` that outputs its last hidden feature maps."""
    structure = ModelStructure(model)
    class_node = structure.class_layers[0]
    block = class_node.operation
    if isinstance(block, MLPConv) and len(block.filters) > 1:
        hidden_layers = clone_layer(
            block,
            lambda clone: clone.set_weights(block.get_weights()[:-2]),
            filters=block.filters[:-1],
            class_layer=False,
        )
        return structure.build_model(
            lambda operation: hidden_layers if operation is block else clone_layer(operation), end=class_node.output
        )
    nodes = structure.get_nodes_between(structure.input, class_node.inputs[0])
    feature_maps = [node.output for node in nodes if len(node.output.shape) == 4][-1]
    return structure.build_model(clone_layer, end=feature_maps)


def ensure_output_layer(model: keras.Model) -> keras.Model:
    """Return the classifier in `model`, with a `Classification` layer in place of its activation if it has none.

    A model is recognized as a classifier by a final softmax or sigmoid, or by a loss that takes logits.
    """
    model = unwrap_model(model)
    if any(isinstance(layer, Classification) for layer in iterate_sublayers(model)):
        return model
    structure = ModelStructure(model)
    if len(structure.output.shape) != 2:
        raise NINError(
            f"The model {model.name!r} outputs feature maps, as with include_top=False. Add a head to it, such as "
            "`GlobalAveragePooling2D` and `Dense` with a softmax."
        )
    last_layer, image_size = structure.nodes[-1].operation, structure.input.shape[1:3]
    loss, has_activation = getattr(model, "loss", None), has_probability_activation(last_layer)
    takes_logits = isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits")
    if None in image_size or not (has_activation or takes_logits):
        return model  # `get_output_layer` raises the error

    def remove_activation(operation: Operation) -> Callable[..., Tensor]:
        if operation is not last_layer or not has_activation:
            return operation
        return clone_layer(operation, activation=None) if operation.weights else identity

    activation = getattr(last_layer, "activation", "softmax") if has_activation else None
    output_layer = Classification(
        [str(index) for index in range(max(2, structure.output.shape[-1]))],
        image_size,
        activation,
        named=False,
        task=None if has_activation else infer_task_from_loss(loss).name,
        name="nin_classes",
    )
    inputs = keras.Input(structure.input.shape[1:], name="images")
    return keras.Model(inputs, output_layer(structure.apply(inputs, remove_activation)), name=model.name)


def convert_pooled_dense_head(structure: ModelStructure) -> ModelStructure:
    """Return an equivalent model with class maps, if the head is global average pooling and a linear dense layer.

    Both are linear, so the dense layer can be applied to each position first, as a 1×1 convolution.
    """
    dense_node = structure.get_producer(structure.logits)
    dense = dense_node and dense_node.operation
    if not (dense_node and isinstance(dense, keras.layers.Dense) and dense.activation is keras.activations.linear):
        return structure
    pool_node = structure.get_producer(dense_node.inputs[0])
    while pool_node and isinstance(pool_node.operation, DROPOUTS):
        pool_node = structure.get_producer(pool_node.inputs[0])
    if not (pool_node and isinstance(pool_node.operation, GLOBAL_POOLS)):
        return structure

    inputs = keras.Input(structure.input.shape[1:], name="images")
    class_layer = keras.layers.Conv2D(
        dense.units, 1, use_bias=dense.use_bias, dtype="float32", name=f"{dense.name}_{CLASS_LAYER}"
    )
    class_maps = class_layer(structure.apply(inputs, end=pool_node.inputs[0]))
    kernel, *biases = dense.get_weights()
    class_layer.set_weights([kernel[None, None], *biases])
    outputs = structure.output_layer(GlobalAveragePooling(name=f"{dense.name}_logits")(class_maps))
    return ModelStructure(keras.Model(inputs, outputs, name=structure.name))


def expand_binary_head(structure: ModelStructure) -> ModelStructure:
    """Return an equivalent model with an output per class, if the model has one output for two classes.

    The first class gets a logit of 0. The softmax of `[0, z]` is `[1 - sigmoid(z), sigmoid(z)]`.
    """
    if not structure.is_binary:
        return structure
    class_weight_ids = set(map(id, structure.get_class_weights()))
    class_layers = [node.operation for node in structure.class_layers]
    spec = replace(structure.spec, activation=MULTICLASS.activation, task=MULTICLASS.name)

    def expand_weight(weight: keras.Variable) -> np.ndarray:
        values = keras.ops.convert_to_numpy(weight)
        return np.concatenate([0 * values, values], axis=-1) if id(weight) in class_weight_ids else values

    def expand_operation(operation: Operation) -> Callable[..., Tensor]:
        if isinstance(operation, Classification):
            return Classification.from_spec(spec, operation.name)
        if operation not in class_layers:
            return operation
        weights = list(map(expand_weight, operation.weights))
        return clone_layer(operation, lambda clone: clone.set_weights(weights), **get_output_count_config(operation, 2))

    return ModelStructure(structure.build_model(expand_operation))


def has_probability_activation(operation: Operation) -> bool:
    """Return whether `operation` ends in a softmax or a sigmoid."""
    has_activation = getattr(operation, "activation", None) in (keras.activations.softmax, keras.activations.sigmoid)
    return has_activation or isinstance(operation, keras.layers.Softmax)


def get_output_count_config(class_layer: Layer, output_count: int) -> dict[str, Any]:
    if isinstance(class_layer, MLPConv):
        return {"filters": (*class_layer.filters[:-1], output_count)}
    if isinstance(class_layer, keras.layers.Dense):
        return {"units": output_count}
    if "filters" in class_layer.get_config():
        return {"filters": output_count}
    raise ValueError(f"its last layer, {class_layer.name}, is not dense or a convolution")
