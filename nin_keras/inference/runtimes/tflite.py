"""Running a TFLite file with LiteRT."""

import json
import os
import threading
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.inference.classifier import Classifier
from nin_keras.inference.runtimes import METADATA_FILE, MissingMetadataError
from nin_keras.runs.migrations import migrate_model_metadata
from nin_keras.utils.processes import PerProcess

INT8_PIXEL_OFFSET = 128  # a file with int8 input takes each pixel minus this


def open_model(path: Path, threads: int | None = None) -> Classifier:
    try:
        with zipfile.ZipFile(path) as archive:
            metadata = migrate_model_metadata(json.loads(archive.read(METADATA_FILE)), path)
    except (zipfile.BadZipFile, KeyError) as error:
        raise MissingMetadataError(path) from error
    from ai_edge_litert.interpreter import Interpreter

    content = path.read_bytes()

    def create_interpreter() -> tuple[Any, Any]:
        interpreter = Interpreter(model_content=content, num_threads=threads or min(4, os.cpu_count() or 1))
        interpreter.allocate_tensors()
        return interpreter, threading.Lock()

    interpreters = PerProcess(create_interpreter)
    interpreter, _ = interpreters.get_runtime()
    (input_details,) = interpreter.get_input_details()
    output_details = interpreter.get_signature_runner().get_output_details()

    def run_batch(batch: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        (interpreter, lock), image_outputs = interpreters.get_runtime(), []
        if input_details["dtype"] == np.int8:
            batch = (batch - np.int16(INT8_PIXEL_OFFSET)).astype("int8")
        with lock:
            for image in batch:
                interpreter.set_tensor(input_details["index"], image[None])
                interpreter.invoke()
                image_outputs.append([interpreter.get_tensor(output_details[name]["index"]) for name in names])
        outputs = map(np.concatenate, zip(*image_outputs, strict=True))
        return [_dequantize(values, output_details[name]) for name, values in zip(names, outputs, strict=True)]

    reason = f"{path.name} gives {metadata['outputs'][0]} only. Use model_maps.tflite for more."
    return Classifier(metadata, run_batch, dict.fromkeys(metadata["outputs"] - output_details.keys(), reason))


def _dequantize(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    if values.dtype != np.int8:
        return values
    scale, zero_point = details["quantization"]
    return (values.astype("float32") - zero_point) * scale
