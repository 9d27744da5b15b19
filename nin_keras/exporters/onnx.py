"""Writing ONNX files through tf2onnx."""

import functools
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.errors import NINError
from nin_keras.exporters.formats import ExportArtifact, ExportSource
from nin_keras.images.decoding import convert_channels, generate_smooth_noise
from nin_keras.inference.runtimes.onnx import METADATA_KEY, SOURCE_DIGEST_KEY, open_model, open_run_model
from nin_keras.runs.directory import ONNX_MODEL_FILE
from nin_keras.utils.arrays import count_images_within
from nin_keras.utils.console import log_message
from nin_keras.utils.files import compute_file_digest, write_atomically

OPSET = 17
# An activation's int8 range is the mean of its ranges over batches of this many pixels, which clips rare outliers.
CALIBRATION_BATCH_PIXELS = 4 * 224**2
MAX_SENSITIVITY_IMAGES = 128
RUN_MODEL_TOLERANCE = 1e-4
WEIGHTED_OP_TYPES = ("Conv", "MatMul", "Gemm")


def list_artifacts(source: ExportSource) -> list[ExportArtifact]:
    return [
        ExportArtifact("model.onnx", "float32", functools.partial(_copy_or_write_model, source)),
        ExportArtifact("model_int8.onnx", "int8", functools.partial(write_int8_candidates, source)),
    ]


def _copy_or_write_model(source: ExportSource, path: Path) -> None:
    """Copy the file that training converted, if it is still current. It is verified like a new one."""
    with suppress(NINError):
        if source.keras_path and open_run_model(source.keras_path).facts == json.loads(json.dumps(source.metadata)):
            shutil.copyfile(source.keras_path.with_name(ONNX_MODEL_FILE), path)
            return
    write_model(source, path)


def write_model(source: ExportSource, path: Path, source_digest: str | None = None) -> None:
    """Write `source` to `path` as a float32 ONNX file, with its metadata and any `source_digest` as properties."""
    import onnx
    import tensorflow as tf
    import tf2onnx

    function = tf.function(lambda images: source.compute_outputs(images), autograph=False)
    proto, _ = tf2onnx.convert.from_function(function, source.create_signature(), opset=OPSET)
    _replace_erfc(proto.graph)
    for value_info in (*proto.graph.input, *proto.graph.output):
        value_info.type.tensor_type.shape.dim[0].dim_param = "batch"
    proto.graph.output.sort(key=lambda output: source.metadata["outputs"].index(output.name))
    properties = {METADATA_KEY: json.dumps(source.metadata)}
    if source_digest:
        properties[SOURCE_DIGEST_KEY] = source_digest
    onnx.helper.set_model_props(proto, properties)
    onnx.save(proto, path)


def write_run_model(network: Any, keras_path: Path) -> bool:
    """Convert `network` to the `model.onnx` beside its `keras_path`, and return whether that succeeded.

    The conversion needs the TensorFlow backend. If it fails, or its outputs differ from Keras's, no file is written.
    """
    import keras

    from nin_keras.models.folding import build_inference_model

    path = keras_path.with_name(ONNX_MODEL_FILE)
    path.unlink(missing_ok=True)
    if keras.backend.backend() != "tensorflow":
        return False
    model, metadata = build_inference_model(network)
    height, width, channel_count = metadata["input_shape"]
    images = convert_channels(generate_smooth_noise(2, (height, width)), channel_count)
    source = ExportSource(model, metadata, images, path.parent)
    try:
        with write_atomically(path) as temporary_path:
            write_model(source, temporary_path, compute_file_digest(keras_path))
            expected = source.compute_outputs(images)[source.task.output_name]
            actual = open_model(temporary_path).predict(images)
            np.testing.assert_allclose(actual, expected, rtol=RUN_MODEL_TOLERANCE, atol=RUN_MODEL_TOLERANCE)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the converter raises many types for an operation that ONNX does not support
        reason = " ".join(str(error).split())[:200]
        log_message(f"Note: the model cannot be converted to ONNX, so predictions will use Keras: {reason}")
        return False
    return True


def _replace_erfc(graph: Any) -> None:
    """Replace each `Erfc` node of `graph` with `1 - Erf`.

    TensorFlow's GELU uses erfc, and tf2onnx leaves it in the graph although ONNX has only erf.
    """
    from onnx import helper, numpy_helper

    erfc_indices = [index for index, node in enumerate(graph.node) if node.op_type == "Erfc"]
    if erfc_indices:
        graph.initializer.append(numpy_helper.from_array(np.array(1, "float32"), "erfc/one"))
    for index in reversed(erfc_indices):
        node = graph.node[index]
        erf_output = f"{node.name}/erf"
        subtraction = helper.make_node("Sub", ["erfc/one", erf_output], list(node.output), f"{node.name}/sub")
        graph.node.insert(index + 1, subtraction)
        node.op_type = "Erf"
        node.domain = ""
        node.output[0] = erf_output


def _write_quantized_model(
    float_path: Path, int8_path: Path, calibration_images: np.ndarray, excluded_nodes: Sequence[str]
) -> None:
    """Quantize the file at `float_path` to `int8_path`. The nodes named in `excluded_nodes` stay in float."""
    from onnxruntime import quantization

    batch_size = count_images_within(CALIBRATION_BATCH_PIXELS, calibration_images.shape[1:3])
    batch_count = max(1, len(calibration_images) // batch_size)
    input_feeds = ({"images": batch} for batch in np.array_split(calibration_images, batch_count))

    class CalibrationBatchReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(input_feeds, None)

    quantization.quantize_static(
        float_path,
        int8_path,
        CalibrationBatchReader(),
        op_types_to_quantize=[*WEIGHTED_OP_TYPES, "Relu", "MaxPool", "AveragePool"],
        nodes_to_exclude=list(excluded_nodes),
        per_channel=True,
        extra_options={"CalibMovingAverage": True},
        # Full-range weights overflow on processors without VNNI, even if they pass verification on this one.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def write_int8_candidates(source: ExportSource, path: Path) -> Iterator[str | None]:
    """Write increasingly conservative int8 files to `path`, and yield a note on each.

    The first has every layer quantized. The next ones keep the 1, 2, 4, ... most sensitive layers in float. The
    sequence is then repeated without the `unfamiliarity` output: if the training images have very little variance,
    quantization error alone makes an image out-of-distribution.
    """
    import onnx

    from nin_keras.uncertainty.ood import OOD_LAYER_NAME

    float_path = path.with_name("for_int8.onnx")
    calibration_images = source.calibration_images
    write_model(source.quantize_kernels(max_level=64), float_path)
    nodes = onnx.load(float_path).graph.node
    # The OOD score is a small difference of large sums, so its nodes always stay in float.
    ood_nodes = [node.name for node in nodes if OOD_LAYER_NAME in node.name]
    layer_nodes = [node.name for node in nodes if node.op_type in WEIGHTED_OP_TYPES and node.name not in ood_nodes]

    def write_candidates_with_all_outputs() -> Iterator[str | None]:
        _write_quantized_model(float_path, path, calibration_images, ood_nodes)
        yield None
        sensitivity_images = calibration_images[:MAX_SENSITIVITY_IMAGES]
        sorted_nodes = _sort_by_sensitivity(float_path, path, sensitivity_images, layer_nodes, ood_nodes)
        float_layer_count = 1
        while float_layer_count < len(layer_nodes):
            _write_quantized_model(float_path, path, calibration_images, sorted_nodes[:float_layer_count] + ood_nodes)
            yield f"{float_layer_count} of {len(layer_nodes)} layers in float"
            float_layer_count *= 2

    rejected_candidates = []
    for note in write_candidates_with_all_outputs():
        rejected_candidates.append((note, onnx.load(path)))
        yield note
    if "unfamiliarity" in source.metadata["outputs"]:
        ood_output_index = source.metadata["outputs"].index("unfamiliarity")
        ood_note = "no unfamiliarity, which quantization would distort"
        for note, proto in rejected_candidates:
            del proto.graph.output[ood_output_index]
            onnx.save(proto, path)
            yield f"{note}; {ood_note}" if note else ood_note


def _sort_by_sensitivity(
    float_path: Path, int8_path: Path, images: np.ndarray, layer_nodes: list[str], ood_nodes: list[str]
) -> list[str]:
    """Return `layer_nodes` by descending output error on `images` when only that node is quantized.

    The file at `int8_path` is overwritten for each node.
    """
    expected = open_model(float_path).predict(images)

    def compute_sensitivity(node_name: str) -> float:
        excluded_nodes = [name for name in layer_nodes + ood_nodes if name != node_name]
        _write_quantized_model(float_path, int8_path, images, excluded_nodes)
        actual = open_model(int8_path).predict(images)
        return float(np.abs(actual - expected).mean())

    return sorted(layer_nodes, key=compute_sensitivity, reverse=True)
