import json
import shutil
import subprocess
import time
import zipfile
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import tensorflow as tf
from google.protobuf import text_format
from numpy.testing import assert_allclose
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2
from tensorflow_serving.config import model_server_config_pb2

from nin_keras import NINError, evaluate, export, load, train
from nin_keras.exporters import exporting
from nin_keras.exporters.graph_decoding import decode_image
from nin_keras.exporters.publishing import publish_files
from nin_keras.images.decoding import convert_channels, read_image
from nin_keras.inference.runtimes.saved_model import GraphSession
from nin_keras.runs.directory import read_export_record
from tests.helpers import (
    CLASS_NAMES,
    FAST_SETTINGS,
    ROOT,
    find_free_port,
    make_smooth_image,
    make_square_images,
    run_python,
    save_with_orientation,
)

TEMPLATE_DIRECTORY = ROOT / "export"
FLOAT32_FILES = ["savedmodel", "model.tflite", "model_maps.tflite", "model.onnx"]
REDUCED_PRECISION_FILES = ["model_float16.tflite", "model_int8.tflite", "model_micro.tflite", "model_int8.onnx"]


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    export(run, directory, int8=True, float16=True)
    return directory


@pytest.fixture(scope="module")
def jpeg_paths(tmp_path_factory):
    """One large image, stored in each EXIF orientation."""
    directory, image = tmp_path_factory.mktemp("oriented"), make_smooth_image(2001, 1203)
    return [
        save_with_orientation(image, directory / f"{orientation}.jpg", orientation, quality=95)
        for orientation in range(1, 9)
    ]


@pytest.mark.colab
def test_exported_files_match_keras_outputs(run, export_directory):
    x, _ = make_square_images(7, seed=4)
    model, entries = load(run, runtime="keras"), json.loads((export_directory / "export.json").read_text())["files"]
    assert set(entries) == {"savedmodel/1", *FLOAT32_FILES[1:], *REDUCED_PRECISION_FILES}
    for name in FLOAT32_FILES + REDUCED_PRECISION_FILES:
        tolerance = 1e-4 if name in FLOAT32_FILES else 1e-2 if "16" in name else 0.1
        assert load(export_directory / name).class_names == CLASS_NAMES
        assert_allclose(load(export_directory / name).predict(x), model.predict(x), atol=tolerance)
        assert evaluate(export_directory / name)["accuracy"] == pytest.approx(run.accuracy, abs=0.05)
    for name in ("savedmodel", "model_maps.tflite", "model.onnx"):
        assert_allclose(load(export_directory / name).class_maps(x), model.class_maps(x), atol=1e-3)
    with pytest.raises(NINError, match=r"Use model_maps\.tflite"):
        load(export_directory / "model.tflite").class_maps(x)


def test_exported_files_contain_only_inference_ops_and_no_data_path(run, export_directory):
    ops = {node.op_type for node in onnx.load(export_directory / "model.onnx").graph.node}
    assert "Conv" in ops and not ops & {"BatchNormalization", "Dropout", "RandomUniform"}
    graph = (export_directory / "savedmodel/1/saved_model.pb").read_bytes()
    assert not any(op_name in graph for op_name in (b"FusedBatchNorm", b"XlaCallModule", b"RandomUniform", b"Rsqrt"))
    assert b"Flex" not in (export_directory / "model.tflite").read_bytes()
    assert zipfile.ZipFile(export_directory / "model.tflite").read("labels.txt").decode().split() == CLASS_NAMES
    weights = onnx.load(export_directory / "model_int8.onnx").graph.initializer
    kernels = [onnx.numpy_helper.to_array(weight) for weight in weights if len(weight.dims) == 4]
    assert max(np.abs(kernel.astype(int)).max() for kernel in kernels if kernel.dtype == "int8") == 64
    source = run.record["data"]["source"].encode()
    assert not any(source in path.read_bytes() for path in export_directory.rglob("*") if path.is_file())


def test_runtimes_agree_on_large_image_in_every_orientation(run, export_directory, jpeg_paths):
    expected = load(run, runtime="keras").predict(jpeg_paths[0]).repeat(8, axis=0)
    session = GraphSession(export_directory / "savedmodel/1")
    encoded, labels = session.run_signature(
        "encoded", [path.read_bytes() for path in jpeg_paths], "probabilities", "label"
    )
    assert_allclose(encoded, expected, atol=0.02)
    assert [label.decode() for label in labels] == [CLASS_NAMES[expected[0].argmax()]] * 8
    for model in (run, run.path / "model.keras", export_directory / "model.tflite", export_directory / "model.onnx"):
        assert_allclose(load(model).predict(jpeg_paths), expected, atol=0.02)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_decode_image_matches_read_image_within_one_gray_level(tmp_path, jpeg_paths, channel_count):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 45, 4), dtype="uint8"))
    png_paths = [
        save_with_orientation(image, tmp_path / f"{orientation}.png", orientation) for orientation in range(1, 9)
    ]
    variants = {
        "16.png": Image.fromarray(np.asarray(image.convert("L")).astype("uint16") * 257),
        "palette.png": image.quantize(32),
        "la.png": image.convert("LA"),
        "gray.jpg": image.convert("L"),
        "cmyk.jpg": make_smooth_image(90, 50).convert("CMYK"),
        "small.png": image.resize((5, 3)),
    }
    for name, variant in variants.items():
        variant.save(tmp_path / name)
    decode_in_graph = tf.function(
        lambda data: decode_image(data, [20, 24, channel_count]), [tf.TensorSpec((), tf.string)], autograph=False
    )
    for path in [*png_paths, *jpeg_paths, *(tmp_path / name for name in variants)]:
        expected = convert_channels(read_image(path, (20, 24)), channel_count).astype(int)
        assert np.abs(decode_in_graph(path.read_bytes()).numpy() - expected).max() <= 1, path.name
    for invalid_content in (b"", b"GIF89a", jpeg_paths[5].read_bytes()[:40]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decode_in_graph(invalid_content)


def test_saved_model_signatures_and_warmup_requests_follow_serving_contract(export_directory):
    session = GraphSession(export_directory / "savedmodel/1")
    outputs = session.run_signature("explain", make_square_images(5)[0], "probabilities", "label", "class_maps")
    assert [output.shape for output in outputs] == [(5, 3), (5,), (5, 8, 8, 3)]
    assert set(session.signatures["serving_default"].outputs) == {
        "probabilities",
        "label",
        "confidence",
        "unfamiliarity",
    }
    records = tf.data.TFRecordDataset(str(export_directory / "savedmodel/1/assets.extra/tf_serving_warmup_requests"))
    requests = [prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert [request.model_spec.signature_name for request in requests] == ["serving_default", "encoded", "explain"]
    assert np.unique(tf.make_ndarray(requests[0].inputs["images"])).tolist() == [128]
    for request in requests:
        assert run_request(session, request).shape == (1,)
    assert "FROM tensorflow/serving:2." in (TEMPLATE_DIRECTORY / "Dockerfile").read_text()
    config = text_format.Parse(
        (TEMPLATE_DIRECTORY / "models.config").read_text(), model_server_config_pb2.ModelServerConfig()
    )
    assert (
        f"savedmodel {config.model_config_list.config[0].base_path}" in (TEMPLATE_DIRECTORY / "Dockerfile").read_text()
    )


def run_request(session, request):
    signature = request.model_spec.signature_name
    ((name, tensor),) = request.inputs.items()
    assert session.signatures[signature].inputs[name].dtype == tensor.dtype
    return session.run_signature(signature, tf.make_ndarray(tensor), "label")[0]


@pytest.mark.colab
def test_exported_files_and_clients_match_keras_ood_scores_and_embeddings(run, export_directory, tmp_path):
    x = np.concatenate([make_square_images(6, seed=4)[0], np.full((1, 16, 16, 3), 255, "uint8")])
    model = load(run, runtime="keras")
    for name in ("savedmodel", "model.onnx", "model_maps.tflite"):
        assert_allclose(load(export_directory / name).unfamiliarity(x), model.unfamiliarity(x), rtol=1e-3)
        assert_allclose(load(export_directory / name).embed(x), model.embed(x), atol=1e-4)
    # int8 clips the feature maps of an image that is far out of distribution.
    int8_scores = load(export_directory / "model_int8.onnx").unfamiliarity(x)
    assert_allclose(int8_scores.clip(max=10), model.unfamiliarity(x).clip(max=10), rtol=0.3)
    paths = [tmp_path / "in_distribution.png", tmp_path / "white.png"]
    for path, pixels in zip(paths, x[[model.unfamiliarity(x).argmin(), -1]], strict=True):
        Image.fromarray(pixels).save(path)
    for client, name in (("onnx", "model_int8.onnx"), ("tflite", "model_maps.tflite")):
        lines = run_python(f"{client}_client.py", name, *paths, cwd=export_directory).stdout.splitlines()
        assert [line.endswith("\tunfamiliar") for line in lines] == [False, True]


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server")
def test_clients_match_keras_label_on_tensorflow_model_server(run, export_directory, jpeg_paths):
    rest_port, grpc_port = find_free_port(), find_free_port()
    flags = [f"--port={grpc_port}", f"--rest_api_port={rest_port}"]
    flags += ["--model_name=nin", f"--model_base_path={export_directory}/savedmodel"]
    flags += ["--enable_batching", f"--batching_parameters_file={TEMPLATE_DIRECTORY}/batching.config"]
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            for client, address in (("rest", f"http://127.0.0.1:{rest_port}"), ("grpc", f"127.0.0.1:{grpc_port}")):
                for _ in range(30):
                    result = run_python(TEMPLATE_DIRECTORY / f"{client}_client.py", address, jpeg_paths[5], check=False)
                    if result.returncode == 0:
                        break
                    time.sleep(1)
                assert result.stdout.split("\t")[1] == load(run, runtime="keras").labels(jpeg_paths[5])[0]
        finally:
            server.kill()


def test_export_adds_version_on_success_and_changes_nothing_on_failure(export_directory, tmp_path, monkeypatch):
    output_directory = shutil.copytree(export_directory, tmp_path / "export")
    (staging_directory := tmp_path / "staging").mkdir()
    shutil.copytree(export_directory / "savedmodel/1", staging_directory / "savedmodel")
    (staging_directory / "model.onnx").write_bytes(b"new")
    metadata = load(output_directory / "model.onnx").facts
    entry = read_export_record(output_directory)["files"]["model.onnx"]
    entries = dict.fromkeys(("savedmodel", "model.onnx", "model.tflite"), entry)

    def read_contents():
        return {path: path.is_file() and path.read_bytes() for path in output_directory.rglob("*")}

    initial_contents = read_contents()
    with pytest.raises(FileNotFoundError):
        publish_files(staging_directory, output_directory, entries, metadata, None)
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with pytest.raises(NINError, match="converter stopped"):
        export("tiny-cifar10", output_directory)
    assert read_contents() == initial_contents
    del entries["model.tflite"]
    published_entries = publish_files(staging_directory, output_directory, entries, metadata, None)
    assert list(published_entries) == ["savedmodel/2", "model.onnx"]
    assert sorted(path.name for path in (output_directory / "savedmodel").iterdir()) == ["1", "2"]


@pytest.mark.slow
def test_evaluate_ignores_split_of_later_run_in_same_directory(run, image_directory, tmp_path):
    export(shutil.copytree(run.path, tmp_path / "run"), tmp_path / "export", "onnx")
    assert evaluate(tmp_path / "export/model.onnx")["held_out"]
    shutil.rmtree(tmp_path / "run")
    train(image_directory, tmp_path / "run", validation_fraction=0.5, **FAST_SETTINGS)
    with pytest.raises(NINError, match="cannot be found"):
        evaluate(tmp_path / "export/model.onnx")
    assert evaluate(tmp_path / "export/model.onnx", image_directory)["held_out"] is None


def test_export_handles_run_on_another_drive_and_full_disk(run, tmp_path, monkeypatch):
    def write_empty_saved_model(job, verbose):
        (job.staging_directory / "savedmodel").mkdir()
        (job.staging_directory / "savedmodel/saved_model.pb").touch()
        return {"files": {"savedmodel": {"weights": "other"}}, "metadata": load(run).facts, "is_from_run": True}

    monkeypatch.setattr(exporting, "_convert_in_child_process", write_empty_saved_model)
    monkeypatch.setattr("os.path.relpath", Mock(side_effect=ValueError("path is on mount 'C:', start on mount 'D:'")))
    assert export(run, tmp_path)["savedmodel/1"]["run"] == str(run.path)
    monkeypatch.setattr(shutil, "copyfile", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(NINError, match=f"Cannot export into {tmp_path}.*: No space left on device. Nothing"):
        export(run, tmp_path)
