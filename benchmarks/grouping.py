"""Measure the effect of grouping on validation accuracy: python benchmarks/grouping.py [DIRECTORY...]

The splits of each DIRECTORY are merged. A linear probe on the default backbone is then scored on several random
validation splits, with and without near-duplicate groups. With no DIRECTORY, this times the grouping of synthetic
images.
"""

import argparse
import statistics
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.groups import find_groups
from nin_keras.data.sources import load_data
from nin_keras.data.splits import split_validation

SPLIT_COUNT = 10
VALIDATION_FRACTION = 0.2
MAX_FRAME_GAP = 120  # between consecutive images of one magnetic tile
IMAGES_PER_GROUP = 4  # in the synthetic data


def find_tile_groups(dataset: Dataset) -> np.ndarray:
    """Return the ground-truth group IDs of the magnetic tile dataset, from the frame numbers in its file names."""
    frame_numbers = np.array([int(Path(name).stem.split("_")[-1]) for name in dataset.names])
    order = np.lexsort((frame_numbers, dataset.labels))
    has_frame_gap = np.diff(frame_numbers[order]) > MAX_FRAME_GAP
    has_class_change = np.diff(dataset.labels[order]) != 0
    group_ids = np.empty(len(frame_numbers), int)
    group_ids[order] = np.cumsum([0, *(has_frame_gap | has_class_change)])
    return group_ids


def extract_features(dataset: Dataset) -> np.ndarray:
    """Return MobileNetV4's pooled features, of shape `(sample_count, feature_count)`. They are 0 outside `train`."""
    import keras

    from nin_keras import GlobalAveragePooling, build_mpnin
    from nin_keras.models.structure import ModelStructure

    structure = ModelStructure(build_mpnin(dataset.images.shape, 2, backbone="mobilenetv4"))
    backbone = structure.build_model(end=structure.head_inputs[0])
    feature_model = keras.Model(backbone.input, GlobalAveragePooling()(backbone.output))
    sample_indices = dataset.splits["train"]
    batches = dataset.images.iterate_batches(sample_indices)
    features = np.zeros((len(dataset.labels), feature_model.output.shape[-1]), "float32")
    features[sample_indices] = np.concatenate([feature_model.predict_on_batch(batch) for batch in batches])
    return features


def score_random_split(dataset: Dataset, features: np.ndarray, group_ids: np.ndarray, seed: int) -> float:
    """Return a linear probe's accuracy on a random validation split that keeps each of `group_ids` together."""
    from nin_keras.training.linear_probe import RidgeStatistics, solve_ridge_regression

    # `split_validation` selects groups by their source hashes, so random hashes give a random split.
    random_hashes = np.random.default_rng(seed).integers(1, 2**63, len(dataset.labels)).astype("uint64")
    images = replace(dataset.images, source_hashes=random_hashes)
    grouped_dataset = replace(dataset, images=images, splits=replace(dataset.splits, group_ids=group_ids))
    splits = split_validation(grouped_dataset, VALIDATION_FRACTION, ()).splits
    training_indices, validation_indices = splits["train"], splits["validation"]

    single_view_features = features[training_indices, None]
    one_hot_targets = np.eye(len(dataset.class_names))[dataset.labels[training_indices]]
    ridge_statistics = RidgeStatistics()
    ridge_statistics.add_batch(single_view_features, one_hot_targets, np.ones(len(training_indices)))
    probe = solve_ridge_regression(ridge_statistics, [features.shape[1]], dataset.task)
    logits = features[validation_indices] @ probe.kernel + probe.bias
    return float(np.mean(logits.argmax(axis=1) == dataset.labels[validation_indices]))


def compare_groupings(directory: Path) -> None:
    """Print the mean validation accuracy and its standard error for each way of grouping the images."""
    dataset = load_data(directory, (224, 224), 3)
    decoded_indices = np.flatnonzero(dataset.images.source_hashes)
    dataset = dataset.replace_splits({"train": decoded_indices})
    features = extract_features(dataset)
    groupings = {"none": find_groups(dataset, include_copies=False), "near-duplicates": find_groups(dataset)}
    if any(class_name.startswith("MT_") for class_name in dataset.class_names):
        groupings["ground-truth tiles"] = find_tile_groups(dataset)
    for name, group_ids in groupings.items():
        accuracies = [score_random_split(dataset, features, group_ids, seed) for seed in range(SPLIT_COUNT)]
        mean_accuracy = statistics.fmean(accuracies)
        standard_error = statistics.stdev(accuracies) / SPLIT_COUNT**0.5
        group_count = len(np.unique(group_ids[decoded_indices]))
        print(f"{directory.name}, {name}: {mean_accuracy:.1%} ± {standard_error:.1%}, {group_count:,} groups")


def measure_grouping_time(image_count: int) -> None:
    """Print the time, peak memory and recall of `find_groups`, on groups of `IMAGES_PER_GROUP` noisy copies."""
    generator = np.random.default_rng(0)
    thumbnails = generator.integers(0, 200, (image_count // IMAGES_PER_GROUP, 16, 16, 3), "uint8")
    originals = thumbnails.repeat(2, axis=1).repeat(2, axis=2)
    copies = originals.repeat(IMAGES_PER_GROUP, axis=0)
    images = copies + generator.integers(0, 30, copies.shape, "uint8")
    labels = np.arange(image_count) // IMAGES_PER_GROUP % 2
    dataset = load_data((images, labels))

    tracemalloc.start()
    start_time = time.perf_counter()
    group_ids = find_groups(dataset)
    seconds = time.perf_counter() - start_time
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    is_recovered = np.ptp(group_ids.reshape(-1, IMAGES_PER_GROUP), axis=1) == 0
    print(
        f"{image_count:,} images: {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB; "
        f"{is_recovered.mean():.1%} of the groups are fully recovered"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="*", type=Path, metavar="DIRECTORY")
    directories = parser.parse_args().directories
    for directory in directories:
        compare_groupings(directory)
    if not directories:
        for image_count in (10_000, 100_000):
            measure_grouping_time(image_count)


if __name__ == "__main__":
    main()
