"""Writing TFLite files of built-in ops, with the labels in an appended zip archive, as mobile libraries expect."""

import copy
import functools
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.exporters.formats import ExportArtifact, ExportSource
from nin_keras.exporters.saved_model import write_endpoints
from nin_keras.exporters.tflite_metadata import LABELS_FILE, METADATA_ENTRY_NAME, build_standard_metadata
from nin_keras.inference.runtimes import METADATA_FILE


def list_artifacts(source: ExportSource) -> list[ExportArtifact]:
    float_writer = TFLiteWriter(source)

    @functools.cache
    def get_int8_writer() -> TFLiteWriter:
        return TFLiteWriter(source.quantize_kernels(max_level=127), "for_int8_tflite")

    artifacts = [ExportArtifact("model.tflite", "float32", float_writer.write_float32)]
    if {"class_maps", "unfamiliarity"} & set(source.metadata["outputs"]):
        write_all_outputs = functools.partial(float_writer.write_float32, signature_name="explain")
        artifacts.append(ExportArtifact("model_maps.tflite", "float32", write_all_outputs))
    return [
        *artifacts,
        ExportArtifact("model_float16.tflite", "float16", float_writer.write_float16),
        ExportArtifact("model_int8.tflite", "int8", lambda path: get_int8_writer().write_int8_candidates(path)),
        ExportArtifact(
            "model_micro.tflite",
            "int8",
            lambda path: get_int8_writer().write_micro_candidate(path),
            get_requirements=_read_micro_requirements,
            is_optional=True,
        ),
    ]


def _serialize_model(model: Any) -> bytes:
    """Return the flatbuffer of `model`, which is a `ModelT` of the TFLite schema."""
    import flatbuffers

    class AligningBuilder(flatbuffers.Builder):
        """Aligns weights to 16 bytes. The schema requires this, but its generated Python code does not do it."""

        def CreateNumpyVector(self, values: np.ndarray) -> int:
            if values.dtype == np.uint8:
                self.Prep(16, values.nbytes)
            return super().CreateNumpyVector(values)

    builder = AligningBuilder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _prepend_uint8_cast(model: Any) -> None:
    """Change the input of `model` from float32 to uint8, and give its signature the default name."""
    from ai_edge_litert import schema_py_generated as schema

    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    float_input = graph.tensors[graph.inputs[0]]
    uint8_input, cast, cast_code = copy.copy(float_input), schema.OperatorT(), schema.OperatorCodeT()
    uint8_input.type, uint8_input.name = schema.TensorType.UINT8, "serving_default_images:0"
    cast_code.builtinCode = cast_code.deprecatedBuiltinCode = schema.BuiltinOperator.CAST
    cast.opcodeIndex, cast.inputs, cast.outputs = len(model.operatorCodes), [len(graph.tensors)], graph.inputs
    graph.operators.insert(0, cast)
    graph.inputs = [len(graph.tensors)]
    graph.tensors.append(uint8_input)
    model.operatorCodes.append(cast_code)
    signature.signatureKey, signature.inputs[0].tensorIndex = "serving_default", graph.inputs[0]


def _read_micro_requirements(path: Path) -> dict[str, Any]:
    """Return the keys of `export.json` that an application needs to run the file at `path` on TFLite Micro."""
    from ai_edge_litert.tools import flatbuffer_utils

    from nin_keras.exporters import tflite_micro

    model: Any = flatbuffer_utils.convert_bytearray_to_object(path.read_bytes())
    graph = model.subgraphs[0]
    quantization = graph.tensors[graph.outputs[0]].quantization
    return {
        "working_memory": tflite_micro.estimate_arena_size(model),
        "operators": sorted(set(tflite_micro.list_operator_names(model))),
        "output_quantization": [float(quantization.scale[0]), int(quantization.zeroPoint[0])],
    }


class TFLiteWriter:
    """Converts a model through an intermediate SavedModel. A file converted from a concrete function has no weights.

    Args:
        source: The model to convert.
        saved_model_name: The name of the intermediate SavedModel in `source.directory`.
    """

    def __init__(self, source: ExportSource, saved_model_name: str = "for_tflite") -> None:
        import tensorflow as tf

        compute_outputs, output_name = source.create_function(batch_size=1), source.task.output_name

        def compute_main_output(images: Any) -> dict[str, Any]:
            return {output_name: compute_all_outputs(images)[output_name]}

        def compute_all_outputs(images: Any) -> dict[str, Any]:
            return compute_outputs(tf.cast(images, tf.float32))

        endpoints = {
            "serving_default": (compute_main_output, source.create_signature(batch_size=1)),
            "explain": (compute_all_outputs, source.create_signature(batch_size=1)),
            # After a cast, the converter would measure too wide a range for the pixels.
            "float_input": (compute_main_output, source.create_signature(batch_size=1, dtype="float32")),
        }
        self.source = source
        self.saved_model_path = source.directory / saved_model_name
        write_endpoints(endpoints, self.saved_model_path)

    def write_float32(self, path: Path, signature_name: str = "serving_default") -> None:
        model = self._convert_signature(signature_name)
        self._save_model(model, path, add_standard_metadata=signature_name != "explain")

    def write_float16(self, path: Path) -> None:
        import tensorflow as tf

        target_spec = tf.lite.TargetSpec(supported_types=[tf.float16])
        self._save_model(self._convert_signature(quantize=True, target_spec=target_spec), path)

    def write_int8_candidates(self, path: Path) -> Iterator[str | None]:
        """Write a file with int8 activations to `path`, then one with only int8 weights. Yield a note on each."""
        model = copy.deepcopy(self._int8_model)
        _prepend_uint8_cast(model)
        self._save_model(model, path)
        yield None
        self._save_model(self._convert_signature(quantize=True), path)
        yield "int8 weights, with activations and small layers in float"

    def write_micro_candidate(self, path: Path) -> Iterator[str | None]:
        """Write an integer-only file for TFLite Micro to `path`, and yield once, because there is no fallback."""
        from nin_keras.exporters import tflite_micro

        model = copy.deepcopy(self._int8_model)
        tflite_micro.remove_float_conversions(model)
        tflite_micro.validate_operators(model)
        for tensor in model.subgraphs[0].tensors:
            tensor.name = None  # the names are a tenth of a small file's size
        self._save_model(model, path)
        yield None

    @functools.cached_property
    def _int8_model(self) -> Any:
        """The int8 model, with a float input and output. Two files share it, since calibration is slow."""
        images = self.source.calibration_images.astype("float32")
        # Include both extremes, so that the input's quantization step is one gray level for any images.
        images[0].flat[[0, -1]] = 0, 255
        samples = [[image[None]] for image in images]
        return self._convert_signature("float_input", quantize=True, representative_dataset=lambda: iter(samples))

    def _convert_signature(
        self, signature_name: str = "serving_default", quantize: bool = False, **converter_options: Any
    ) -> Any:
        """Return `signature_name` as a TFLite `ModelT`. `converter_options` are attributes of `TFLiteConverter`."""
        import tensorflow as tf
        from ai_edge_litert.tools import flatbuffer_utils

        converter = tf.lite.TFLiteConverter.from_saved_model(
            str(self.saved_model_path), signature_keys=[signature_name]
        )
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
        for name, value in converter_options.items():
            setattr(converter, name, value)
        return flatbuffer_utils.convert_bytearray_to_object(converter.convert())

    def _save_model(self, model: Any, path: Path, add_standard_metadata: bool = True) -> None:
        """Write `model` to `path`, and append a zip archive with the labels and `nin_keras.json`."""
        from ai_edge_litert import schema_py_generated

        metadata = self.source.metadata
        if add_standard_metadata:
            entry = schema_py_generated.MetadataT()
            entry.name = METADATA_ENTRY_NAME
            entry.buffer = len(model.buffers)
            buffer = schema_py_generated.BufferT()
            buffer.data = list(build_standard_metadata(self.source.model.name, metadata))
            model.metadata.append(entry)
            model.buffers.append(buffer)
        path.write_bytes(_serialize_model(model))
        with zipfile.ZipFile(path, "a") as archive:
            labels_text = "".join(" ".join(name.splitlines()) + "\n" for name in metadata["class_names"])
            archive.writestr(LABELS_FILE, labels_text.encode(errors="replace"))
            archive.writestr(METADATA_FILE, json.dumps(metadata))
