"""Opening any model for prediction."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.errors import NINError, check_choice
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.runtimes import onnx, saved_model, tflite
from nin_keras.runs.directory import ONNX_MODEL_FILE, is_run_directory, locate_model, resolve_model_path
from nin_keras.utils.console import log_message, quote_argument
from nin_keras.utils.processes import claim_backend
from nin_keras.utils.startup import import_keras_quietly

RUNTIMES = ("onnx", "keras")  # of a run directory
FILE_RUNTIMES = {".onnx": onnx, ".tflite": tflite}


def load(model: Any, threads: int | None = None, runtime: str | None = None) -> Classifier:
    """Open a run directory, a `.keras`, `.onnx` or `.tflite` file, a SavedModel, bundled weights or a Keras model.

    A file is run by its own runtime. ONNX and TFLite files need neither Keras nor TensorFlow.

    Args:
        model: Any of those.
        threads: The maximum number of threads that the runtime may use. Keras ignores it.
        runtime: For a run directory or bundled weights: `"onnx"`, which starts quickly and runs on the CPU, or
            `"keras"`, which can use a GPU. The default is `"onnx"` if the run has a `model.onnx`.

    >>> load("runs/photos").labels(["new.jpg"])
    ['red']
    """
    check_choice("runtime", runtime or "onnx", RUNTIMES)
    is_path = isinstance(model, str | os.PathLike)
    if is_path and is_run_directory(resolve_model_path(model)):
        return _open_run(locate_model(model), threads, runtime)
    if runtime:
        raise NINError("`runtime` applies only to a run directory or bundled weights. A file has its own runtime.")
    if not is_path:
        return model if isinstance(model, Classifier) else _open_in_keras(model)
    path = locate_model(model)
    if path.is_dir():
        return saved_model.open_model(path, threads)
    if path.suffix in FILE_RUNTIMES:
        return FILE_RUNTIMES[path.suffix].open_model(path, threads)
    if path.suffix != ".keras":
        raise NINError(
            f"{path} is not a model. Pass a run directory, a .keras, .onnx or .tflite file, or a SavedModel."
        )
    return _open_in_keras(path)


def class_maps(model: Any, images: Any) -> np.ndarray:
    """Return class maps of shape `(images, rows, columns, classes)`. The mean of each is that class's logit.

    Args:
        model: Anything that `load` opens.
        images: One image or many: paths, Pillow images, or arrays in 0-255.

    >>> class_maps("tiny-cifar10", "new.jpg").shape
    (1, 8, 8, 10)
    """
    return load(model).class_maps(images)


def _open_run(keras_path: Path, threads: int | None, runtime: str | None) -> Classifier:
    has_onnx = keras_path.with_name(ONNX_MODEL_FILE).is_file() and importlib.util.find_spec("onnxruntime")
    if runtime == "keras" or (runtime is None and not has_onnx):
        return _open_in_keras(keras_path)
    try:
        return onnx.open_run_model(keras_path, threads)
    except NINError as error:
        remedy = f"`nin train --resume --out {quote_argument(keras_path.parent)}` writes it again, on TensorFlow."
        if runtime:
            raise NINError(f"{error} {remedy}") from error
        log_message(f"Note: {error} Keras is used instead. {remedy}")
        return _open_in_keras(keras_path)


def _open_in_keras(model: Any) -> Classifier:
    claim_backend()
    import_keras_quietly()
    from nin_keras.inference.runtimes.keras import open_keras_model
    from nin_keras.models.transfer import load_network

    return open_keras_model(load_network(model) if isinstance(model, os.PathLike) else model)
