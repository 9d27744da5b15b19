"""Running an ONNX file with ONNX Runtime, on the CPU."""

import json
from pathlib import Path

from nin_keras.errors import NINError
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.runtimes import MissingMetadataError
from nin_keras.runs.directory import KERAS_MODEL_FILE, ONNX_MODEL_FILE
from nin_keras.runs.migrations import migrate_model_metadata
from nin_keras.utils.files import compute_file_digest
from nin_keras.utils.processes import PerProcess

METADATA_KEY = "nin_keras"
SOURCE_DIGEST_KEY = "nin_keras_source"  # in a run's `model.onnx`: the digest of the `model.keras` that it came from


def open_model(path: Path, threads: int | None = None, source_digest: str | None = None) -> Classifier:
    """Open the file at `path`. With `source_digest`, it must be converted from a `.keras` file with that digest."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    content = path.read_bytes()  # a forked process creates its own session, when the file may be gone
    try:
        sessions = PerProcess(
            lambda: onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        )
    except Exception as error:  # its exception types share no narrower base class
        raise NINError(f"{path} is not a complete ONNX model: {str(error).rstrip('.')}.") from error
    session = sessions.get_runtime()
    properties = session.get_modelmeta().custom_metadata_map
    if source_digest and properties.get(SOURCE_DIGEST_KEY) != source_digest:
        raise NINError(f"{path} was converted from another {KERAS_MODEL_FILE}.")
    if METADATA_KEY not in properties:
        raise MissingMetadataError(path)
    metadata = migrate_model_metadata(json.loads(properties[METADATA_KEY]), path)
    omitted_outputs = set(metadata["outputs"]) - {output.name for output in session.get_outputs()}
    reasons = {
        name: f"{path.name} has no {name}, which quantization would distort. Use model.onnx."
        for name in omitted_outputs
    }
    return Classifier(metadata, lambda batch, names: sessions.get_runtime().run(names, {"images": batch}), reasons)


def open_run_model(keras_path: Path, threads: int | None = None) -> Classifier:
    """Open the ONNX file that training wrote beside `keras_path`."""
    path = keras_path.with_name(ONNX_MODEL_FILE)
    if not path.is_file():
        raise NINError(f"{path} does not exist.")
    return open_model(path, threads, compute_file_digest(keras_path))
