"""The speed of `nin train` on the CPU."""

from pathlib import Path

from common import (
    format_training_result,
    measure_median_seconds,
    run_baseline_training,
    run_nin_training,
    write_synthetic_npz,
)

BATCH_SIZE, EPOCH_COUNT = 128, 4  # of the throughput comparisons
THROUGHPUT_ARGUMENTS = ("--epochs", EPOCH_COUNT, "--batch-size", BATCH_SIZE, "--flip", "--pretrain-epochs", 0)
TARGET_ACCURACY = 0.88
BASELINE_TIMEOUT_FACTOR = 20  # the baseline's timeout, as a multiple of the time of `nin train`
FLOPS_PER_MULTIPLY_ADD = 6  # two each for the forward pass, the input gradient and the kernel gradient
MATRIX_SIZE = 2048
TRAINING_COUNTS_BY_PRESET = {"micro": 5120, "tiny": 3072, "sprint": 2560, "base": 1024, "cifar": 768, "large": 256}


def print_throughput_heading(preset: str) -> None:
    print(f"{preset}, batch size {BATCH_SIZE}, median of {EPOCH_COUNT - 1} epochs after the first")


def measure_throughput(temporary_directory: Path) -> None:
    """Compare images per second with stock Keras, for the same network and batch size. Only `nin train` augments."""
    variants = {"nin train": (), "... in float32": ("--precision", "float32")}
    for preset, training_count in (("tiny", 5120), ("cifar", 1024)):
        data_path = write_synthetic_npz(temporary_directory / f"{preset}.npz", training_count)
        baseline = run_baseline_training("stock_keras.py", data_path, preset, BATCH_SIZE, EPOCH_COUNT)
        print_throughput_heading(preset)
        print(format_training_result("stock Keras", baseline))
        for variant_index, (name, arguments) in enumerate(variants.items()):
            run_directory = temporary_directory / f"{preset}-{variant_index}"
            result = run_nin_training(run_directory, data_path, "--preset", preset, *THROUGHPUT_ARGUMENTS, *arguments)
            speedup = result.images_per_second / baseline.images_per_second
            print(f"{format_training_result(name, result)}: {speedup:.2f}×")


def compare_with_torch(temporary_directory: Path) -> None:
    """Compare images per second with PyTorch and SGD, in the same precision. `TORCH_PYTHON` sets its interpreter."""
    from nin_keras import Run
    from nin_keras.config.presets import PRESETS

    for preset in ("tiny", "sprint", "cifar"):
        data_path = write_synthetic_npz(temporary_directory / f"{preset}.npz", TRAINING_COUNTS_BY_PRESET[preset])
        run_directory = temporary_directory / preset
        result = run_nin_training(run_directory, data_path, "--preset", preset, *THROUGHPUT_ARGUMENTS)
        precision = Run.open(run_directory).settings.precision
        print_throughput_heading(f"{preset} in {precision}")
        print(format_training_result("nin train", result))
        flags = {"--float32": precision == "float32", "--edge-filters": PRESETS[preset].has_edge_filters}
        options = [flag for flag, is_set in flags.items() if is_set]
        for mode in ("eager", "compiled"):
            arguments = BATCH_SIZE, EPOCH_COUNT, mode, *options
            baseline = run_baseline_training("stock_torch.py", data_path, preset, *arguments)
            speedup = result.images_per_second / baseline.images_per_second
            print(f"{format_training_result(mode, baseline)}: nin train is {speedup:.2f}× as fast", flush=True)


def measure_fraction_of_peak(temporary_directory: Path) -> None:
    """Print each preset's training FLOP/s as a fraction of the FLOP/s of a bfloat16 matrix product."""
    from nin_keras import Run
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    import tensorflow as tf

    matrix = tf.cast(tf.random.normal((MATRIX_SIZE, MATRIX_SIZE)), tf.bfloat16)
    (product_seconds,) = measure_median_seconds(20, lambda: tf.matmul(matrix, matrix))
    peak_flop_rate = 2 * MATRIX_SIZE**3 / product_seconds
    print(f"The peak, for a bfloat16 matrix product, is {peak_flop_rate / 1e9:.0f} GFLOP/s")
    arguments = ("--epochs", 2, "--batch-size", 256, "--pretrain-epochs", 0, "--calibration-fraction", 0)
    for preset, training_count in TRAINING_COUNTS_BY_PRESET.items():
        data_path = write_synthetic_npz(temporary_directory / "data.npz", training_count)
        run_directory = temporary_directory / preset
        result = run_nin_training(run_directory, data_path, "--preset", preset, *arguments)
        flops_per_image = FLOPS_PER_MULTIPLY_ADD * Run.open(run_directory).record["multiply_adds"]
        fraction_of_peak = flops_per_image * result.images_per_second / peak_flop_rate
        print(f"  {preset:7} {result.images_per_second:6,.0f} images/s, {fraction_of_peak:.0%} of the peak", flush=True)


def measure_time_to_accuracy(temporary_directory: Path) -> None:
    """Compare the time to `TARGET_ACCURACY` on the built-in sample with the paper's network, batch norm and SGD."""
    from nin_keras.data.sources import SAMPLE_FILE

    for epoch_count in range(1, 9):
        nin_result = run_nin_training(temporary_directory / f"sample-{epoch_count}", "--epochs", epoch_count)
        if nin_result.accuracy >= TARGET_ACCURACY:
            break
    batch_size, max_epoch_count = 32, 200
    timeout_seconds = BASELINE_TIMEOUT_FACTOR * nin_result.command_seconds
    baseline = run_baseline_training(
        "stock_keras.py", SAMPLE_FILE, "cifar", batch_size, max_epoch_count, TARGET_ACCURACY, timeout_seconds
    )
    for name, result in (("nin train", nin_result), ("stock Keras", baseline)):
        print(
            f"  {name:12} {result.accuracy:.2%} after {result.epoch_count} epochs: "
            f"{result.training_seconds:.1f} s training, {result.command_seconds:.1f} s whole command"
        )
    qualifier = "" if baseline.accuracy >= TARGET_ACCURACY else "more than "
    training_speedup = baseline.training_seconds / nin_result.training_seconds
    command_speedup = baseline.command_seconds / nin_result.command_seconds
    print(
        f"  speedup, from one run each: {qualifier}{training_speedup:.1f}× in training, "
        f"{qualifier}{command_speedup:.1f}× for the whole command"
    )
