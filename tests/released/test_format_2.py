"""Every later version must load all the files that commit 58f83b3 wrote. Never regenerate them."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from nin_keras import evaluate, export, load, train
from tests.helpers import make_square_images, read_csv

ARCHIVE = "format_2.zip"
IMAGES = make_square_images(4, seed=7)[0]
EXPORTS = ["savedmodel", "model.onnx", "model_int8.onnx", "model_maps.tflite", "model_int8.tflite"]
MODELS = [name for run in ("finished", "multi-label") for name in (run, *(f"{run}/export/{file}" for file in EXPORTS))]
MODELS += [f"finished/export/model{suffix}.tflite" for suffix in ("", "_float16", "_micro")]


@pytest.mark.parametrize("model", MODELS)
def test_load_reproduces_recorded_outputs(expected, model):
    classifier, is_int8 = load(model), "int8" in model or "micro" in model
    probabilities, ood_scores = classifier.predict_with_unfamiliarity(IMAGES)
    assert_allclose(probabilities, expected[model]["probabilities"], atol=0.02 if is_int8 else 1e-3)
    assert classifier.labels(IMAGES) == expected[model]["labels"]
    if expected[model]["unfamiliarity"]:
        assert_allclose(ood_scores, expected[model]["unfamiliarity"], rtol=0.2 if is_int8 else 1e-2)


@pytest.mark.parametrize("model", ["finished", "multi-label", "finished/export/model.onnx"])
def test_evaluate_reproduces_recorded_scores(expected, model):
    recorded = json.loads(Path(model.split("/")[0], "run.json").read_text())["scores"]["validation"]
    scores = evaluate(model)
    assert (scores["held_out"], scores["count"], scores["accuracy"]) == (True, recorded["count"], recorded["accuracy"])


@pytest.mark.slow
def test_export_and_train_init_accept_finished_run(expected):
    export("finished", formats="onnx")
    assert_allclose(
        load("finished/export/model.onnx").predict(IMAGES), expected["finished"]["probabilities"], atol=1e-4
    )
    assert "savedmodel/1" in json.loads(Path("finished/export/export.json").read_text())["files"]
    assert train("photos", "new-run", init="finished", epochs=4, report=False, verbose=False).accuracy > 0.8


@pytest.mark.parametrize("paused_run", ["fine-tuning", "skipping", "default-stages", "backbone"])
def test_train_resumes_paused_run_to_recorded_outputs(expected, paused_run):
    losses = [row["loss"] for row in read_csv(Path(paused_run, "history.csv"))]
    run = train(out=paused_run, resume=True, report=False, verbose=False)
    assert [row["loss"] for row in read_csv(run.path / "history.csv")][: len(losses)] == losses
    # The outputs are exact on the processor that wrote the files. Other processors round differently.
    assert_allclose(load(run).predict(IMAGES), expected[paused_run]["probabilities"], atol=0.02)
