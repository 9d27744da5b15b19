"""Utilities of the benchmarks: timing functions and commands, and generating synthetic data."""

import csv
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

# The environment of every child process. Importing `nin_keras` sets variables that a baseline must not inherit, so
# import this module first.
CHILD_ENVIRONMENT = dict(os.environ)
# The allocator settings of the `nin` command. PyTorch gets them too, since it is up to 1.6 times slower without them.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TOP_PAD_": str(512 << 20)}
BENCHMARK_DIRECTORY = Path(__file__).parent
REPORTED_PACKAGES = ("keras", "tensorflow", "jax", "torch", "onnxruntime", "ai-edge-litert", "pillow")


@dataclass(frozen=True)
class TrainingResult:
    """The timings and the accuracy of one training command.

    Args:
        command_seconds: The time from the start of the process to its exit.
        training_seconds: The sum of the epoch times of all stages.
        epoch_seconds: The steady-state epoch time: the median of the final stage's epochs after the first.
        compile_seconds: The time by which the final stage's first epoch exceeds `epoch_seconds`.
        images_per_second: The steady-state throughput.
        accuracy: The accuracy on the held-out split.
        epoch_count: The number of epochs in the final stage.
    """

    command_seconds: float
    training_seconds: float
    epoch_seconds: float
    compile_seconds: float
    images_per_second: float
    accuracy: float
    epoch_count: int


def read_cpu_info() -> str:
    """Return the content of `/proc/cpuinfo`, or an empty string on a system without that file."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def print_system_info() -> None:
    name_match = re.search(r"model name\s*: (.*)", read_cpu_info())
    cpu_name = name_match[1] if name_match else platform.processor()
    packages = [package for name in REPORTED_PACKAGES for package in distributions(name=name)]
    versions = ", ".join(f"{package.name} {package.version}" for package in packages)
    print(f"{cpu_name}, {os.cpu_count()} cores; {versions}")


def time_python_command(*arguments: Any, executable: str = sys.executable, **variables: str) -> tuple[float, str]:
    """Run `executable` with `arguments` and environment `variables`, and return its seconds and standard output."""
    command = [executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, env=CHILD_ENVIRONMENT | variables, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start_time, process.stdout


def time_nin_command(*arguments: Any) -> float:
    """Run `nin` with `arguments`, and return its wall time in seconds."""
    seconds, _ = time_python_command("-m", "nin_keras", *arguments)
    return seconds


def measure_median_seconds(repeat_count: int, *functions: Callable[[], Any]) -> list[float]:
    """Return the median time of each function over `repeat_count` calls, after one warm-up call.

    The calls are interleaved, so that background load affects all `functions` equally.
    """
    durations_by_function: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count + 1):
        for function, durations in zip(functions, durations_by_function, strict=True):
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
    return [statistics.median(durations[1:]) for durations in durations_by_function]


def summarize_training(command_seconds: float, history: list[dict[str, Any]], accuracy: float) -> TrainingResult:
    """Compute a `TrainingResult` from `history`, which has one row per epoch. A baseline's rows have no `stage`."""
    final_stage = [row for row in history if row.get("stage", "fine-tune") == "fine-tune"]
    first_epoch = final_stage[0]
    steady_state_epochs = final_stage[1:] or final_stage
    epoch_seconds = statistics.median(float(row["seconds"]) for row in steady_state_epochs)
    return TrainingResult(
        command_seconds=command_seconds,
        training_seconds=sum(float(row["seconds"]) for row in history),
        epoch_seconds=epoch_seconds,
        compile_seconds=float(first_epoch["seconds"]) - epoch_seconds,
        images_per_second=float(first_epoch["images"]) / epoch_seconds,
        accuracy=accuracy,
        epoch_count=len(final_stage),
    )


def run_nin_training(run_directory: Path, *arguments: Any) -> TrainingResult:
    """Run `nin train` with `arguments`, writing to `run_directory`."""
    command_seconds = time_nin_command("train", *arguments, "--out", run_directory)
    record = json.loads((run_directory / "run.json").read_text())
    accuracy = record["scores"][record["held_out"]]["accuracy"]
    with (run_directory / "history.csv").open() as history_file:
        history = list(csv.DictReader(history_file))
    return summarize_training(command_seconds, history, accuracy)


def serialize_blocks(preset: str) -> str:
    """Return the blocks of `preset` as JSON, from which a baseline builds the same network."""
    from nin_keras.config.presets import PRESETS

    return json.dumps([asdict(block) for block in PRESETS[preset].blocks])


def run_baseline_training(script_name: str, data_path: Path, preset: str, *arguments: Any) -> TrainingResult:
    """Run `stock_keras.py` or `stock_torch.py`. The second uses the interpreter in `TORCH_PYTHON`, if that is set."""
    torch_options = {"executable": os.environ.get("TORCH_PYTHON", sys.executable), **ALLOCATOR_VARIABLES}
    options = torch_options if "torch" in script_name else {}
    command_seconds, output = time_python_command(
        BENCHMARK_DIRECTORY / script_name, data_path, serialize_blocks(preset), *arguments, **options
    )
    history = json.loads(output.splitlines()[-1])
    return summarize_training(command_seconds, history, history[-1]["accuracy"])


def format_training_result(name: str, result: TrainingResult) -> str:
    return (
        f"  {name:14} {result.images_per_second:7,.0f} images/s, {result.epoch_seconds:.2f} s per epoch, "
        f"{result.compile_seconds:.1f} s compilation, {result.command_seconds:.1f} s whole command"
    )


def write_synthetic_npz(path: Path, training_count: int, class_count: int = 10) -> Path:
    """Write `training_count` training and 100 test images of 32×32 noise, whose brightness depends on the class."""
    test_count = 100
    labels = np.arange(training_count + test_count) % class_count
    noise = np.random.default_rng(0).integers(0, 128, (len(labels), 32, 32, 3))
    brightness = labels * 127 // class_count
    images = (noise + brightness[:, None, None, None]).astype("uint8")
    x_test, x_train = np.split(images, [test_count])
    y_test, y_train = np.split(labels, [test_count])
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def write_synthetic_jpegs(
    directory: Path, image_count: int, size: tuple[int, int], class_count: int = 2, noise_amplitude: int = 0
) -> Path:
    """Write smooth random images of `size`, as `(width, height)`, to `directory/CLASS_INDEX/IMAGE_INDEX.jpg`.

    Their brightness depends on the class. A higher `noise_amplitude` makes the files larger.
    """
    width, height = size
    generator = np.random.default_rng(0)
    noise = generator.integers(0, noise_amplitude + 1, (height, width, 3), dtype="uint8")
    for image_index in range(image_count):
        class_index = image_index % class_count
        class_directory = directory / str(class_index)
        class_directory.mkdir(parents=True, exist_ok=True)
        brightness = np.uint8(class_index * 120 // class_count)
        thumbnail = generator.integers(0, 100, (6, 8, 3), dtype="uint8") + brightness
        pixels = np.asarray(Image.fromarray(thumbnail).resize(size, Image.Resampling.BICUBIC)) + noise
        Image.fromarray(pixels).save(class_directory / f"{image_index}.jpg", quality=90)
    return directory
