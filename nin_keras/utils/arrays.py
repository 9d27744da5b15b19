"""NumPy utilities that several packages use."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Tensor = Any  # a tensor of either Keras backend, or a symbolic Keras tensor


def group_indices(indices: np.ndarray, group_ids: np.ndarray) -> list[np.ndarray]:
    """Split `indices` by their `group_ids`. The groups are sorted by ID, and each keeps the order of its indices."""
    order = np.argsort(group_ids, kind="stable")
    group_starts = np.flatnonzero(np.diff(group_ids[order])) + 1
    return np.split(indices[order], group_starts)


def find_connected_components(node_count: int, edge_starts: np.ndarray, edge_ends: np.ndarray) -> np.ndarray:
    """Return a component ID for each node of an undirected graph. Components are numbered by their lowest node.

    This is a vectorized union-find. Edge `i` joins the nodes `edge_starts[i]` and `edge_ends[i]`.
    """
    roots = np.arange(node_count)
    while (is_unmerged := roots[edge_starts] != roots[edge_ends]).any():
        # For each edge between two components, attach the higher root to the lower one.
        edge_starts, edge_ends = roots[edge_starts[is_unmerged]], roots[edge_ends[is_unmerged]]
        np.minimum.at(roots, np.maximum(edge_starts, edge_ends), np.minimum(edge_starts, edge_ends))
        # Compress the paths, until every node points directly to its root.
        while (roots != (ancestors := roots[roots])).any():
            roots = ancestors
    return np.unique_inverse(roots).inverse_indices


def count_images_within(max_value_count: int, image_shape: Sequence[int]) -> int:
    """Return how many images of `image_shape` fit in `max_value_count` values, rounded down, and at least 1."""
    return max(1, max_value_count // math.prod(image_shape))
