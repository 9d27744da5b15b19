"""Finding copies of an image that were flipped or rotated by right angles, and perhaps brightened or re-encoded.

An orientation-invariant descriptor proposes one match for each image. The descriptors of `compute_descriptors` then
confirm it. "Affinity" is the cosine similarity of the former, and "similarity" that of the latter.
"""

import re
from collections.abc import Sequence

import numpy as np

from nin_keras.data.clustering import split_into_blocks
from nin_keras.data.near_duplicates import (
    CHUNK_SIZE,
    COPY_SIMILARITY,
    THUMBNAIL_SIZE,
    center_descriptors,
    iterate_orientations,
)

FREQUENCY_COUNT = 16  # on each axis of an invariant descriptor
# The ratio test: below `COPY_SIMILARITY`, a match must be much closer than the image's neighbor of this rank.
REFERENCE_RANK = 30
MAX_DISTANCE_RATIO = 0.4
MIN_COPY_AFFINITY = 0.8  # of two images that may reach `COPY_SIMILARITY`
MIN_HASH_AGREEMENT = 0.78  # the fraction of two hashes' bits that agree, minus the fraction that differ
MAX_COMPARED_PAIRS = 10**9
ROBOFLOW_SUFFIX = re.compile(r"\.rf\.[0-9A-Za-z]{16,}\.\w+\Z")


def find_copies(descriptors: np.ndarray, min_upright_similarity: float, min_rotated_similarity: float) -> np.ndarray:
    """Return pairs of indices into `descriptors` that connect each image to its copies, with shape `(pair_count, 2)`.

    Args:
        descriptors: The result of `compute_descriptors`.
        min_upright_similarity: The threshold for two images that match best in the same orientation.
        min_rotated_similarity: The threshold for a flipped or rotated match that passes the ratio test. One that does
            not must reach `COPY_SIMILARITY`.
    """
    pairs, passes_ratio_test = _propose_matches(descriptors)
    center = descriptors.mean(axis=0, dtype="float32")
    confirmed_pairs = []
    for chunk in np.array_split(np.arange(len(pairs)), 1 + len(pairs) // 256):
        first = descriptors[pairs[chunk, 0]].astype("float32")
        second = center_descriptors(descriptors[pairs[chunk, 1]], center)
        similarities = np.array(
            [np.vecdot(center_descriptors(oriented, center), second) for oriented in iterate_orientations(first)]
        )
        is_upright = similarities.argmax(axis=0) == 0
        rotated_thresholds = np.where(passes_ratio_test[chunk], min_rotated_similarity, COPY_SIMILARITY)
        thresholds = np.where(is_upright, min_upright_similarity, rotated_thresholds)
        is_uniform = np.linalg.norm(first, axis=1) < 0.5  # the descriptor of a uniform image is zero
        is_copy = (similarities.max(axis=0) >= thresholds) & ~is_uniform
        confirmed_pairs.append(pairs[chunk[is_copy]])
    return np.concatenate(confirmed_pairs)


def _propose_matches(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return candidate pairs of indices into `descriptors`, and whether each pair passes the ratio test.

    An image is paired with its nearest earlier one, which is enough to connect all the copies of an image.
    """
    invariants = compute_invariant_descriptors(descriptors)
    invariants -= invariants.mean(axis=0)
    invariants /= np.maximum(np.sqrt(np.vecdot(invariants, invariants)), 1e-3)[:, None]
    proposals: dict[tuple[int, int], bool] = {}
    for block in split_into_blocks(invariants, np.arange(len(descriptors))):
        affinities = invariants[block] @ invariants[block].T
        earlier_affinities = np.where(np.tri(len(block), k=-1, dtype=bool), affinities, -np.inf)
        nearest_indices, nearest_affinities = earlier_affinities.argmax(axis=1), earlier_affinities.max(axis=1)
        rank = min(REFERENCE_RANK, len(block) - 1)
        reference_distances = 1 + np.partition(-affinities, rank, axis=1)[:, rank]
        passes_ratio_test = 1 - nearest_affinities < MAX_DISTANCE_RATIO * reference_distances
        for index in np.flatnonzero(passes_ratio_test | (nearest_affinities >= MIN_COPY_AFFINITY)).tolist():
            pair = int(block[index]), int(block[nearest_indices[index]])
            proposals[max(pair), min(pair)] = bool(passes_ratio_test[index])
    return np.array(list(proposals), "int64").reshape(-1, 2), np.array(list(proposals.values()), bool)


def compute_invariant_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Return the low frequencies of the discrete cosine transform of `descriptors`, in an orientation-invariant form.

    A flip changes only the signs of the coefficients, and a rotation also transposes them. So the result keeps their
    magnitudes, and sorts each pair of transposed ones.
    """
    frequencies, positions = np.arange(FREQUENCY_COUNT), np.arange(THUMBNAIL_SIZE) + 0.5
    basis = np.cos(np.pi / THUMBNAIL_SIZE * np.outer(frequencies, positions), dtype="float32")
    is_lower_triangle = np.tri(FREQUENCY_COUNT, dtype=bool)
    invariants = np.empty((len(descriptors), FREQUENCY_COUNT**2), "float32")
    for start in range(0, len(descriptors), CHUNK_SIZE):
        chunk = descriptors[start : start + CHUNK_SIZE].reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype("float32")
        magnitudes = np.sqrt(np.abs(basis @ chunk @ basis.T))
        larger, smaller = np.maximum(magnitudes, magnitudes.mT), np.minimum(magnitudes, magnitudes.mT)
        invariants[start : start + CHUNK_SIZE] = np.where(is_lower_triangle, larger, smaller).reshape(len(chunk), -1)
    return invariants


def compute_perceptual_hashes(invariant_descriptors: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return whether each value of `invariant_descriptors` exceeds `center`, as bits packed into uint8.

    An image cannot be reconstructed from its hash.
    """
    return np.packbits(invariant_descriptors > center, axis=1)


def match_perceptual_hashes(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Return whether each of `hashes` is close enough to one of `reference_hashes` to be that of a copy."""
    signs = np.unpackbits(np.concatenate([hashes, reference_hashes]), axis=1).astype("int8") * 2 - 1
    all_indices = np.arange(len(signs))
    min_dot_product = MIN_HASH_AGREEMENT * signs.shape[1]
    # All pairs are compared if that is affordable, since splitting into blocks misses a few copies.
    compares_all_pairs = len(hashes) * len(reference_hashes) <= MAX_COMPARED_PAIRS
    is_match = np.zeros(len(hashes), bool)
    for block in [all_indices] if compares_all_pairs else split_into_blocks(signs, all_indices):
        query_indices = block[block < len(hashes)]
        reference_signs = signs[block[block >= len(hashes)]].astype("float32")
        for chunk in np.array_split(query_indices, 1 + len(query_indices) // 256):
            is_match[chunk] |= (signs[chunk] @ reference_signs.T >= min_dot_product).any(axis=1)
    return is_match


def find_roboflow_originals(names: Sequence[str]) -> np.ndarray:
    """Return an ID for each of `names`. Roboflow's augmented copies of an image, `NAME.rf.HASH`, get the same ID."""
    first_indices: dict[str, int] = {}
    original_ids = list(range(len(names)))
    for index, name in enumerate(names):
        if ".rf." in name:
            original_name, suffix_count = ROBOFLOW_SUFFIX.subn("", name.rpartition("/")[2])
            if suffix_count:
                original_ids[index] = first_indices.setdefault(original_name, index)
    return np.array(original_ids)
