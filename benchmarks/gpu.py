"""Run the GPU benchmarks: KERAS_BACKEND=jax python benchmarks/gpu.py CIFAR10 CIFAR100 [--only PART...]

Each dataset is any DATA argument of `nin train`.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np

PAPER_ACCURACY = 0.9119
MAX_SECONDS_FOR_EXTRA_SEEDS = 60
DRY_RUN_ARGUMENTS = ("--width", 0.1, "--pretrain-epochs", 0, "--image-size", 16)


class TrainingConfig(NamedTuple):
    dataset_index: int  # 0 for CIFAR-10, 1 for CIFAR-100
    epoch_count: int
    arguments: tuple[str, ...]  # the other arguments of `nin train`


TRAINING_CONFIGS = {
    "cifar-fast": TrainingConfig(0, 10, ("--preset", "cifar", "--flip")),
    "cifar-cifar10": TrainingConfig(0, 200, ("--preset", "cifar", "--recipe", "best", "--flip")),
    "base-cifar10": TrainingConfig(0, 100, ("--preset", "base", "--recipe", "best", "--flip")),
    "large-cifar10": TrainingConfig(0, 130, ("--preset", "large", "--recipe", "best", "--flip")),
    "large-cifar100": TrainingConfig(1, 130, ("--preset", "large", "--recipe", "best", "--flip")),
    "paper": TrainingConfig(0, 260, ("--recipe", "paper")),
}
PART_NAMES = ["epoch", "time-to-accuracy", *TRAINING_CONFIGS]


@dataclass(frozen=True)
class BenchmarkOptions:
    data_sources: list[Any]
    output_directory: Path
    is_dry_run: bool


def convert_to_npz(data_source: Any, path: Path) -> Path:
    """Write the training and test splits of `data_source` to `path`, in the format that the baselines read."""
    from nin_keras.data.sources import load_data

    dataset = load_data(data_source)
    arrays: dict[str, Any] = {"class_names": dataset.class_names}
    for split in ("train", "test"):
        sample_indices = dataset.splits[split]
        arrays[f"x_{split}"] = dataset.images.read(sample_indices)
        arrays[f"y_{split}"] = dataset.labels[sample_indices]
    np.savez(path, **arrays)
    return path


def train_and_average(options: BenchmarkOptions, run_name: str, *arguments: Any) -> tuple[common.TrainingResult, int]:
    """Return the mean result and the seed count: 3 if a run takes under `MAX_SECONDS_FOR_EXTRA_SEEDS`, else 1."""
    if options.is_dry_run:
        arguments += DRY_RUN_ARGUMENTS
    results = [common.run_nin_training(options.output_directory / run_name, *arguments)]
    if results[0].command_seconds < MAX_SECONDS_FOR_EXTRA_SEEDS and not options.is_dry_run:
        for seed in (1, 2):
            run_directory = options.output_directory / f"{run_name}-seed{seed}"
            results.append(common.run_nin_training(run_directory, *arguments, "--seed", seed))
    means: dict[str, Any] = {
        field_name: statistics.mean(getattr(result, field_name) for result in results)
        for field_name in vars(results[0])
    }
    return common.TrainingResult(**means), len(results)


def measure_epoch_time(options: BenchmarkOptions, temporary_directory: Path) -> None:
    """Compare the epoch time of the `cifar` preset with stock Keras and `torch.compile`."""
    data_path = convert_to_npz(options.data_sources[0], temporary_directory / "data.npz")
    batch_size, epoch_count = 16 if options.is_dry_run else 512, 6
    # Hard example mining is disabled, so that every epoch has all samples, as in the baselines.
    arguments = ("--preset", "cifar", "--flip", "--epochs", epoch_count, "--skip-easy", 0, "--batch-size", batch_size)
    result = common.run_nin_training(options.output_directory / "epoch", data_path, *arguments)
    print(f"cifar, batch size {batch_size}, median of {epoch_count - 1} epochs after the first")
    print(common.format_training_result("nin train", result))
    for name, script_name in (("stock Keras", "stock_keras.py"), ("torch.compile", "stock_torch.py")):
        baseline = common.run_baseline_training(script_name, data_path, "cifar", batch_size, epoch_count)
        speedup = result.images_per_second / baseline.images_per_second
        print(f"{common.format_training_result(name, baseline)}: nin train is {speedup:.2f}× as fast")


def measure_time_to_accuracy(options: BenchmarkOptions, preset: str) -> None:
    """Train `preset` for an increasing number of epochs, until it reaches `PAPER_ACCURACY`."""
    epoch_counts = [1] if options.is_dry_run else range(4, 21)
    for epoch_count in epoch_counts:
        arguments = (options.data_sources[0], "--preset", preset, "--flip", "--pretrain-epochs", 0)
        result, run_count = train_and_average(options, f"{preset}-{epoch_count}", *arguments, "--epochs", epoch_count)
        if result.accuracy >= PAPER_ACCURACY:
            break
    steady_state_seconds = epoch_count * result.epoch_seconds
    print(
        f"{preset}: {result.accuracy:.2%} in {steady_state_seconds:.1f} s of steady state, "
        f"{result.compile_seconds:.1f} s compilation, {result.command_seconds:.0f} s whole command ({run_count} runs)"
    )


def measure_final_accuracy(options: BenchmarkOptions, name: str, config: TrainingConfig) -> None:
    data_source = options.data_sources[config.dataset_index]
    epoch_count = 1 if options.is_dry_run else config.epoch_count
    result, run_count = train_and_average(options, name, data_source, *config.arguments, "--epochs", epoch_count)
    print(f"{common.format_training_result(name, result)}: {result.accuracy:.2%} ({run_count} runs)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", default=["cifar10", "cifar100"], help="CIFAR-10, then CIFAR-100")
    parser.add_argument("--only", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to run")
    parser.add_argument("--out", type=Path, help="the output directory of the runs; the default is a temporary one")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="a dry run on 32 synthetic images, which checks the script on a CPU and gives no valid measurements",
    )
    arguments = parser.parse_args()
    common.print_system_info()
    with tempfile.TemporaryDirectory() as temporary_name:
        temporary_directory = Path(temporary_name)
        data_sources = arguments.data
        if arguments.rehearse:
            data_sources = [common.write_synthetic_npz(temporary_directory / "synthetic.npz", 32)] * 2
        options = BenchmarkOptions(data_sources, arguments.out or temporary_directory, arguments.rehearse)
        if "epoch" in arguments.only:
            measure_epoch_time(options, temporary_directory)
        if "time-to-accuracy" in arguments.only:
            for preset in ("sprint", "cifar", "base"):
                measure_time_to_accuracy(options, preset)
        for name, config in TRAINING_CONFIGS.items():
            if name in arguments.only:
                measure_final_accuracy(options, name, config)


if __name__ == "__main__":
    main()
