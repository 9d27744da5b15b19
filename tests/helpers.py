"""Small data and models for the tests."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

ROOT = Path(__file__).parents[1]
CLASS_NAMES = ["blue", "green", "red"]
TWO_BLOCKS = [((8, 8), 3, "max"), ((8,), 3)]
FAST_SETTINGS = {"blocks": TWO_BLOCKS, "epochs": 2, "pretrain_epochs": 0, "batch_size": 16, "verbose": False}
# The transpose that a camera has applied to an upright image, by EXIF orientation.
STORED_TRANSPOSES = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORED_TRANSPOSES |= {7: "TRANSVERSE", 8: "ROTATE_270"}
ONEDNN_ON_AVX2 = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}


def make_square_images(count, size=16, seed=0):
    """Return noise images with a square whose color is the class, and their labels."""
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, 90, (count, size, size, 3), dtype="uint8"), np.arange(count) % 3
    for image, label in zip(x, y, strict=True):
        top, left = rng.integers(0, size // 2, 2)
        image[top : top + size // 2, left : left + size // 2, 2 - label] = 240
    return x, y


def write_image_directory(image_directory, x, y, names=CLASS_NAMES):
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (image_directory / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(image_directory / names[label] / f"{index}.png")
    return image_directory


def make_smooth_image(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype="uint8")
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def save_with_orientation(image, path, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "camera", orientation
    exif.endian = "<" if orientation % 2 else ">"
    stored = image.transpose(Image.Transpose[STORED_TRANSPOSES[orientation]]) if orientation > 1 else image
    stored.save(path, exif=exif.tobytes(), **options)
    return path


def randomize_weights(model, seed=0):
    """Give biases, scales and batch-norm statistics random values, so that a bug cannot hide behind 0 or 1."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) == 1:
            positive = weight.name in ("gamma", "moving_variance")
            weight.assign(rng.uniform(0.8, 1.3, weight.shape) if positive else rng.normal(0, 0.1, weight.shape))
    return model


def run_python(*arguments, cwd=None, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result


def find_reference_convolutions(onednn_log):
    """Return the forward convolutions that ran on oneDNN's unoptimized kernel."""
    convolutions = [line for line in onednn_log.splitlines() if "exec,cpu,convolution," in line]
    assert convolutions, "oneDNN ran no convolution"
    return [line for line in convolutions if ",ref:any,forward" in line]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def load_weights(run):
    from nin_keras.models.transfer import load_network

    return load_network(run).get_weights()


def are_weights_equal(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def find_free_port():
    import socket

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def convert_to_onnx(model, data, directory):
    """Write `model.onnx` to `directory` without a child process, which is faster, and return the log."""
    from nin_keras.exporters import worker
    from nin_keras.exporters.exporting import ExportJob

    model.save(directory / "model.keras")
    job = ExportJob(directory / "model.keras", None, data, ["onnx"], [], directory, directory / "out")
    log_lines = []
    worker.convert_and_verify(job, log_lines.append)
    return "\n".join(log_lines)
