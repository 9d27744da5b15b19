"""Check whether a batch size from 1 to 64 selects a slow kernel. Also run it with ONEDNN_MAX_CPU_ISA=AVX2."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import measure_median_seconds, time_nin_command, write_synthetic_jpegs

BATCH_SIZES = np.arange(1, 65)
MODEL_PATHS = ("model.keras", "export/savedmodel", "export/model.onnx", "export/model.tflite")


def print_batch_timings(name: str, process_batch: Callable[[np.ndarray], Any], images: np.ndarray) -> None:
    """Print the highest ratio of time per image to the best time per image, excluding the overhead of a call."""
    calls = [functools.partial(process_batch, images[:batch_size]) for batch_size in BATCH_SIZES]
    batch_ms = 1000 * np.array(measure_median_seconds(3, *calls))
    best_ms_per_image = (batch_ms / BATCH_SIZES).min()
    excess_ms = batch_ms - best_ms_per_image * BATCH_SIZES
    overhead_ms = max(0, excess_ms[:4].min())  # estimated from the four smallest batches
    ratios = (batch_ms - overhead_ms) / BATCH_SIZES / best_ms_per_image
    worst_batch_size = BATCH_SIZES[ratios.argmax()]
    print(
        f"  {name:20} one image {batch_ms[0]:6.1f} ms; overhead {overhead_ms:5.1f} ms; "
        f"best {best_ms_per_image:5.2f} ms per image; worst ratio {ratios.max():.2f}, at batch size {worst_batch_size}",
        flush=True,
    )


def train_on_images(network: Any, images: np.ndarray) -> None:
    network.train_on_batch(images, np.zeros(len(images)))


def measure_batch_sizes(temporary_directory: Path) -> None:
    """Time prediction in each runtime, and a training step, at each of `BATCH_SIZES`."""
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    import nin_keras
    from nin_keras.models.transfer import load_network

    for network_name, image_size, epoch_count in (("tiny", 32, 1), ("mobilenetv4", 224, 0)):
        data_directory = temporary_directory / f"images-{image_size}"
        run_directory = temporary_directory / network_name
        write_synthetic_jpegs(data_directory, 60, (image_size, image_size))
        time_nin_command("train", data_directory, "--out", run_directory, "--epochs", epoch_count)
        time_nin_command("export", run_directory)

        network = load_network(run_directory)
        network.compile("sgd", "sparse_categorical_crossentropy")
        images = np.random.default_rng(0).integers(0, 256, (BATCH_SIZES[-1], *network.input_shape[1:]), "uint8")
        classifiers = {model_path: nin_keras.load(run_directory / model_path) for model_path in MODEL_PATHS}
        print(f"{network_name} at {image_size} pixels")
        for model_path, classifier in classifiers.items():
            print_batch_timings(model_path, classifier.predict, images)
        print_batch_timings("train_on_batch", functools.partial(train_on_images, network), images)
