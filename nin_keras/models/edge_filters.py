"""Fixed 2×2 filters that approximately whiten the patches of a natural image.

Adjacent pixels are strongly correlated, and so are the color channels, so a first kernel learns their differences
slowly.
"""

import keras
import numpy as np

from nin_keras.utils.arrays import Tensor

# Orthogonal basis vectors, each with a gain of about the inverse of its standard deviation in standardized images.
Basis = tuple[tuple[list[int], float], ...]
SPATIAL_BASIS: Basis = (([1, 1, 1, 1], 0.31), ([1, -1, 1, -1], 1.7), ([1, 1, -1, -1], 1.7), ([1, -1, -1, 1], 4.2))
COLOR_BASES: dict[int, Basis] = {  # by channel count
    3: (([1, 1, 1], 1.0), ([1, 0, -1], 4.5), ([1, -2, 1], 8.0)),
    1: (([1], 1.7),),
}


def apply_edge_filters(pixels: Tensor, strides: int) -> Tensor:
    """Return the positive and negative parts of the response of `pixels` to each pair of spatial and color vectors.

    An RGB image gives 24 feature maps, and a grayscale image gives 8.
    """
    channel_count = pixels.shape[-1]
    spatial_filters = _compute_filters(SPATIAL_BASIS)
    color_filters = _compute_filters(COLOR_BASES[channel_count])
    kernel = np.kron(spatial_filters, color_filters).T.reshape(2, 2, channel_count, -1)
    layer = keras.layers.Conv2D(
        8 * channel_count, 2, strides, activation="relu", use_bias=False, trainable=False, name="edges"
    )
    feature_maps = layer(pixels)
    layer.set_weights([np.concatenate([kernel, -kernel], axis=-1)])
    return feature_maps


def _compute_filters(basis: Basis) -> np.ndarray:
    """Return a matrix whose rows are the vectors of `basis`, each scaled so that its L2 norm is its gain."""
    return np.array([gain * np.array(vector) / np.linalg.norm(vector) for vector, gain in basis])
