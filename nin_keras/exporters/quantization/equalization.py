"""Cross-layer equalization: scaling a feature map's channels to similar ranges, so each gets enough int8 levels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import keras
import numpy as np
from keras.layers import Layer

from nin_keras.models.graph import ModelGraph, Node, can_absorb_input_scale
from nin_keras.utils.arrays import Tensor, find_connected_components, group_indices

SCALE_EQUIVARIANT_ACTIVATIONS = (keras.activations.linear, keras.activations.relu)
MAX_CALIBRATION_IMAGES = 64
# A fraction of the widest channel range. It limits the gain of a channel that is nearly inactive in calibration.
MIN_RELATIVE_RANGE = 0.05


@dataclass(frozen=True)
class EqualizationGroup:
    """Feature maps that must share their channel scales, because residual additions or padding connect them.

    Args:
        feature_maps: The connected tensors.
        producers: The convolutions that output them.
        consumers: The convolutions that take them as input.
    """

    feature_maps: list[Tensor]
    producers: list[Layer]
    consumers: list[Layer]


def equalize_channel_ranges(model: keras.Model, calibration_images: np.ndarray) -> None:
    """Rescale the convolutions of `model` in place, so that channels have similar ranges on `calibration_images`.

    Each output channel of a convolution is divided by a factor, and the kernels that consume it are multiplied by the
    same factor, so the model's outputs do not change. A pretrained backbone needs this: its channel ranges differ by
    a factor of 100, and int8 has one scale for a whole feature map.
    """
    graph = ModelGraph(model)
    groups = list(_find_equalization_groups(graph))
    if not groups:
        return
    group_ranges = _measure_channel_ranges(graph, groups, calibration_images)
    for group, channel_ranges in zip(groups, group_ranges, strict=True):
        if not channel_ranges.any():
            continue
        # A depthwise kernel is quantized with one scale per channel, so it absorbs the whole factor without loss.
        # Any other kernel loses precision, so the square root splits the imbalance between it and the feature map.
        is_depthwise = all(isinstance(consumer, keras.layers.DepthwiseConv2D) for consumer in group.consumers)
        exponent = 1.0 if is_depthwise else 0.5
        factors = np.maximum(channel_ranges / channel_ranges.max(), MIN_RELATIVE_RANGE) ** exponent
        for producer in group.producers:
            _scale_output_channels(producer, 1 / factors)
        for consumer in group.consumers:
            _scale_input_channels(consumer, factors)


def _measure_channel_ranges(
    graph: ModelGraph, groups: list[EqualizationGroup], calibration_images: np.ndarray
) -> list[np.ndarray]:
    """Return, for each of `groups`, the maximum absolute activation of each channel on `calibration_images`."""
    activation_model = keras.Model(graph.input, [tensor for group in groups for tensor in group.feature_maps])
    output_group_indices = [index for index, group in enumerate(groups) for _ in group.feature_maps]
    group_ranges = [np.zeros(1) for _ in groups]
    for image in calibration_images[:MAX_CALIBRATION_IMAGES].astype("float32"):
        outputs = keras.tree.flatten(activation_model.predict_on_batch(image[None]))
        for group_index, activations in zip(output_group_indices, outputs, strict=True):
            channel_ranges = np.abs(activations).max(axis=(0, 1, 2))
            group_ranges[group_index] = np.maximum(group_ranges[group_index], channel_ranges)
    return group_ranges


def _find_equalization_groups(graph: ModelGraph) -> Iterator[EqualizationGroup]:
    """Yield the groups that only convolutions produce and consume, so that rescaling changes no output of `graph`."""
    nodes = graph.nodes
    call_counts = Counter(node.operation for node in nodes)
    producer_indices = {id(node.output): index for index, node in enumerate(nodes)}
    passthrough_nodes = [
        node
        for node in nodes
        if _is_channel_passthrough(node) and all(id(tensor) in producer_indices for tensor in node.inputs)
    ]
    edges = [
        (producer_indices[id(node.output)], producer_indices[id(tensor)])
        for node in passthrough_nodes
        for tensor in node.inputs
    ]
    component_ids = find_connected_components(len(nodes), *np.array(edges, int).reshape(-1, 2).T)
    model_output_ids = set(map(id, keras.tree.flatten(graph.output)))

    for node_indices in group_indices(np.arange(len(nodes)), component_ids):
        group_nodes = [nodes[index] for index in node_indices]
        producers = [node.operation for node in group_nodes if node not in passthrough_nodes]
        consumers = [
            consumer.operation
            for node in group_nodes
            for consumer in graph.get_consumers(node.output)
            if consumer not in passthrough_nodes
        ]
        if (
            all(map(_is_scale_equivariant, producers))
            and all(map(can_absorb_input_scale, consumers))
            and all(call_counts[layer] == 1 for layer in producers + consumers)
            and not any(id(node.output) in model_output_ids for node in group_nodes)
        ):
            yield EqualizationGroup([node.output for node in group_nodes], producers, consumers)


def _is_channel_passthrough(node: Node) -> bool:
    """Return whether `node` passes each channel of its inputs to the same channel of its output."""
    if type(node.operation) not in (keras.layers.Add, keras.layers.ZeroPadding2D):
        return False
    return all(tensor.shape[-1] == node.output.shape[-1] for tensor in node.inputs)


def _is_scale_equivariant(layer: Layer) -> bool:
    """Return whether multiplying the weights of `layer` by a positive factor multiplies its output by that factor."""
    is_convolution = type(layer) in (keras.layers.Conv2D, keras.layers.DepthwiseConv2D)
    return is_convolution and layer.activation in SCALE_EQUIVARIANT_ACTIVATIONS


def _scale_input_channels(convolution: Layer, factors: np.ndarray) -> None:
    kernel, *biases = convolution.get_weights()
    convolution.set_weights([kernel * factors[:, None], *biases])


def _scale_output_channels(convolution: Layer, factors: np.ndarray) -> None:
    kernel, *biases = convolution.get_weights()
    is_depthwise = isinstance(convolution, keras.layers.DepthwiseConv2D)
    kernel_factors = factors.reshape(kernel.shape[2:]) if is_depthwise else factors
    convolution.set_weights([kernel * kernel_factors, *(bias * factors for bias in biases)])
