"""Time hand-written functions against their library equivalents: python benchmarks/library_alternatives.py

Each pair must give the same result, and its calls are interleaved. A ratio above 1 means that nin_keras is faster.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import common
import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from nin_keras.data.clustering import cluster_by_average_linkage
from nin_keras.utils.arrays import find_connected_components
from nin_keras.utils.memory import configure_memory_management
from nin_keras.utils.startup import import_keras_quietly

VECTOR_COUNT, VECTOR_SIZE, MIN_SIMILARITY = 1000, 1024, 0.5  # as in `find_groups`
NODE_COUNT = 50_000
BATCH_SIZE = 256
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # relative to a tensor's largest magnitude

Shape = tuple[int, ...]


def print_timings(title: str, repeat_count: int, nin_call: Callable[[], Any], library_call: Callable[[], Any]) -> None:
    nin_seconds, library_seconds = common.measure_median_seconds(repeat_count, nin_call, library_call)
    print(
        f"{title}: nin_keras {1000 * nin_seconds:.2f} ms, library {1000 * library_seconds:.2f} ms, "
        f"ratio {library_seconds / nin_seconds:.2f}",
        flush=True,
    )


def assert_same_partition(actual_ids: np.ndarray, expected_ids: np.ndarray) -> None:
    """Check that two arrays of cluster IDs are equal up to renumbering."""
    id_pairs = set(zip(actual_ids, expected_ids, strict=True))
    assert len(id_pairs) == len(set(actual_ids)) == len(set(expected_ids)), "the partitions differ"


def generate_group_ids(sample_count: int) -> np.ndarray:
    """Return shuffled group IDs. Group sizes are geometrically distributed, with a mean of 2.5."""
    generator = np.random.default_rng(0)
    group_sizes = generator.geometric(0.4, sample_count)
    return generator.permutation(np.arange(sample_count).repeat(group_sizes)[:sample_count])


def cluster_with_scipy(similarity: np.ndarray) -> np.ndarray:
    condensed_distances = 1 - squareform(similarity, checks=False)
    return fcluster(linkage(condensed_distances, "average"), 1 - MIN_SIMILARITY, "distance")


def compare_clustering(title: str, group_ids: np.ndarray, repeat_count: int) -> None:
    """Cluster unit vectors whose cosine similarity is about 0.4 to 0.95 within a group, and about 0 between groups."""
    generator = np.random.default_rng(1)
    centers, noise = generator.standard_normal((2, VECTOR_COUNT, VECTOR_SIZE), "float32")
    noise_scales = generator.uniform(0.2, 1.2, (VECTOR_COUNT, 1)).astype("float32")
    vectors = centers[group_ids] + noise_scales * noise
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors @ vectors.T
    nin_call = functools.partial(cluster_by_average_linkage, similarity, MIN_SIMILARITY)
    library_call = functools.partial(cluster_with_scipy, similarity)
    cluster_ids = nin_call()
    assert_same_partition(cluster_ids, library_call())
    title = f"Average linkage, {VECTOR_COUNT:,} vectors {title} ({len(set(cluster_ids)):,} clusters)"
    print_timings(title, repeat_count, nin_call, library_call)


def compare_connected_components(repeat_count: int) -> None:
    """Use a graph like that of `find_groups`: an edge from each node to its group's first, and a few between groups."""
    groups = np.unique_all(generate_group_ids(NODE_COUNT))
    extra_starts, extra_ends = np.random.default_rng(1).integers(0, NODE_COUNT, (2, NODE_COUNT // 50))
    edge_starts = np.concatenate([np.arange(NODE_COUNT), extra_starts])
    edge_ends = np.concatenate([groups.indices[groups.inverse_indices], extra_ends])

    def find_components_with_scipy() -> np.ndarray:
        adjacency = coo_array((np.ones(len(edge_starts)), (edge_starts, edge_ends)), shape=(NODE_COUNT, NODE_COUNT))
        _, component_ids = connected_components(adjacency, directed=False)
        return component_ids

    nin_call = functools.partial(find_connected_components, NODE_COUNT, edge_starts, edge_ends)
    assert_same_partition(nin_call(), find_components_with_scipy())
    print_timings(f"Connected components, {NODE_COUNT:,} nodes", repeat_count, nin_call, find_components_with_scipy)


def print_import_time(module_names: str) -> None:
    """Print the median time of importing `module_names`, over three new processes that have already imported NumPy."""
    script = (
        f"import numpy, time; start = time.perf_counter(); import {module_names}; print(time.perf_counter() - start)"
    )
    durations = [float(common.time_python_command("-c", script)[1]) for _ in range(3)]
    print(f"import {module_names}: {1000 * np.median(durations):.0f} ms", flush=True)


def find_custom_gradient_shapes() -> list[tuple[Shape, Shape]]:
    """Return the input and kernel shapes of each convolution of `sprint` for which `Conv2D` uses `convolve_3x3`."""
    from nin_keras import MLPConv, build_mpnin
    from nin_keras.layers.convolution import MAX_FILTERS_PER_COLUMN
    from nin_keras.models.structure import ModelStructure

    shapes: list[tuple[Shape, Shape]] = []
    for node in ModelStructure(build_mpnin(preset="sprint")).nodes:
        if isinstance(node.operation, MLPConv):
            convolution = node.operation.convs[0]
            _, height, width, channel_count = node.inputs[0].shape
            if convolution.kernel_size == (3, 3) and MAX_FILTERS_PER_COLUMN * width < convolution.filters:
                shapes.append(((BATCH_SIZE, height, width, channel_count), tuple(convolution.kernel.shape)))
    return shapes


def compare_convolution(input_shape: Shape, kernel_shape: Shape, dtype: str, repeat_count: int) -> None:
    """Time the forward and backward pass. This calls `convolve_3x3` directly, as `Conv2D` uses it only in bfloat16."""
    import tensorflow as tf

    from nin_keras.layers.convolution import convolve_3x3

    output_shape = (*input_shape[:-1], kernel_shape[-1])
    operands = [tf.cast(tf.random.normal(shape), dtype) for shape in (input_shape, kernel_shape, output_shape)]

    @tf.function(autograph=False)
    def run_forward_and_backward(use_custom_gradient: bool, inputs: Any, kernel: Any, output_gradient: Any) -> Any:
        outputs = convolve_3x3(inputs, kernel) if use_custom_gradient else tf.nn.conv2d(inputs, kernel, 1, "SAME")
        input_gradient, kernel_gradient = tf.gradients(outputs, [inputs, kernel], output_gradient)
        return {"outputs": outputs, "input_gradient": input_gradient, "kernel_gradient": kernel_gradient}

    nin_call = functools.partial(run_forward_and_backward, True, *operands)
    library_call = functools.partial(run_forward_and_backward, False, *operands)
    actual_tensors, expected_tensors = nin_call(), library_call()
    for name in expected_tensors:
        actual, expected = np.asarray(actual_tensors[name], "float32"), np.asarray(expected_tensors[name], "float32")
        tolerance = TOLERANCES[dtype] * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)
    title = f"3×3 convolution, {dtype}, input {input_shape}, {kernel_shape[-1]} filters"
    print_timings(title, repeat_count, nin_call, library_call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="the number of timed calls of each function")
    repeat_count = parser.parse_args().repeats
    common.print_system_info()
    configure_memory_management()

    compare_clustering("with near-duplicates", generate_group_ids(VECTOR_COUNT), repeat_count)
    compare_clustering("without near-duplicates", np.arange(VECTOR_COUNT), repeat_count)
    compare_connected_components(repeat_count)
    print_import_time("scipy.cluster.hierarchy")
    print_import_time("scipy.sparse.csgraph")
    print_import_time("scipy.cluster.hierarchy, scipy.sparse.csgraph")

    import_keras_quietly()
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    has_bfloat16 = "avx512_bf16" in common.read_cpu_info()
    for input_shape, kernel_shape in find_custom_gradient_shapes():
        for dtype in ("float32", "bfloat16") if has_bfloat16 else ("float32",):
            compare_convolution(input_shape, kernel_shape, dtype, repeat_count)
    if not has_bfloat16:
        print("Skipped bfloat16, because /proc/cpuinfo does not list avx512_bf16.")


if __name__ == "__main__":
    main()
