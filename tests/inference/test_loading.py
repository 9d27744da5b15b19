"""Which runtime opens a run."""

import json
import shutil
from unittest.mock import Mock

import keras
import pytest
from numpy.testing import assert_allclose

from nin_keras import NINError, export, load, train
from nin_keras.exporters import onnx
from nin_keras.runs.directory import BUNDLED_WEIGHTS_DIRECTORY
from tests.helpers import CLASS_NAMES, make_square_images, run_python

IMAGES = make_square_images(4, seed=7)[0]
OUTPUT_NAMES = ("probabilities", "class_maps", "unfamiliarity", "embedding")


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("export"))


@pytest.mark.parametrize("is_bundled", [False, True])
def test_onnx_runtime_matches_keras_runtime(run, is_bundled):
    model = "tiny-cifar10" if is_bundled else run
    expected_outputs = load(model, runtime="keras").outputs(IMAGES, *OUTPUT_NAMES)
    for actual, expected in zip(
        load(model, runtime="onnx").outputs(IMAGES, *OUTPUT_NAMES), expected_outputs, strict=True
    ):
        assert_allclose(actual, expected, atol=1e-4, rtol=1e-3)


def test_first_prediction_on_new_run_imports_no_keras(run, image_directory):
    arguments = ["predict", str(run.path), str(image_directory / "red/2.png"), "--json"]
    script = f"import sys, nin_keras.cli.main as cli; cli.main({arguments}); assert 'keras' not in sys.modules"
    (prediction,) = json.loads(run_python("-c", script).stdout)
    assert prediction["label"] == "red"


def test_load_ignores_onnx_file_of_replaced_keras_model(run_copy, capsys):
    shutil.copy(BUNDLED_WEIGHTS_DIRECTORY / "tiny-cifar10/model.keras", run_copy)
    assert "truck" in load(run_copy).class_names
    assert "converted from another model.keras" in capsys.readouterr().err
    with pytest.raises(NINError, match="nin train --resume"):
        load(run_copy, runtime="onnx")


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_resume_restores_missing_or_corrupt_onnx_file(run_copy, damage):
    damage(run_copy / "model.onnx")
    expected = load(run_copy).predict(IMAGES)
    train(out=run_copy, resume=True, verbose=False)
    assert_allclose(load(run_copy, runtime="onnx").predict(IMAGES), expected, atol=1e-4)


def test_failed_conversion_leaves_keras_model_usable(run_copy, monkeypatch, capsys):
    monkeypatch.setattr(onnx, "write_model", Mock(side_effect=ValueError("unsupported op")))
    assert not onnx.write_run_model(keras.saving.load_model(run_copy / "model.keras"), run_copy / "model.keras")
    assert "unsupported op" in capsys.readouterr().err
    assert not (run_copy / "model.onnx").exists() and load(run_copy).class_names == CLASS_NAMES


def test_load_rejects_runtime_for_a_file(run):
    with pytest.raises(NINError, match="applies only to a run directory"):
        load(run.path / "model.keras", runtime="onnx")


def test_export_rejects_run_directory_as_output(run):
    with pytest.raises(NINError, match="is a run directory"):
        export(run, run.path, "onnx")


def test_export_reuses_onnx_file_of_run(run, tmp_path):
    export(run, tmp_path, "onnx")
    assert (tmp_path / "model.onnx").read_bytes() == (run.path / "model.onnx").read_bytes()
