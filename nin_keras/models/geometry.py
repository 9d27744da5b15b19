"""The position in the input image of the receptive field of each cell of a feature map."""

import keras
import numpy as np
from keras import layers

from nin_keras.layers import MLPConv
from nin_keras.models.graph import ModelGraph, Operation
from nin_keras.runs.records import MapGrid
from nin_keras.utils.arrays import Tensor


def get_sliding_window_layer(operation: Operation) -> layers.Layer | None:
    """Return the Keras convolution or pooling layer that determines the output size of `operation`, if it has one."""
    layer = operation.convs[0] if isinstance(operation, MLPConv) else operation
    has_sliding_window = isinstance(get_window_size(layer), tuple) and not isinstance(layer, layers.Conv2DTranspose)
    return layer if has_sliding_window else None


def get_window_size(layer: layers.Layer) -> tuple[int, ...]:
    return getattr(layer, "kernel_size", getattr(layer, "pool_size", None))  # type: ignore[return-value]


def compute_map_grid(graph: ModelGraph, feature_maps: Tensor) -> MapGrid:
    """Return the origin and the stride, in input pixels, of the receptive-field centers of `feature_maps`.

    The input size of `graph` must be known. Stride-2 windows with `same` padding are off center, so resizing a feature
    map uniformly to the input size would shift it.
    """
    grids = {id(graph.input): (np.zeros(2), np.ones(2))}  # the origin and the stride of each spatial tensor
    for node in graph.get_nodes_between(graph.input, feature_maps):
        spatial_inputs = [tensor for tensor in node.inputs if id(tensor) in grids]
        if not spatial_inputs:
            continue
        spatial_outputs = [tensor for tensor in keras.tree.flatten(node.output) if len(tensor.shape) == 4]
        for output in spatial_outputs:
            # Where branches merge, the largest inputs determine the grid, so that a 1×1 gate is ignored.
            input_size = max(tensor.shape[1:3] for tensor in spatial_inputs)
            input_grids = [grids[id(tensor)] for tensor in spatial_inputs if tensor.shape[1:3] == input_size]
            origin, stride = np.mean(input_grids, axis=0)
            node_offset, node_stride = _compute_offset_and_stride(
                node.operation, np.array(input_size), np.array(output.shape[1:3])
            )
            grids[id(output)] = origin + stride * node_offset, stride * node_stride
    # Feature maps that were computed from a flattened tensor have no grid, and get a uniform one.
    uniform_stride = np.array(graph.input.shape[1:3]) / feature_maps.shape[1:3]
    origin, stride = grids.get(id(feature_maps), ((uniform_stride - 1) / 2, uniform_stride))
    return MapGrid(origin=origin.tolist(), step=stride.tolist())


def _compute_offset_and_stride(
    operation: Operation, input_size: np.ndarray, output_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the center of the first output cell of `operation`, and the distance between cells, in input cells."""
    if isinstance(operation, MLPConv) and operation.early_pool:
        conv = operation.convs[0]
        conv_output_size = np.array(conv.compute_output_shape((1, *input_size, 1))[1:3])
        conv_offset, conv_stride = _compute_offset_and_stride(conv, input_size, conv_output_size)
        return conv_offset + conv_stride / 2, 2 * conv_stride
    if window_layer := get_sliding_window_layer(operation):
        # The distance between the first and the last cell of a window.
        window_span = (np.array(get_window_size(window_layer)) - 1) * getattr(window_layer, "dilation_rate", 1)
        strides = np.array(window_layer.strides)
        leading_padding = np.maximum(0, (output_size - 1) * strides + window_span + 1 - input_size) // 2
        return window_span / 2 - leading_padding, strides
    if isinstance(operation, layers.ZeroPadding2D):
        return -np.array(operation.padding)[:, 0], np.ones(2)
    if isinstance(operation, layers.Cropping2D):
        return np.array(operation.cropping)[:, 0], np.ones(2)
    uniform_stride = input_size / output_size  # any other operation keeps the size, or resizes uniformly
    return (uniform_stride - 1) / 2, uniform_stride
