"""A model's preprocessing, body and head. They are found from the graph, so a user's own model works too."""

import functools
import hashlib
import itertools
import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from nin_keras.config.model_spec import ModelSpec
from nin_keras.errors import NINError
from nin_keras.layers import Classification, GlobalAveragePooling, MLPConv, SumOfMaps
from nin_keras.models.graph import ModelGraph, Node, iterate_sublayers
from nin_keras.utils.arrays import Tensor

DROPOUTS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)
GLOBAL_POOLS = (GlobalAveragePooling, keras.layers.GlobalAveragePooling2D)


class ModelStructure(ModelGraph):
    """A model's graph, divided at these tensors:

        input -- preprocessing --> preprocessed -- body and head --> logits -- output layer --> output

    The preprocessing has no trainable weights and keeps the image size. The head is the last layer with a kernel on
    each path to the logits, and all that follows it. The body is everything between, and may be any graph.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        if len(model.outputs) != 1:
            raise NINError(f"A classifier has one output, and the model {model.name!r} has {len(model.outputs)}.")

    @functools.cached_property
    def preprocessing(self) -> list[Node]:
        nodes, tensor = [], self.input
        while len(consumers := self.get_consumers(tensor)) == 1 and _is_preprocessing(consumers[0], tensor):
            nodes += consumers
            tensor = consumers[0].output
        return nodes

    @property
    def preprocessed(self) -> Tensor:
        return self.preprocessing[-1].output if self.preprocessing else self.input

    @property
    def body_and_head(self) -> list[Node]:
        return self.get_nodes_between(self.preprocessed, self.logits)

    @functools.cached_property
    def head(self) -> list[Node]:
        needed_ids, nodes = {id(self.logits)}, []
        for node in reversed(self.nodes):
            if id(node.output) in needed_ids:
                nodes.append(node)
                if not node.kernels:
                    needed_ids.update(map(id, node.inputs))
        return nodes[::-1]

    @property
    def output_layer(self) -> Classification:
        layer = _find_output_layer(self.layers, self.name)
        if layer is not self.nodes[-1].operation:
            raise NINError(f"The model {self.name!r} has layers after its classification. Pass the classifier alone.")
        return layer

    @property
    def spec(self) -> ModelSpec:
        return self.output_layer.spec

    @property
    def is_binary(self) -> bool:
        """Whether the model has two classes and one output, which is for the second class."""
        return (len(self.spec.class_names), self.output.shape[-1]) == (2, 1)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The class of each output."""
        return self.spec.class_names[-self.output.shape[-1] :]

    @property
    def logits(self) -> Tensor:
        last_node = self.nodes[-1]
        return last_node.inputs[0] if isinstance(last_node.operation, Classification) else self.output

    @property
    def class_maps(self) -> Tensor | None:
        """The maps whose spatial means are the logits, or None for a dense head."""
        producer = self.get_producer(self.logits)
        return producer.inputs[0] if producer and isinstance(producer.operation, GLOBAL_POOLS) else None

    @property
    def class_layers(self) -> list[Node]:
        """The head's layers that have a kernel. If their maps are summed, they are in the order of the sum."""
        producer = self.get_producer(self.class_maps)
        if producer and isinstance(producer.operation, SumOfMaps):
            return [node for node in map(self.get_producer, producer.inputs) if node]
        return [node for node in self.head if node.kernels]

    @property
    def head_inputs(self) -> list[Tensor]:
        return [node.inputs[0] for node in self.class_layers]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape that images are resized to, also for a model that takes any size."""
        _, height, width, channel_count = self.input.shape
        return height or self.spec.image_size[0], width or self.spec.image_size[1], channel_count

    @property
    def blocks(self) -> list[MLPConv]:
        return [layer for layer in self.layers if isinstance(layer, MLPConv)]

    def select_top_backbone_layers(self, fraction: float) -> list[Layer]:
        """Return the last layers of the body, which together do `fraction` of its multiply-adds.

        Depthwise convolutions are excluded. They gain little from fine-tuning, and their gradient is the slowest.
        """
        body = [node for node in self.body_and_head if node not in self.head]
        remaining_cost, layers = fraction * sum(map(_count_multiply_adds, body)), []
        for node in reversed(body):
            if remaining_cost > 0 and node.kernels and not isinstance(node.operation, keras.layers.DepthwiseConv2D):
                layers.append(node.operation)
            remaining_cost -= _count_multiply_adds(node)
        return layers

    def get_class_weights(self) -> list[keras.Variable]:
        """Return the head's weights that have an entry per class along their last axis."""
        weights = []
        for node in self.head:
            owners = node.operation.units[-1] if isinstance(node.operation, MLPConv) else [node]
            weights += [weight for owner in owners for weight in owner.weights]
        return weights

    def get_normalized_kernels(self) -> list[keras.Variable]:
        """Return the kernels whose output goes only to batch norm, which makes their scale irrelevant."""
        kernels = [unit[0].kernel for block in self.blocks for unit in block.units if len(unit) > 1]
        for node in self.nodes:
            if isinstance(node.operation, keras.layers.Conv2D | keras.layers.DepthwiseConv2D):
                consumers = [consumer.operation for consumer in self.get_consumers(node.output)]
                if all(isinstance(layer, keras.layers.BatchNormalization) and layer.trainable for layer in consumers):
                    kernels.append(node.operation.kernel)
        return kernels

    def transform_logits(self, scale: float, offsets: np.ndarray) -> None:
        """Change the logits to `scale * logits + offsets` in the head's weights, so that the class maps follow."""
        weights = self.get_class_weights()
        weights = [weight for weight in weights if weight.name in ("gamma", "beta")] or weights
        for weight in weights:
            weight.assign(weight * scale)
        if biases := [weight for weight in weights if weight.name in ("bias", "beta")]:
            biases[0].assign(biases[0] + (np.diff(offsets) if self.is_binary else offsets))

    def count_parameters(self) -> int:
        """Count the trainable and frozen weights, without batch-norm statistics and preprocessing."""
        weights = {id(weight): weight for node in self.body_and_head for weight in node.weights}
        for layer in itertools.chain.from_iterable(map(iterate_sublayers, self.layers)):
            if isinstance(layer, keras.layers.BatchNormalization):
                del weights[id(layer.moving_mean)], weights[id(layer.moving_variance)]
        return sum(math.prod(weight.shape) for weight in weights.values())

    def count_multiply_adds(self) -> int:
        """Count the multiply-adds of the convolutions and dense layers, for one image."""
        return sum(map(_count_multiply_adds, self.body_and_head))


def get_output_layer(model: keras.Model) -> Classification:
    """Return the layer that holds the model's spec, without tracing its graph."""
    return _find_output_layer(list(iterate_sublayers(model)), model.name)


def update_spec(model: keras.Model, **changes: Any) -> None:
    """Replace the model's spec with a copy that has `changes`."""
    output_layer = get_output_layer(model)
    output_layer.spec = replace(output_layer.spec, **changes)


def compute_weights_digest(model: keras.Model) -> str:
    """Return a digest that identifies a trained model. Runs and exports store it, so the method must not change."""
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(keras.ops.convert_to_numpy(weight).tobytes())
    return digest.hexdigest()[:16]


def _find_output_layer(layers: list[Layer], model_name: str) -> Classification:
    for layer in layers:
        if isinstance(layer, Classification):
            return layer
    raise NINError(
        f"The model {model_name!r} has no class names. Build it with a `build_...` function, or end it with "
        "`nin_keras.layers.Classification(class_names, image_size)` in place of its softmax."
    )


def _count_multiply_adds(node: Node) -> int:
    if not node.kernels:
        return 0
    output_shapes = [node.output.shape] * len(node.kernels)
    if isinstance(node.operation, MLPConv):  # a pool may follow its first convolution
        output_shapes[0] = node.operation.convs[0].compute_output_shape(node.inputs[0].shape)
    pairs = zip(output_shapes, node.kernels, strict=True)
    return sum(math.prod(shape[1:-1]) * math.prod(kernel.shape) for shape, kernel in pairs)


def _is_preprocessing(node: Node, pixels: Tensor) -> bool:
    has_learned_weights = any(weight.trainable or len(weight.shape) == 4 for weight in node.weights)
    keeps_size = getattr(node.output, "shape", ())[:-1] == pixels.shape[:-1]
    depends_on_training = isinstance(node.operation, (*DROPOUTS, keras.layers.BatchNormalization))
    return keeps_size and not has_learned_weights and not depends_on_training
