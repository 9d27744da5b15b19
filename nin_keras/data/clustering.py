"""Clustering vectors by similarity. SciPy could do this, but it would nearly double the size of the light install."""

from collections.abc import Iterator

import numpy as np

# Comparing all pairs takes quadratic time, so a large set is partitioned into blocks of similar vectors. That is
# repeated with other random directions, since one partition may separate a similar pair.
MAX_BLOCK_SIZE = 1000
PARTITION_COUNT = 3


def cluster_by_average_linkage(similarities: np.ndarray, min_similarity: float) -> np.ndarray:
    """Return a cluster ID for each row of the square matrix `similarities`.

    Two clusters are merged if their mean similarity is at least `min_similarity`. This is the nearest-neighbor chain
    algorithm, which takes quadratic time: it follows nearest neighbors until it finds a mutual pair, and merges that.
    """
    similarities = np.maximum(similarities, similarities.T)
    np.fill_diagonal(similarities, -np.inf)
    cluster_ids = np.arange(len(similarities))
    cluster_sizes = np.ones(len(similarities))
    active_ids = set(np.flatnonzero(similarities.max(axis=1) >= min_similarity).tolist())
    chain: list[int] = []
    while active_ids:
        chain = chain or [min(active_ids)]
        last_id = chain[-1]
        nearest_id = int(similarities[last_id].argmax())
        if similarities[last_id, nearest_id] < min_similarity:
            active_ids.discard(chain.pop())
        elif len(chain) > 1 and similarities[last_id, chain[-2]] >= similarities[last_id, nearest_id]:
            kept_id, removed_id = chain.pop(), chain.pop()
            pair = [kept_id, removed_id]
            merged_similarities = np.average(similarities[pair, :], axis=0, weights=cluster_sizes[pair])
            similarities[kept_id] = similarities[:, kept_id] = merged_similarities
            similarities[:, removed_id] = -np.inf
            cluster_sizes[kept_id] += cluster_sizes[removed_id]
            cluster_ids[cluster_ids == removed_id] = kept_id
            active_ids.discard(removed_id)
        else:
            chain.append(nearest_id)
    return cluster_ids


def split_into_blocks(vectors: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield subsets of 2 to `MAX_BLOCK_SIZE` of `indices`. Two similar `vectors` are nearly always together in one."""
    if len(indices) < 2:
        return
    generator = np.random.default_rng(0)
    partition_count = PARTITION_COUNT if len(indices) > MAX_BLOCK_SIZE else 1
    for _ in range(partition_count):
        yield from _bisect_recursively(vectors, indices, generator)


def _bisect_recursively(vectors: np.ndarray, indices: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """Return `indices` in blocks, splitting at the median along a direction in which `vectors` have high variance."""
    if len(indices) <= MAX_BLOCK_SIZE:
        return [indices]
    sampled_vectors = vectors[generator.choice(indices, 64)].astype("float32")
    sampled_vectors -= sampled_vectors.mean(axis=0)
    # One step of power iteration toward the first principal component.
    initial_direction = sampled_vectors[0] - sampled_vectors[1]
    direction = sampled_vectors.T @ (sampled_vectors @ initial_direction)
    chunks = np.array_split(indices, 1 + len(indices) // 4096)
    projections = np.concatenate([vectors[chunk] @ direction for chunk in chunks])
    halves = np.array_split(indices[np.argsort(projections, kind="stable")], 2)
    return [block for half in halves for block in _bisect_recursively(vectors, half, generator)]
