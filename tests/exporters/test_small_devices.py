"""TFLite Micro, the standard metadata, and a self-contained export directory."""

import importlib.util
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.tools import flatbuffer_utils
from numpy.testing import assert_allclose

from nin_keras import build_mpnin, export, load, train
from nin_keras.exporters.model_card import format_model_card
from nin_keras.exporters.publishing import publish_files
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, ROOT, make_square_images, run_python

# `make` extracts the schema's generated reader here. Its package cannot be installed beside TensorFlow.
SCHEMA_READER_PATH = (
    Path(sys.prefix) / "tflite-support/tensorflow_lite_support/metadata/metadata_schema_py_generated.py"
)
TRAINING_DEPENDENCIES = (
    "keras",
    "tensorflow",
    "jax",
    "scipy",
    "matplotlib",
    "sklearn",
    "jinja2",
    "onnx",
    "huggingface_hub",
)


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    export(run, directory, "tflite,onnx", int8=True)
    return directory


def read_export_entry(path):
    return json.loads((path.parent / "export.json").read_text())["files"][path.name]


def predict_on_micro(path, images, arena_size):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, probabilities = runtime.Interpreter.from_file(str(path), arena_size=arena_size), []
    for image in images:
        interpreter.set_input((image[None].astype(int) - 128).astype("int8"), 0)
        interpreter.invoke()
        probabilities.append((interpreter.get_output(0)[0].astype(int) + 128) / 256)
    return np.array(probabilities)


def test_micro_file_runs_within_recorded_arena_size(run, export_directory):
    path, x = export_directory / "model_micro.tflite", make_square_images(20, seed=4)[0]
    arena_size = read_export_entry(path)["working_memory"]
    assert_allclose(predict_on_micro(path, x, arena_size), load(run, runtime="keras").predict(x), atol=0.1)
    assert_allclose(predict_on_micro(path, x, arena_size), load(path).predict(x), atol=0.03)
    with pytest.raises(RuntimeError):
        predict_on_micro(path, x, arena_size * 2 // 3)
    assert read_export_entry(path)["operators"] == ["ADD", "CONV_2D", "MAX_POOL_2D", "MEAN", "SOFTMAX"]


def test_micro_file_has_aligned_integer_tensors_and_unit_input_scale(export_directory):
    content = (export_directory / "model_micro.tflite").read_bytes()
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    graph = model.subgraphs[0]
    assert {flatbuffer_utils.type_to_name(tensor.type) for tensor in graph.tensors} == {"INT8", "INT32"}
    quantizations = [graph.tensors[index].quantization for index in (*graph.inputs, *graph.outputs)]
    assert [(quantization.scale[0], quantization.zeroPoint[0]) for quantization in quantizations] == [
        (1, -128),
        (1 / 256, -128),
    ]
    buffers = [model.buffers[tensor.buffer].data for tensor in graph.tensors]
    weights = [bytes(buffer) for buffer in buffers if buffer is not None and len(buffer) > 24]
    assert weights and all(content.index(weight) % 16 == 0 for weight in weights)


def test_int8_file_takes_uint8_and_keeps_every_gray_level(export_directory):
    graph = flatbuffer_utils.read_model(export_directory / "model_int8.tflite").subgraphs[0]
    assert flatbuffer_utils.type_to_name(graph.tensors[graph.inputs[0]].type) == "UINT8"
    _, quantize, *_ = graph.operators
    quantization = graph.tensors[quantize.outputs[0]].quantization
    assert (quantization.scale[0], quantization.zeroPoint[0]) == (1, -128)


@pytest.mark.slow
def test_export_skips_only_micro_file_for_unsupported_operator(image_directory, tmp_path, capsys):
    run = train(
        image_directory, tmp_path / "run", **{**FAST_SETTINGS, "epochs": 8, "activation": "gelu", "report": False}
    )
    assert list(export(run, formats="tflite", int8=True)) == ["model.tflite", "model_maps.tflite", "model_int8.tflite"]
    assert "skipped model_micro.tflite. The network needs operations that TFLite Micro cannot do in integers: GELU" in (
        capsys.readouterr().err
    )


@pytest.mark.skipif(not SCHEMA_READER_PATH.is_file(), reason="needs the reader that `make test` extracts")
@pytest.mark.parametrize("name", ["model.tflite", "model_int8.tflite", "model_micro.tflite"])
def test_tflite_metadata_parses_with_official_schema(run, export_directory, name):
    spec = importlib.util.spec_from_file_location("schema", SCHEMA_READER_PATH)
    spec.loader.exec_module(schema := importlib.util.module_from_spec(spec))
    model = flatbuffer_utils.read_model(export_directory / name)
    (content,) = (
        bytes(model.buffers[entry.buffer].data) for entry in model.metadata if entry.name == b"TFLITE_METADATA"
    )
    assert schema.ModelMetadata.ModelMetadataBufferHasIdentifier(content, 0)
    metadata = schema.ModelMetadataT.InitFromObj(schema.ModelMetadata.GetRootAsModelMetadata(content, 0))
    assert (metadata.name, metadata.version.decode()) == (b"mpnin", run.record["weights"])
    assert metadata.minParserVersion == b"1.0.0"
    (graph,) = metadata.subgraphMetadata
    (image,), (output,) = graph.inputTensorMetadata, graph.outputTensorMetadata
    assert image.content.contentPropertiesType == schema.ContentProperties.ImageProperties
    assert image.content.contentProperties.colorSpace == schema.ColorSpaceType.RGB
    (process_unit,) = image.processUnits
    assert (list(process_unit.options.mean), list(process_unit.options.std), list(image.stats.max)) == ([0], [1], [255])
    (labels,) = output.associatedFiles
    assert labels.type == schema.AssociatedFileType.TENSOR_AXIS_LABELS
    assert zipfile.ZipFile(export_directory / name).read(labels.name.decode()).decode().splitlines() == CLASS_NAMES


def test_export_directory_contains_runnable_clients_for_its_formats(run, export_directory, image_directory):
    file_names = {path.name for path in export_directory.iterdir() if not path.name.startswith(("model", "."))}
    assert file_names - {"__pycache__"} == {
        "export.json",
        "MODEL_CARD.md",
        "client_common.py",
        "image_rule.py",
        "index.html",
        "nin.js",
        "package.json",
        "onnx_client.py",
        "tflite_client.py",
    }
    image_path = image_directory / "red/2.png"
    expected_score = load(run, runtime="keras").predict(image_path).max()
    for client, name in (("onnx", "model.onnx"), ("tflite", "model_micro.tflite")):
        result = run_python(f"{client}_client.py", name, image_path, cwd=export_directory)
        _, label, score, *_ = result.stdout.split("\t")
        assert (label, float(score)) == ("red", pytest.approx(expected_score, abs=0.05))
    card = (export_directory / "MODEL_CARD.md").read_text()
    assert f"{run.accuracy:.2%}" in card and "| 2 | red |" in card and load(run).facts["image_rule"] in card
    assert f"{read_export_entry(export_directory / 'model_micro.tflite')['working_memory']:,} bytes" in card


def test_format_model_card_escapes_class_names_and_lists_thresholds_and_license():
    metadata = load(build_mpnin((8, 8, 1), 2, blocks=[((2,), 1)], class_names=["<b>a|b", "[c](d)\n# e"])).facts
    card = format_model_card(
        {**metadata, "task": "multilabel", "activation": "sigmoid", "thresholds": [0.25, 0.5], "backbone": "dinov2"},
        {},
        None,
    )
    assert r"| 0 | \<b\>a\|b | 0.25 |" in card and r"| 1 | \[c\]\(d\)\\n\# e | 0.5 |" in card
    assert "`facebook/dinov2-small`. They are under Apache-2.0" in card


def test_publish_files_replaces_generated_auxiliary_files_and_keeps_user_files(export_directory, tmp_path, capsys):
    output_directory = shutil.copytree(export_directory, tmp_path / "export")
    user_files = {"Dockerfile": "user's", "onnx_client.py": "edited"}
    for name, text in user_files.items():
        (output_directory / name).write_text(text)
    metadata = {**load(output_directory / "model.onnx").facts, "class_names": ["new", "green", "red"]}
    for _ in range(2):
        publish_files(tmp_path, output_directory, {}, metadata, None)
        assert {name: (output_directory / name).read_text() for name in user_files} == user_files
        assert "| 0 | new |" in (output_directory / "MODEL_CARD.md").read_text()
    assert "onnx_client.py in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "unused_runtime"), [("model.onnx", "ai_edge_litert"), ("model_maps.tflite", "onnxruntime")]
)
def test_inference_commands_run_without_training_dependencies(
    run, export_directory, image_directory, tmp_path, name, unused_runtime
):
    model, image = str(export_directory / name), str(image_directory / "red/2.png")
    script = f"""import sys, nin_keras
sys.modules.update(dict.fromkeys({(*TRAINING_DEPENDENCIES, unused_runtime)}))
from nin_keras.cli.main import main
assert main(["predict", {model!r}, {image!r}]) == main(["explain", {model!r}, {image!r}, "--all-classes"]) == 0
assert main(["evaluate", {model!r}]) == 0 and main(["train"]) == 1"""
    result = run_python("-c", script, cwd=tmp_path)
    assert f"accuracy {run.accuracy:.2%}" in result.stdout and "this command requires keras" in result.stderr
    assert len(list(tmp_path.glob("heatmaps/*.png"))) == 2


@pytest.mark.slow
def test_light_install_is_small_and_matches_full_install(export_directory, image_directory, tmp_path):
    venv_directory = tmp_path / "venv"
    install_arguments = ("-m", "uv", "pip", "install", "--compile-bytecode", "--python")
    run_python("-m", "venv", venv_directory)
    run_python(*install_arguments, venv_directory, "--requirements", ROOT / "requirements-predict.txt", "onnxruntime")
    run_python(*install_arguments, venv_directory, "--no-deps", ROOT)
    assert sum(path.lstat().st_size for path in (venv_directory / "lib").rglob("*")) < 250e6
    model, image_path = export_directory / "model.onnx", image_directory / "red/2.png"
    for command in (
        ["predict", model, image_path],
        ["evaluate", model],
        ["explain", model, image_path, "--all-classes"],
    ):
        result = subprocess.run(
            [venv_directory / "bin/nin", *command, "--json"], cwd=tmp_path, capture_output=True, check=True
        )
        assert json.loads(result.stdout) == json.loads(
            run_python("-m", "nin_keras", *command, "--json", cwd=tmp_path).stdout
        )
