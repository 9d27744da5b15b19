"""Running a SavedModel in a graph session, as TF Serving does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.errors import NINError
from nin_keras.inference.classifier import TENSORFLOW_BATCH_PIXELS, Classifier
from nin_keras.inference.runtimes import METADATA_FILE, MissingMetadataError
from nin_keras.runs.migrations import migrate_model_metadata
from nin_keras.utils.files import open_record
from nin_keras.utils.processes import claim_backend
from nin_keras.utils.startup import import_keras_quietly

LARGE_OUTPUTS = {"class_maps", "embedding"}  # only the signature `explain` returns them


class GraphSession:
    """A SavedModel in a graph session, as TF Serving runs it. `tf.saved_model.load` would hide untracked variables."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        claim_backend()
        import_keras_quietly()
        import tensorflow as tf

        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads)
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self.session.graph.as_default():
            meta_graph = tf.compat.v1.saved_model.loader.load(self.session, ["serve"], str(path))
        self.signatures = meta_graph.signature_def

    def run_signature(self, signature_name: str, inputs: Any, *output_names: str) -> list[np.ndarray]:
        claim_backend()
        signature = self.signatures[signature_name]
        (input_info,) = signature.inputs.values()
        output_tensor_names = [signature.outputs[name].name for name in output_names]
        return self.session.run(output_tensor_names, {input_info.name: inputs})


def open_model(path: Path, threads: int | None = None) -> Classifier:
    """Open the SavedModel at `path` or, if `path` contains numbered versions, the newest one."""
    versions = [child for child in path.iterdir() if child.name.isdecimal() and (child / "saved_model.pb").is_file()]
    path = max(versions, key=lambda version: int(version.name), default=path)
    if not (path / "saved_model.pb").is_file():
        raise NINError(
            f"{path} is neither a run directory nor a SavedModel. If it is an export directory, pass one model in it."
        )
    metadata_path = path / "assets.extra" / METADATA_FILE
    if not metadata_path.is_file():
        raise MissingMetadataError(path)
    with open_record(metadata_path) as stored_metadata:
        metadata = migrate_model_metadata(stored_metadata, path)
    session = GraphSession(path, threads)

    def run_batch(batch: np.ndarray, output_names: Sequence[str]) -> list[np.ndarray]:
        signature_name = "explain" if LARGE_OUTPUTS & set(output_names) else "serving_default"
        return session.run_signature(signature_name, batch, *output_names)

    def run_encoded(file_contents: Sequence[bytes], output_names: Sequence[str]) -> list[np.ndarray]:
        return session.run_signature("encoded", file_contents, *output_names)

    return Classifier(metadata, run_batch, run_encoded=run_encoded, batch_pixels=TENSORFLOW_BATCH_PIXELS)
