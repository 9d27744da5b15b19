"""Winograd's convolution (Lavin and Gray, arXiv 1509.09308), which needs fewer multiplications than the direct one.

Along one axis, a tile of `m` outputs of a kernel of size `k` takes `m * k` multiplications directly. Evaluated as
polynomials at `m + k - 1` points, the tile and the kernel need only one multiplication per point. The transforms to and
from those points are matrix products whose cost grows with the sum of the channel counts, and not with their product.
All steps are ordinary differentiable operations, so the gradients get the same saving.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from nin_keras.utils.arrays import Tensor

# The rounding error grows about threefold with each further output. At this size, the relative error in float32 is 3e-5
# for a 3×3 kernel and 2e-4 for a 5×5 one, which is below the rounding of a GPU's default float32 convolution.
MAX_TILE_SIZE = 8
KERNEL_SIZES = ((3, 3), (5, 5))
# A transform's matrices are so small that memory bandwidth limits it. Each multiply-add takes this many times as long.
TRANSFORM_COST_FACTOR = 4


class AxisTransforms(NamedTuple):
    """The matrices for one spatial axis. They include the division into overlapping tiles, and the zero padding.

    Args:
        inputs: Shape `(point_count * tile_count, size)`.
        kernel: Shape `(point_count, kernel_size)`.
        outputs: Shape `(size, point_count * tile_count)`.
    """

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


def _divide_into_tiles(size: int, kernel_size: int) -> tuple[int, int, int]:
    """Return the number of tiles along an axis of `size`, and the numbers of outputs and of points per tile."""
    tile_count = math.ceil(size / MAX_TILE_SIZE)
    tile_size = math.ceil(size / tile_count)
    return tile_count, tile_size, tile_size + kernel_size - 1


@functools.cache
def compute_transforms(size: int, kernel_size: int) -> AxisTransforms:
    tile_count, tile_size, point_count = _divide_into_tiles(size, kernel_size)
    # The points are the tangents of equally spaced angles, which keeps the interpolation well conditioned.
    angles = np.pi * np.arange(point_count)[:, None] / point_count

    def compute_evaluation_matrix(coefficient_count: int) -> np.ndarray:
        powers = np.arange(coefficient_count)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    interpolation_matrix = np.linalg.inv(compute_evaluation_matrix(point_count))
    # Each tile reads `point_count` consecutive values, and starts half a kernel before its first output.
    first_indices = tile_size * np.arange(tile_count) - kernel_size // 2
    input_matrices = [interpolation_matrix.T @ np.eye(point_count, size, k=index) for index in first_indices]
    input_matrix = np.stack(input_matrices, axis=1).reshape(-1, size)
    tile_outputs = np.einsum("st,po->sopt", np.eye(tile_count), compute_evaluation_matrix(tile_size))
    output_matrix = tile_outputs.reshape(tile_count * tile_size, -1)[:size]
    matrices = input_matrix, compute_evaluation_matrix(kernel_size), output_matrix
    return AxisTransforms(*(matrix.astype("float32") for matrix in matrices))


def is_winograd_faster(image_size: tuple[int, int], kernel_shape: tuple[int, ...]) -> bool:
    """Return whether a training step should use `convolve_winograd`. The answer depends only on the shapes."""
    kernel_height, kernel_width, channel_count, filter_count = kernel_shape
    if (kernel_height, kernel_width) not in KERNEL_SIZES:
        return False
    height, width = image_size
    tilings = [_divide_into_tiles(size, kernel_height) for size in image_size]
    row_points, column_points = (tile_count * point_count for tile_count, _, point_count in tilings)
    # A step has three products, for the outputs and two gradients, and applies each transform forward and backward.
    direct_cost = 3 * height * width * kernel_height * kernel_width * channel_count * filter_count
    product_cost = 3 * row_points * column_points * channel_count * filter_count
    transform_cost = 2 * row_points * width * (height + column_points) * (channel_count + filter_count)
    return product_cost + TRANSFORM_COST_FACTOR * transform_cost < direct_cost


def convolve_winograd(inputs: Tensor, kernel: Tensor) -> Tensor:
    """Convolve channels-last float32 `inputs` with `kernel`, with stride 1 and `same` padding."""
    _, height, width, channel_count = inputs.shape
    kernel_height, kernel_width, _, filter_count = kernel.shape
    rows, columns = compute_transforms(height, kernel_height), compute_transforms(width, kernel_width)
    row_points, column_points = len(rows.kernel), len(columns.kernel)  # per tile
    all_row_points, all_column_points = len(rows.inputs), len(columns.inputs)

    flat_kernel = ops.reshape(kernel, (kernel_height * kernel_width, -1))
    kernel_points = ops.matmul(np.kron(rows.kernel, columns.kernel), flat_kernel)
    kernel_points = ops.reshape(kernel_points, (row_points, 1, column_points, channel_count, filter_count))

    # With the spatial axes first, each transform is a matrix product whose rows are long and contiguous.
    inputs = ops.transpose(inputs, (1, 2, 0, 3))
    points = ops.matmul(rows.inputs, ops.reshape(inputs, (height, -1)))
    points = ops.matmul(columns.inputs, ops.reshape(points, (all_row_points, width, -1)))

    # The axes are a tile's row point, the row of tiles, the column point, all other tiles and images, and the channel.
    points = ops.reshape(points, (row_points, all_row_points // row_points, column_points, -1, channel_count))
    products = ops.matmul(points, kernel_points)

    outputs = ops.matmul(columns.outputs, ops.reshape(products, (all_row_points, all_column_points, -1)))
    outputs = ops.matmul(rows.outputs, ops.reshape(outputs, (all_row_points, -1)))
    return ops.transpose(ops.reshape(outputs, (height, width, -1, filter_count)), (2, 0, 1, 3))
