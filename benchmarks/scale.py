"""How image loading, peak memory, and the commands and prediction methods scale with the size of the input."""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import measure_median_seconds, time_nin_command, time_python_command, write_synthetic_jpegs

# Linux only. `getrusage` would include the parent process's peak.
PRINT_PEAK_MEGABYTES = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024)"
MODEL_PATHS = ("model.keras", "export/savedmodel", "export/model.onnx", "export/model.tflite")


def measure_image_loading(temporary_directory: Path) -> None:
    """Time decoding 12-megapixel JPEGs to 128 pixels, with a cold cache, with a warm cache, and with Keras."""
    from nin_keras.data.sources import load_data
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    import keras

    def load_with_cold_cache(directory: Path) -> None:
        os.environ["NIN_CACHE_DIR"] = tempfile.mkdtemp(dir=temporary_directory)
        load_data(directory)

    def load_with_warm_cache(directory: Path) -> None:
        load_data(directory)  # reads the cache of the preceding `load_with_cold_cache`

    def load_with_keras(directory: Path) -> None:
        list(keras.utils.image_dataset_from_directory(directory, image_size=(128, 128), verbose=False))

    image_count = 48
    for noise_amplitude in (4, 10, 20):  # larger files need more entropy decoding, which no loader can skip
        data_directory = temporary_directory / f"images-{noise_amplitude}"
        write_synthetic_jpegs(data_directory, image_count, (4032, 3024), noise_amplitude=noise_amplitude)
        loaders = (load_with_cold_cache, load_with_warm_cache, load_with_keras)
        calls = [functools.partial(loader, data_directory) for loader in loaders]
        cold_seconds, warm_seconds, keras_seconds = measure_median_seconds(3, *calls)
        file_bytes = (data_directory / "0" / "0.jpg").stat().st_size
        print(
            f"{image_count} images of {file_bytes / 1e6:.1f} MB, median of 3: Keras {keras_seconds:.2f} s; "
            f"cold cache {cold_seconds:.2f} s, {keras_seconds / cold_seconds:.1f}×; warm cache {warm_seconds:.3f} s"
        )


def profile_statement(statement: str) -> tuple[float, int]:
    """Run `statement` in a new process that imports `nin_keras`. Return its seconds and its peak resident megabytes."""
    seconds, output = time_python_command("-c", f"import nin_keras; {statement}; {PRINT_PEAK_MEGABYTES}")
    return seconds, int(output.splitlines()[-1])


def measure_peak_memory(temporary_directory: Path) -> None:
    """Print the peak memory of one epoch on an image directory, and of a hyperparameter search."""
    for image_count in (10_000, 100_000):
        directory = write_synthetic_jpegs(temporary_directory / f"images-{image_count}", image_count, (64, 64))
        training_seconds, peak_megabytes = profile_statement(
            f"nin_keras.train('{directory}', '{directory}-run', epochs=1, blocks=[((4,), 1)])"
        )
        reload_script = f"from nin_keras.data.sources import load_data; load_data('{directory}')"
        reload_seconds, _ = time_python_command("-c", reload_script)
        decoded_megabytes = image_count * 64 * 64 * 3 // 2**20
        print(
            f"{image_count:,} images ({decoded_megabytes} MB decoded): peak {peak_megabytes} MB, "
            f"{training_seconds:.0f} s; reloading {reload_seconds:.1f} s"
        )
        shutil.rmtree(directory)
    directory = write_synthetic_jpegs(temporary_directory / "search", 100, (16, 16))
    for trial_count in (5, 20):
        settings = f"trials={trial_count}, epochs=1, blocks=[((8, 8), 3, 'max'), ((8,), 3)]"
        _, peak_megabytes = profile_statement(f"nin_keras.tune('{directory}', '{directory}-{trial_count}', {settings})")
        print(f"a search of {trial_count} trials: peak {peak_megabytes} MB")


def measure_backbone_memory(temporary_directory: Path) -> None:
    """Print the peak memory of fitting a linear probe on the default backbone."""
    for image_count in (3_000, 30_000):
        directory = temporary_directory / f"images-{image_count}"
        write_synthetic_jpegs(directory, image_count, (128, 96), class_count=6)
        seconds, peak_megabytes = profile_statement(f"nin_keras.train('{directory}', '{directory}-run', epochs=0)")
        print(f"{image_count:,} images: peak {peak_megabytes} MB, {seconds:.0f} s")


def print_prediction_speed(name: str, predict_images: Callable[[np.ndarray], Any], images: np.ndarray) -> None:
    """Print the latency of `predict_images` for one image, and its throughput for all `images`."""
    (latency_seconds,) = measure_median_seconds(20, functools.partial(predict_images, images[:1]))
    start_time = time.perf_counter()
    predict_images(images)
    images_per_second = len(images) / (time.perf_counter() - start_time)
    print(f"  {name:16} one image {1000 * latency_seconds:6.2f} ms; {images_per_second:7,.0f} images/s")


def measure_interfaces(temporary_directory: Path) -> None:
    """Time the commands and each runtime's `predict`, at 28 pixels with 2 classes and at 224 pixels with 1,000."""
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    import nin_keras
    from nin_keras.models.transfer import load_network

    for image_size, class_count, image_count in ((28, 2, 10_000), (224, 1000, 2000)):
        data_directory = temporary_directory / f"images-{image_size}"
        write_synthetic_jpegs(data_directory, image_count, (image_size, image_size), class_count)
        run_directory = temporary_directory / f"run-{image_size}"
        image_path = data_directory / "0" / "0.jpg"
        print(f"{image_size} pixels, {class_count} classes, 1 and {image_count:,} images")

        training_arguments = ("--image-size", image_size, "--epochs", 1, "--preset", "tiny")
        commands: dict[str, tuple[Any, ...]] = {
            "train, 1 epoch": ("train", data_directory, "--out", run_directory, *training_arguments),
            "export": ("export", run_directory),
        }
        for name, model_path in (("run", run_directory), ("ONNX", run_directory / "export/model.onnx")):
            commands |= {
                f"evaluate {name}": ("evaluate", model_path),
                f"predict {name}, 1": ("predict", model_path, image_path),
                f"predict {name}, all": ("predict", model_path, data_directory),
                f"explain {name}, 1": ("explain", model_path, image_path, "--out", temporary_directory / "heatmaps"),
            }
        timings = [f"{name} {time_nin_command(*arguments):.1f}" for name, arguments in commands.items()]
        print("  commands, s:", "; ".join(timings))

        images = np.random.default_rng(0).integers(0, 256, (image_count, image_size, image_size, 3), dtype="uint8")
        network = load_network(run_directory)
        classifiers = {Path(path).name: nin_keras.load(run_directory / path) for path in MODEL_PATHS}
        print_prediction_speed("Keras's predict", functools.partial(network.predict, verbose=0), images)
        for name, classifier in classifiers.items():
            print_prediction_speed(name, classifier.predict, images)


def write_label_table(table_path: Path, data_directory: Path) -> None:
    """Write a CSV table that labels each JPEG in `data_directory` with the name of its parent directory."""
    from nin_keras.utils.csv_files import write_csv

    rows = (
        {"file": str(image_path.relative_to(table_path.parent)), "label": image_path.parent.name}
        for image_path in data_directory.rglob("*.jpg")
    )
    write_csv(table_path, rows, ("file", "label"))


def measure_backbone_interfaces(temporary_directory: Path) -> None:
    """Time the commands and the `Classifier` methods on the default backbone, with 200 and 2,000 images of 640×480."""
    for image_count in (200, 2000):
        data_directory = temporary_directory / f"images-{image_count}"
        write_synthetic_jpegs(data_directory, image_count, (640, 480), class_count=6, noise_amplitude=10)
        table_path = temporary_directory / f"labels-{image_count}.csv"
        write_label_table(table_path, data_directory)
        archive_path = shutil.make_archive(str(data_directory), "zip", data_directory)
        run_directory = temporary_directory / f"run-{image_count}"
        class_directory = data_directory / "0"

        probe_command = ("train", "--epochs", 0)
        teacher_arguments = ("--teacher", run_directory, "--out", f"{run_directory}-distilled")
        sorting_arguments = ("--csv", f"{run_directory}.csv", "--sort-into", f"{run_directory}-sorted")
        commands: dict[str, tuple[Any, ...]] = {
            "train, linear probe": (*probe_command, data_directory, "--out", run_directory),
            "... from a table": (*probe_command, table_path, "--out", f"{run_directory}-table"),
            "... from a zip file": (*probe_command, archive_path, "--out", f"{run_directory}-zip"),
            "... with a teacher": (*probe_command, data_directory, *teacher_arguments),
            "predict, 1": ("predict", run_directory, class_directory / "0.jpg"),
            "predict, all, CSV and sorting": ("predict", run_directory, data_directory, *sorting_arguments),
            "explain, 1 class of 6": ("explain", run_directory, class_directory, "--out", f"{run_directory}-heatmaps"),
            "evaluate": ("evaluate", run_directory, "--json"),
            "export": ("export", run_directory),
            "... with int8": ("export", run_directory, "--int8"),
        }
        print(f"{image_count:,} images, seconds")
        for name, arguments in commands.items():
            print(f"  {name:30} {time_nin_command(*arguments):5.1f}", flush=True)
        for method_name in ("predict", "unfamiliarity", "class_maps", "embed"):
            method_call = f"nin_keras.load('{run_directory}').{method_name}(glob.glob('{data_directory}/*/*.jpg'))"
            seconds, _ = time_python_command("-c", f"import glob, nin_keras; {method_call}")
            print(f"  load(run).{method_name:20} {seconds:5.1f}", flush=True)
