"""Writing a SavedModel for TF Serving."""

import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nin_keras.exporters.formats import ExportArtifact, ExportSource
from nin_keras.images.image_rule import ImageRule
from nin_keras.inference.runtimes import METADATA_FILE
from nin_keras.inference.runtimes.saved_model import LARGE_OUTPUTS
from nin_keras.utils.files import write_json

Outputs = dict[str, Any]


def list_artifacts(source: ExportSource) -> list[ExportArtifact]:
    return [ExportArtifact("savedmodel", "float32", functools.partial(write_saved_model, source))]


def write_endpoints(endpoints: dict[str, tuple[Callable[..., Any], list[Any]]], path: Path) -> None:
    """Write a SavedModel to `path`. `endpoints` maps each signature name to its function and input signature."""
    import keras
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    for name, (function, input_signature) in endpoints.items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), input_signature)
    archive.write_out(str(path), verbose=False)


def write_saved_model(source: ExportSource, path: Path) -> None:
    """Write `source` to `path`, with the signatures `serving_default`, `encoded` and `explain`."""
    import tensorflow as tf

    from nin_keras.exporters.graph_decoding import decode_image

    metadata = source.metadata
    class_names = [name.encode(errors="replace") for name in metadata["class_names"]]
    input_shape = metadata["input_shape"]
    image_rule = ImageRule(**metadata["reading"])
    task = source.task
    compute_outputs = source.create_function()

    def explain_images(images: Any) -> Outputs:
        outputs = compute_outputs(tf.cast(_assert_image_shape(images, input_shape), tf.float32))
        return {**outputs, **task.build_label_outputs(outputs[task.output_name], class_names)}

    def classify_images(images: Any) -> Outputs:
        return {name: value for name, value in explain_images(images).items() if name not in LARGE_OUTPUTS}

    def classify_encoded_images(image_bytes: Any) -> Outputs:
        image_spec = tf.TensorSpec(input_shape, tf.uint8)
        images = tf.map_fn(
            lambda data: decode_image(data, input_shape, image_rule), image_bytes, fn_output_signature=image_spec
        )
        return classify_images(images)

    endpoints = {
        "serving_default": (classify_images, source.create_signature()),
        "encoded": (classify_encoded_images, [tf.TensorSpec((None,), tf.string, name="image_bytes")]),
        "explain": (explain_images, source.create_signature()),
    }
    write_endpoints(endpoints, path)
    assets_directory = path / "assets.extra"
    assets_directory.mkdir()
    write_json(assets_directory / METADATA_FILE, metadata)
    _write_warmup_requests(assets_directory / "tf_serving_warmup_requests", list(endpoints), input_shape)


def _assert_image_shape(images: Any, input_shape: list[int]) -> Any:
    """Return `images` after checking `input_shape` in the graph, because TF Serving does not check request shapes."""
    import tensorflow as tf

    # Remove the static dimensions, from which the graph optimizer would conclude that the check always passes.
    actual_shape = tf.shape(tf.compat.v1.placeholder_with_default(images, shape=None))
    padded_shape = tf.pad(actual_shape, [(0, 5)], constant_values=-1)
    message = f"`images` must have the shape [batch, {', '.join(map(str, input_shape))}]. Received:"
    is_expected_shape = tf.reduce_all(tf.equal(padded_shape[1:5], [*input_shape, -1]))
    with tf.control_dependencies([tf.Assert(is_expected_shape, [message, actual_shape], summarize=8)]):
        return tf.identity(images)


def _write_warmup_requests(path: Path, signature_names: list[str], input_shape: list[int]) -> None:
    """Write to `path` one request for each of `signature_names`, with a uniform gray image."""
    import tensorflow as tf
    from tensorflow_serving.apis import prediction_log_pb2

    jpeg_buffer = io.BytesIO()
    Image.new("RGB", (64, 48), "gray").save(jpeg_buffer, "JPEG")
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature_name in signature_names:
            prediction_log = prediction_log_pb2.PredictionLog()
            request = prediction_log.predict_log.request
            request.model_spec.signature_name = signature_name
            if signature_name == "encoded":
                request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([jpeg_buffer.getvalue()]))
            else:
                request.inputs["images"].CopyFrom(tf.make_tensor_proto(np.full((1, *input_shape), 128, "uint8")))
            writer.write(prediction_log.SerializeToString())
