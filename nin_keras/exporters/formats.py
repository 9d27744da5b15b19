"""The export formats. A new one is a writer module here, a runtime in `inference/runtimes`, and a table entry.

A writer module has `list_artifacts(source)`, and imports its converter only when a file is written.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.runs.records import ModelMetadata
from nin_keras.tasks import get_task
from nin_keras.tasks.base import Task


@dataclass(frozen=True)
class ExportSource:
    """The model to export, on the TensorFlow backend.

    Args:
        model: The result of `build_inference_model`.
        metadata: The model's metadata.
        calibration_images: uint8 images that set the int8 ranges.
        directory: Where the files, and any intermediate ones, are written.
        keras_path: The file that the model was loaded from, if there is one.
    """

    model: Any
    metadata: ModelMetadata
    calibration_images: np.ndarray
    directory: Path
    keras_path: Path | None = None

    @property
    def task(self) -> Task:
        return get_task(self.metadata["task"], self.metadata["thresholds"])

    def compute_outputs(self, images: Any) -> dict[str, Any]:
        """Return the model's outputs for uint8 images, inside a graph."""
        import tensorflow as tf

        return self.model(tf.cast(images, tf.float32), training=False)

    def create_signature(self, batch_size: int | None = None, dtype: str = "uint8") -> list[Any]:
        import tensorflow as tf

        return [tf.TensorSpec((batch_size, *self.metadata["input_shape"]), dtype, name="images")]

    def create_function(self, batch_size: int | None = None) -> Any:
        """Return the model as a `tf.function` of float32 images, so that several signatures trace it only once.

        The weights are constants. With variables, a server that uses oneDNN is very slow on a single image: see
        `layers/onednn.py`.
        """
        import keras
        import tensorflow as tf

        weight_values = [(variable, variable.numpy()) for variable in self.model.weights]

        @tf.function(input_signature=self.create_signature(batch_size, "float32"), autograph=False)
        def compute_outputs(images: Any) -> dict[str, Any]:
            with keras.StatelessScope(weight_values, initialize_variables=False):
                return self.model(images, training=False)

        return compute_outputs

    def quantize_kernels(self, max_level: int) -> "ExportSource":
        """Return a copy whose kernels are already rounded to the integer levels from `-max_level` to `max_level`."""
        return replace(self, model=self._quantizer.build_quantized_model(max_level))

    @functools.cached_property
    def _quantizer(self) -> Any:
        from nin_keras.exporters.quantization.gptq import GPTQQuantizer

        return GPTQQuantizer(self.model, self.calibration_images)


@dataclass(frozen=True)
class ExportArtifact:
    """One file or directory to write.

    Args:
        name: Its name in the export directory.
        precision: `"float32"`, `"float16"` or `"int8"`.
        write: Writes it to a path. For int8 this is a generator: each step writes a more conservative candidate, and
            yields a note on what it gave up, until verification accepts one.
        get_requirements: Returns further keys for its entry in `export.json`.
        is_optional: Whether the other files are still written if this one fails.
    """

    name: str
    precision: str
    write: Callable[[Path], Iterator[str | None] | None]
    get_requirements: Callable[[Path], Any] = lambda _: {}
    is_optional: bool = False


@dataclass(frozen=True)
class ExportFormat:
    """A value of `--format`.

    Args:
        module_name: Its writer module.
        suffix: The suffix of its files, or None for a directory of versions.
        extra_precisions: The precisions that it has beside float32.
        auxiliary_files: The clients and configuration files that are copied beside it.
    """

    module_name: str
    suffix: str | None
    extra_precisions: tuple[str, ...]
    auxiliary_files: tuple[str, ...]

    def list_artifacts(self, source: ExportSource) -> list[ExportArtifact]:
        return importlib.import_module(f"{__package__}.{self.module_name}").list_artifacts(source)


EXPORT_FORMATS = {
    "savedmodel": ExportFormat(
        "saved_model",
        None,
        (),
        ("rest_client.py", "grpc_client.py", "client_common.py", "Dockerfile", "models.config", "batching.config"),
    ),
    "tflite": ExportFormat(
        "tflite", ".tflite", ("float16", "int8"), ("tflite_client.py", "client_common.py", "image_rule.py")
    ),
    "onnx": ExportFormat(
        "onnx",
        ".onnx",
        ("int8",),
        ("onnx_client.py", "client_common.py", "image_rule.py", "index.html", "nin.js", "package.json"),
    ),
}
