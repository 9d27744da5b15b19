"""Groups of images that are not independent: the user's groups, copies and near-duplicates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nin_keras.data.clustering import MAX_BLOCK_SIZE, cluster_by_average_linkage, split_into_blocks
from nin_keras.data.copies import find_copies, find_roboflow_originals
from nin_keras.data.dataset import Dataset
from nin_keras.data.near_duplicates import (
    COPY_SIMILARITY,
    EDITED_COPY_SIMILARITY,
    NEAR_DUPLICATE_SIMILARITY,
    ROTATED_SIMILARITY,
    center_descriptors,
    compute_descriptors,
    has_only_thumbnails,
)
from nin_keras.utils.arrays import find_connected_components, group_indices

CLASS_BASELINE_MARGIN = 0.3  # above the similarity of typical pairs in a class, which is high for simple drawings


class _Partition(NamedTuple):
    """Samples with a key each. Those with equal keys belong to one group."""

    sample_indices: np.ndarray
    keys: np.ndarray

    def find_representatives(self) -> np.ndarray:
        """Return, for each sample, the index of the first sample that has its key."""
        _, first_positions, inverse = np.unique(self.keys, return_index=True, return_inverse=True)
        return self.sample_indices[first_positions[inverse]]


def find_groups(dataset: Dataset, include_near_duplicates: bool = True, include_copies: bool = True) -> np.ndarray:
    """Return a group ID for each sample of `dataset`. Identical images and the user's groups always count.

    Args:
        dataset: The decoded data.
        include_near_duplicates: Whether to group near-duplicates within each class, if the user has given no groups.
            It has no effect without `include_copies`.
        include_copies: Whether to group re-encoded, flipped and rotated copies, across all classes.
    """
    sample_indices = dataset.splits.all_indices
    # Sort by hash, so that the result does not depend on the files' names or order.
    sample_indices = sample_indices[np.argsort(dataset.images.source_hashes[sample_indices], kind="stable")]
    partitions = [_Partition(sample_indices, dataset.images.pixel_hashes[sample_indices])]
    copy_pairs = np.zeros((0, 2), "int64")
    if dataset.user_group_ids is not None:
        partitions.append(_Partition(sample_indices, dataset.user_group_ids[sample_indices]))
    if include_copies:
        # The key includes the stratum, since unrelated images of different classes may have had one name, as 1.jpg.
        strata = dataset.targets.strata
        original_keys = find_roboflow_originals(dataset.names) * (strata.max() + 1) + strata
        partitions.append(_Partition(sample_indices, original_keys[sample_indices]))
        descriptors = compute_descriptors(dataset, sample_indices)
        # Unrelated thumbnails are often similar. False matches are harmless when creating a split, but would be
        # reported as leaks in a split that came with the data, such as CIFAR's.
        is_strict = bool(dataset.splits.held_out_name) and has_only_thumbnails(dataset)
        # An upright match below `COPY_SIMILARITY` is a near-duplicate, and linking such pairs would form long chains.
        # The user's groups replace both upright copies and near-duplicates.
        min_upright_similarity = COPY_SIMILARITY if dataset.user_group_ids is None else np.inf
        min_rotated_similarity = COPY_SIMILARITY if is_strict else ROTATED_SIMILARITY
        copy_pairs = sample_indices[find_copies(descriptors, min_upright_similarity, min_rotated_similarity)]
        if include_near_duplicates and dataset.user_group_ids is None:
            min_similarity = COPY_SIMILARITY if is_strict else NEAR_DUPLICATE_SIMILARITY
            partitions += _cluster_classes(dataset, sample_indices, descriptors, min_similarity)
    # The groups are the connected components of a graph that links copies, and samples to their representatives.
    edge_starts = np.concatenate([copy_pairs[:, 0], *(partition.sample_indices for partition in partitions)])
    edge_ends = np.concatenate([copy_pairs[:, 1], *(partition.find_representatives() for partition in partitions)])
    return find_connected_components(len(dataset.labels), edge_starts, edge_ends)


def _cluster_classes(
    dataset: Dataset, sample_indices: np.ndarray, descriptors: np.ndarray, min_similarity: float
) -> Iterator[_Partition]:
    """Yield the near-duplicate clusters of each block of each class. `descriptors` are those of `sample_indices`."""
    center = descriptors.mean(axis=0, dtype="float32")
    class_ids = dataset.task.get_duplicate_partitions(dataset.labels)[sample_indices]
    for members in group_indices(np.arange(len(sample_indices)), class_ids):
        for block, cluster_ids in _cluster_class(descriptors, members, center, min_similarity):
            yield _Partition(sample_indices[block], cluster_ids)


def _cluster_class(
    descriptors: np.ndarray, members: np.ndarray, center: np.ndarray, min_similarity: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of `members`, one class's indices into `descriptors`, each with its cluster IDs.

    This uses average linkage, because single linkage chains hundreds of images into one cluster.
    """
    if len(members) < 2:
        return
    sampled_descriptors = center_descriptors(descriptors[members[:MAX_BLOCK_SIZE]], center)
    pair_similarities = (sampled_descriptors @ sampled_descriptors.T)[np.triu_indices(len(sampled_descriptors), 1)]
    # A small class may consist only of a few bursts, so its least similar pair is the baseline.
    baseline = np.quantile(pair_similarities, 0.75 if len(members) > 30 else 0)
    threshold = float(max(min_similarity, min(baseline + CLASS_BASELINE_MARGIN, EDITED_COPY_SIMILARITY)))
    for block in split_into_blocks(descriptors, members):
        block_descriptors = center_descriptors(descriptors[block], center)
        yield block, cluster_by_average_linkage(block_descriptors @ block_descriptors.T, threshold)
