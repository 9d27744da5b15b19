"""Every later version must load all the files that commit 100bc8b wrote. Never regenerate them."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import evaluate, export, load, train
from nin_keras.cli.main import main
from tests.helpers import CLASS_NAMES, make_square_images, read_csv

ARCHIVE = "format_1.zip"
IMAGES = make_square_images(4, seed=7)[0]
KERAS_MODELS = ["finished", "own.keras"]
EXPORTS = ["savedmodel", "model.onnx", "model_int8.onnx", "model.tflite", "model_maps.tflite"]
EXPORTS = [f"finished/export/{name}" for name in (*EXPORTS, "model_float16.tflite", "model_int8.tflite")]


@pytest.mark.parametrize("model", KERAS_MODELS + EXPORTS)
def test_load_reproduces_recorded_outputs(expected, model):
    assert load(model).class_names == CLASS_NAMES
    assert_allclose(load(model).predict(IMAGES), expected[model], atol=0.02 if "int8" in model else 1e-3)


@pytest.mark.parametrize("model", ["finished", EXPORTS[0], EXPORTS[1], EXPORTS[4]])
def test_evaluate_and_explain_accept_run_and_its_exports(expected, model):
    scores = evaluate(model)
    assert (scores["split"], scores["count"], scores["accuracy"]) == ("validation", 9, 1.0)
    assert main(["explain", model, "photos/red/2.png"]) == 0 and Path("heatmaps/2.heatmap.png").is_file()


@pytest.mark.parametrize("model", KERAS_MODELS)
@pytest.mark.slow
def test_export_and_train_init_accept_keras_model(expected, model):
    export(model, "finished/export", "onnx")
    assert_allclose(load("finished/export/model.onnx").predict(IMAGES), expected[model], atol=1e-4)
    assert "savedmodel/1" in json.loads(Path("finished/export/export.json").read_text())["files"]
    assert train("photos", "new-run", init=model, epochs=4, report=False, verbose=False).accuracy > 0.8


def test_load_model_restores_optimizer_state(expected):
    model = keras.saving.load_model("own.keras")
    assert int(model.optimizer.iterations) == 20 and model.train_on_batch(*make_square_images(45)) < 0.2


@pytest.mark.parametrize(
    ("paused_run", "uninterrupted_run", "epochs"),
    [("pre-training", "finished", 12), ("fine-tuning", "finished", 12), ("from-init",) * 2 + (3,), ("dsn", "dsn", 8)],
)
def test_train_resumes_paused_run_to_uninterrupted_outputs(expected, paused_run, uninterrupted_run, epochs):
    initial_history = read_csv(Path(paused_run, "history.csv"))
    run = train(out=paused_run, resume=True, verbose=False)
    history = read_csv(run.path / "history.csv")
    assert len(history) == epochs and [row["loss"] for row in history[: len(initial_history)]] == [
        row["loss"] for row in initial_history
    ]
    # The outputs are exact on the processor that wrote the files. Other processors round differently.
    assert np.abs(load(run).predict(IMAGES) - expected[uninterrupted_run]).max() < 0.02
