import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

from nin_keras.data.clustering import cluster_by_average_linkage
from nin_keras.data.near_duplicates import THUMBNAIL_SIZE, _build_blur_matrix
from nin_keras.inference.heatmaps import BOUNDING_BOX_THRESHOLD, compute_bounding_box
from nin_keras.utils.arrays import find_connected_components

DETERMINISTIC_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def build_same_cluster_matrix(cluster_ids):
    return cluster_ids[:, None] == cluster_ids


@DETERMINISTIC_SETTINGS
@given(st.integers(0, 999), st.integers(1, 300), st.integers(0, 300))
def test_find_connected_components_matches_scipy(seed, node_count, edge_count):
    starts, ends = np.random.default_rng(seed).integers(0, node_count, (2, edge_count))
    graph = sparse.coo_matrix((np.ones(edge_count, bool), (starts, ends)), shape=(node_count, node_count))
    expected = sparse.csgraph.connected_components(graph, directed=False)[1]
    assert find_connected_components(node_count, starts, ends).tolist() == expected.tolist()


@DETERMINISTIC_SETTINGS
@given(st.integers(0, 999), st.integers(2, 120), st.floats(0, 0.99))
def test_cluster_by_average_linkage_matches_scipy(seed, node_count, min_similarity):
    generator = np.random.default_rng(seed)
    vectors = generator.normal(size=(node_count, 4))
    vectors = vectors[generator.integers(0, node_count, node_count)]  # resampled, so that some are identical
    distances = distance.pdist(vectors, "cosine")
    expected = hierarchy.fcluster(hierarchy.linkage(distances, "average"), 1 - min_similarity, "distance")
    actual = cluster_by_average_linkage(1 - distance.squareform(distances), min_similarity)
    assert (build_same_cluster_matrix(actual) == build_same_cluster_matrix(expected)).all()


@DETERMINISTIC_SETTINGS
@given(st.integers(0, 999))
def test_compute_bounding_box_matches_scipy_region(seed):
    heatmap = np.random.default_rng(seed).random((20, 30)) ** 2
    regions, _ = ndimage.label(heatmap >= BOUNDING_BOX_THRESHOLD * heatmap.max())
    rows, columns = ndimage.find_objects(regions)[regions.flat[heatmap.argmax()] - 1]
    assert compute_bounding_box(heatmap, (20, 30)) == (columns.start, rows.start, columns.stop, rows.stop)


def test_build_blur_matrix_matches_scipy():
    assert np.allclose(_build_blur_matrix(2), ndimage.gaussian_filter1d(np.eye(THUMBNAIL_SIZE), 2, axis=0), atol=1e-7)
