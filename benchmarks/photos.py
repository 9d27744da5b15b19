"""Measure accuracy and time on photo datasets: python benchmarks/photos.py PART SET... [--seeds N]

A SET is a directory whose train/ and test/ subdirectories contain one directory per class. The part `taught` also
needs the directory SET_unlabelled.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import numpy as np
from PIL import Image

from nin_keras.images.decoding import convert_channels, generate_smooth_noise

DURATION_FILE = "seconds"  # in a run directory: the wall time of its `nin train` command
OPTIONAL_METRICS = ("mean_average_precision", "calibration_error", "unfamiliar")
MAX_DEFECT_DISTANCE = 0.1  # with each axis normalized by the image's size
DEFECT_FREE_CLASS = "MT_Free"


@dataclass(frozen=True)
class BenchmarkOptions:
    dataset_directories: list[Path]
    ood_directories: list[Path]
    seed_count: int
    output_directory: Path


def read_test_metrics(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / "run.json").read_text())["scores"]["test"]


def read_command_seconds(run_directory: Path) -> float:
    return float((run_directory / DURATION_FILE).read_text())


def train_with_empty_cache(run_directory: Path, *arguments: object) -> None:
    """Run `nin train` with `arguments` and an empty image cache, and write its wall time to `DURATION_FILE`."""
    with tempfile.TemporaryDirectory() as cache_directory:
        common.CHILD_ENVIRONMENT["NIN_CACHE_DIR"] = cache_directory
        command_seconds = common.time_nin_command("train", *arguments, "--out", run_directory)
        del common.CHILD_ENVIRONMENT["NIN_CACHE_DIR"]
    (run_directory / DURATION_FILE).write_text(str(command_seconds))


def print_mean_metrics(title: str, run_directories: list[Path]) -> None:
    metrics_by_seed = [read_test_metrics(run_directory) for run_directory in run_directories]

    def average_metric(metric_name: str) -> float:
        return statistics.fmean(metrics[metric_name] for metrics in metrics_by_seed)

    mean_seconds = statistics.fmean(map(read_command_seconds, run_directories))
    seed_accuracies = ", ".join(f"{metrics['accuracy']:.1%}" for metrics in metrics_by_seed)
    print(
        f"{title}: {average_metric('accuracy'):.1%} ({seed_accuracies}), "
        f"{average_metric('balanced_accuracy'):.1%} balanced, {mean_seconds:.0f} s"
    )
    available_metrics = [metric_name for metric_name in OPTIONAL_METRICS if metric_name in metrics_by_seed[0]]
    print(*(f"  {metric_name} {average_metric(metric_name):.3f}" for metric_name in available_metrics), flush=True)


def train_variant(
    options: BenchmarkOptions, dataset_directory: Path, variant_name: str, *arguments: object, seed_count: int = 1
) -> list[Path]:
    """Train `seed_count` seeds, print their mean metrics, and return their directories. Finished runs are reused."""
    run_directories = []
    for seed in range(seed_count):
        run_directory = options.output_directory / f"{dataset_directory.name}-{variant_name}-{seed}"
        if not (run_directory / DURATION_FILE).exists():
            train_with_empty_cache(run_directory, dataset_directory, "--flip", "--seed", seed, *arguments)
        run_directories.append(run_directory)
    print_mean_metrics(f"{dataset_directory.name}, {variant_name}", run_directories)
    return run_directories


def train_default_model(options: BenchmarkOptions, dataset_directory: Path) -> list[Path]:
    return train_variant(options, dataset_directory, "default", seed_count=options.seed_count)


def train_best_recipe(options: BenchmarkOptions, dataset_directory: Path) -> list[Path]:
    return train_variant(options, dataset_directory, "best", "--recipe", "best", seed_count=options.seed_count)


def train_dinov2_probe(options: BenchmarkOptions, dataset_directory: Path) -> Path:
    """Train one seed, since fitting a linear probe is deterministic."""
    (run_directory,) = train_variant(options, dataset_directory, "dinov2", "--backbone", "dinov2")
    return run_directory


def train_distilled_model(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Distill the DINOv2 probe into the default backbone."""
    teacher_directory = train_dinov2_probe(options, dataset_directory)
    arguments = ("--teacher", teacher_directory, "--unlabelled", f"{dataset_directory}_unlabelled")
    train_variant(options, dataset_directory, "taught", *arguments, seed_count=options.seed_count)


def compare_with_stock_keras(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print the speedup of the shortest `nin train` that reaches the final accuracy of `stock_transfer.py`."""
    script_path = common.BENCHMARK_DIRECTORY / "stock_transfer.py"
    baseline_seconds, output = common.time_python_command(script_path, dataset_directory)
    baseline_accuracy = float(output.splitlines()[-1])
    print(f"{dataset_directory.name}, stock Keras: {baseline_accuracy:.1%}, {baseline_seconds:.0f} s")
    for epoch_count in (0, 2, 4, 8, 16):
        (run_directory,) = train_variant(options, dataset_directory, f"{epoch_count} epochs", "--epochs", epoch_count)
        if read_test_metrics(run_directory)["accuracy"] >= baseline_accuracy:
            print(f"  speedup {baseline_seconds / read_command_seconds(run_directory):.1f}×")
            return
    print("  no run reached the accuracy of stock Keras")


def measure_waits(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print the time of the first commands on a dataset, as multiples of the time to import TensorFlow and Keras."""
    import_seconds = statistics.median(
        common.time_python_command("-c", "import tensorflow, keras")[0] for _ in range(3)
    )
    print(f"{dataset_directory.name}: the import takes {import_seconds:.1f} s")
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory) / "run"
        train_with_empty_cache(run_directory, dataset_directory, "--flip")
        seconds_by_command = {
            "train": read_command_seconds(run_directory),
            "predict": common.time_nin_command("predict", run_directory, min(dataset_directory.glob("test/*/*"))),
            "export --int8": common.time_nin_command("export", run_directory, "--int8"),
        }
    for command, seconds in seconds_by_command.items():
        print(f"  nin {command:14} {seconds:5.1f} s, {seconds / import_seconds:4.1f} imports")


def compare_calibration_after_fit(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print the test calibration error of `train`, and of a plain `fit` before and after `calibrate`."""
    import keras

    import nin_keras

    train_default_model(options, dataset_directory)
    for seed in range(options.seed_count):
        keras.utils.set_random_seed(seed)
        training, validation = nin_keras.image_batches(dataset_directory, 224, validation_fraction=0.125, seed=seed)
        names = training.class_names
        model = nin_keras.build_mpnin(training.input_shape, len(names), backbone="mobilenetv4", class_names=names)
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(training, epochs=3, callbacks=[nin_keras.StagewisePretraining(training, epochs=5)], verbose=0)
        before = nin_keras.evaluate(model, dataset_directory)
        after = nin_keras.evaluate(nin_keras.calibrate(model, (training, validation)), dataset_directory)
        print(
            f"  fit, at {after['accuracy']:.1%}: calibration_error {before['calibration_error']:.3f}, and after "
            f"`calibrate` {after['calibration_error']:.3f}, with {after['unfamiliar']:.1%} unfamiliar"
        )


def load_network_without_ood_score(run_directory: Path) -> Any:
    """Return the run's Keras model without its out-of-distribution statistics, so that exports omit that output."""
    from nin_keras.models.structure import get_output_layer
    from nin_keras.models.transfer import load_network
    from nin_keras.uncertainty.ood import OOD_STATISTICS_FILE

    network = load_network(run_directory)
    del get_output_layer(network).assets[OOD_STATISTICS_FILE]
    return network


def measure_latencies(*model_paths: Path) -> np.ndarray:
    """Return each model's median seconds for one image on one thread. The calls are interleaved."""
    from nin_keras import load

    classifiers = [load(model_path, threads=1) for model_path in model_paths]
    height, width, channel_count = classifiers[0].input_shape
    batch = convert_channels(generate_smooth_noise(1, (height, width)), channel_count)
    calls = [functools.partial(classifier.run, batch, ["probabilities"]) for classifier in classifiers]
    round_count, calls_per_round = 40, 10
    round_seconds = [[timeit.timeit(call, number=calls_per_round) for call in calls] for _ in range(round_count)]
    return np.median(round_seconds, axis=0) / calls_per_round


def measure_exports(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print each exported file's size, latency and accuracy change, and the overhead of its OOD score."""
    from nin_keras import export

    (run_directory,) = train_variant(options, dataset_directory, "default")
    baseline_directory = run_directory / "export_without_ood"
    baseline_network = load_network_without_ood_score(run_directory)
    export(baseline_network, baseline_directory, "onnx,tflite", int8=True, data=dataset_directory)
    entries: dict[str, Any] = export(run_directory, formats="onnx,tflite", int8=True)
    for filename, entry in entries.items():
        baseline_path = baseline_directory / filename
        seconds, baseline_seconds = measure_latencies(run_directory / "export" / filename, baseline_path)
        accuracy_change = entry["accuracy"] - entry["keras_accuracy"]
        added_bytes = entry["bytes"] - baseline_path.stat().st_size
        print(
            f"  {filename:20} {entry['bytes'] / 1e6:.2f} MB, {1000 * seconds:.2f} ms, "
            f"{100 * accuracy_change:+.2f} points; the OOD score adds {added_bytes / 1e3:.0f} kB and "
            f"{seconds / baseline_seconds - 1:+.1%} latency; {entry.get('verdicts_changed', 0):.1%} of OOD flags change"
        )


def is_peak_near_mask(heatmap: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the maximum of `heatmap` is within `MAX_DEFECT_DISTANCE` of a true pixel of `mask`."""
    peak_position = np.unravel_index(heatmap.argmax(), heatmap.shape)
    normalized_offsets = (np.argwhere(mask) - peak_position) / mask.shape
    return bool(np.linalg.norm(normalized_offsets, axis=1).min() <= MAX_DEFECT_DISTANCE)


def measure_defect_localization(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print how often the true class's heatmap peaks near the defect. An image's mask is the PNG with the same stem."""
    from nin_keras import load
    from nin_keras.inference.heatmaps import compute_heatmap, upsample_heatmap

    default_hits: list[bool] = []
    contrastive_hits: list[bool] = []
    for run_directory in train_default_model(options, dataset_directory):
        classifier = load(run_directory)
        defect_free_index = classifier.class_names.index(DEFECT_FREE_CLASS)
        for image_path in sorted(dataset_directory.glob("test/*/*.jpg")):
            with Image.open(image_path.resolve().with_suffix(".png")) as mask_image:
                mask = np.asarray(mask_image.convert("L")) > 127
            if not mask.any():
                continue
            (class_maps,) = classifier.class_maps(image_path)
            class_index = classifier.class_names.index(image_path.parent.name)
            for hits, reference_index in ((default_hits, None), (contrastive_hits, defect_free_index)):
                heatmap = compute_heatmap(class_maps, class_index, against=reference_index)
                hits.append(is_peak_near_mask(upsample_heatmap(heatmap, classifier.facts, mask.shape), mask))
    print(
        f"  the peak is near the defect in {np.mean(default_hits):.1%} of images, "
        f"and in {np.mean(contrastive_hits):.1%} with {DEFECT_FREE_CLASS} as the reference class"
    )


def generate_ood_frames() -> list[np.ndarray]:
    """Return four single-color images, noise at three sizes, and dark noise."""
    colors = (0, 128, 255, (0, 90, 200))
    blank_frames = [np.full((64, 64, 3), color, "uint8") for color in colors]
    noise = np.random.default_rng(0).integers(0, 256, (3, 600, 600, 3), "uint8")
    return [*blank_frames, noise[0], noise[1, :224, :224], noise[2, :128, :128], noise[0] // 16]


def compute_ood_fraction(classifier: Any, images: Any) -> float:
    """Return the fraction of `images` that `classifier` flags as out of distribution."""
    return float(np.mean(classifier.unfamiliarity(images) > 1))


def measure_ood_detection(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Print the flagged fraction of each SET's test split, of each `--strangers` dataset, and of synthetic frames."""
    from nin_keras import load

    image_sets: dict[str, list[Any]] = {}
    for directory in options.dataset_directories:
        image_sets[directory.name] = sorted(directory.glob("test/*/*"))
    for directory in options.ood_directories:
        image_sets[directory.name] = sorted(directory.glob("train/*/*"))[::10]
    image_sets["frames"] = generate_ood_frames()
    for variant_name, arguments in (("default", ()), ("scratch", ("--backbone", "none"))):
        (run_directory,) = train_variant(options, dataset_directory, variant_name, *arguments)
        classifier = load(run_directory)
        results = [f"{name} {compute_ood_fraction(classifier, images):.1%}" for name, images in image_sets.items()]
        print("  flagged as OOD:", ", ".join(results), flush=True)


def measure_unknown_class_detection(options: BenchmarkOptions, dataset_directory: Path) -> None:
    """Exclude the first class from training, and then the last, and print the flagged fraction of its test images."""
    from nin_keras import load

    class_directories = sorted(dataset_directory.glob("test/*"))
    for class_directory in (class_directories[0], class_directories[-1]):
        class_name = class_directory.name
        (run_directory,) = train_variant(options, dataset_directory, f"without {class_name}", "--exclude", class_name)
        ood_fraction = compute_ood_fraction(load(run_directory), sorted(class_directory.iterdir()))
        print(f"  {ood_fraction:.1%} of {class_name} is flagged as OOD")


# The docs cite these names.
PARTS: dict[str, Callable[[BenchmarkOptions, Path], object]] = {
    "default": train_default_model,
    "best": train_best_recipe,
    "dinov2": train_dinov2_probe,
    "taught": train_distilled_model,
    "stock": compare_with_stock_keras,
    "waits": measure_waits,
    "calibrate": compare_calibration_after_fit,
    "exports": measure_exports,
    "defects": measure_defect_localization,
    "unfamiliar": measure_ood_detection,
    "left_out": measure_unknown_class_detection,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    parser.add_argument(
        "--strangers",
        dest="ood_directories",
        nargs="*",
        type=Path,
        default=[],
        metavar="SET",
        help="out-of-distribution datasets for the part `unfamiliar`, which reads every tenth image of their train/",
    )
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/photos-benchmark"),
        help="the output directory; finished runs in it are reused",
    )
    arguments = parser.parse_args()
    options = BenchmarkOptions(arguments.sets, arguments.ood_directories, arguments.seeds, arguments.out)
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    common.print_system_info()
    for dataset_directory in options.dataset_directories:
        PARTS[arguments.part](options, dataset_directory)


if __name__ == "__main__":
    main()
