"""Every task trains, resumes, exports and reports through the same code, also one from another package."""

import json
import os

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import NINError, evaluate, export, load, train, tune
from nin_keras.cli.main import main
from tests.helpers import TWO_BLOCKS, read_csv

SIZE = 16
SETTINGS = {"blocks": TWO_BLOCKS, "batch_size": 16, "epochs": 12, "pretrain_epochs": 1, "shift": 0.0, "verbose": False}


@pytest.fixture(autouse=True)
def install_position_task(tmp_path, monkeypatch):
    """List the task as an entry point, as `pip install` of its package would, here and in child processes."""
    distribution = tmp_path / "site/position_task-1.0.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text("Name: position-task\nVersion: 1.0\n")
    entry_point = "position = tests.tasks.position_task:PositionTask"
    (distribution / "entry_points.txt").write_text(f"[nin_keras.tasks]\n{entry_point}\n")
    monkeypatch.syspath_prepend(distribution.parent)
    monkeypatch.setenv("PYTHONPATH", str(distribution.parent), prepend=os.pathsep)


def make_dataset(task_name):
    """Return noisy horizontal brightness ramps. The further right the position, the steeper the ramp."""
    generator = np.random.default_rng(0)
    positions, is_red = generator.uniform(0.2, 0.8, 200), np.arange(200) % 2
    ramps = 500 * (positions[:, None] - 0.5) * np.linspace(-0.5, 0.5, SIZE)
    images = 90 + ramps[:, None, :, None] + generator.integers(0, 20, (200, SIZE, SIZE, 3))
    images[..., 0] += 60 * is_red[:, None, None]
    labels = {
        "multiclass": is_red,
        "multilabel": np.stack([is_red, positions > 0.5], axis=1).astype("uint8"),
        "position": positions,
    }
    return images.astype("uint8"), labels[task_name]


@pytest.mark.parametrize(
    ("task_name", "metric_name", "expected_range", "section", "export_options"),
    [
        ("multiclass", "accuracy", (0.9, 1), "Confusions", {"formats": "onnx"}),
        ("multilabel", "accuracy", (0.8, 1), "Choosing a threshold", {"formats": "onnx"}),
        # Always predicting the center has an error of 0.15.
        ("position", "mean_absolute_error", (0, 0.07), "The largest error among", {"int8": True}),
    ],
)
@pytest.mark.slow
def test_task_trains_resumes_exports_and_reports(
    tmp_path, capsys, task_name, metric_name, expected_range, section, export_options
):
    images, labels = make_dataset(task_name)
    np.savez(data := tmp_path / "data.npz", x_train=images, y_train=labels)
    assert not train(data, tmp_path / "run", task=task_name, until_epoch=3, **SETTINGS).finished
    run = train(out=tmp_path / "run", resume=True, verbose=False)

    history, score = read_csv(run.path / "history.csv"), run.scores[metric_name]
    assert [row["stage"] for row in history] == ["block_1", "block_2", *["fine-tune"] * 12]
    assert run.record["task"] == task_name and expected_range[0] <= score <= expected_range[1]
    assert f"val_{metric_name}" in history[-1] and section in (run.path / "report.html").read_text()

    expected_outputs = keras.saving.load_model(run.path / "model.keras")(images[:8].astype("float32"))
    entries = export(run, **export_options)
    for name in entries:
        tolerance = 0.1 if "int8" in name or "micro" in name else 1e-4
        assert_allclose(load(run.path / "export" / name).predict(images[:8]), expected_outputs, atol=tolerance)
    assert entries["model.onnx"][metric_name] == pytest.approx(score, abs=1e-4)
    assert metric_name.capitalize() in (run.path / "export/MODEL_CARD.md").read_text()
    assert evaluate(run.path / "export/model.onnx")[metric_name] == pytest.approx(score, abs=1e-4)

    keras.utils.save_img(image_path := tmp_path / "image.png", images[0], scale=False)
    assert main(["explain", str(run.path), str(image_path), "--json", "--out", str(tmp_path / "maps")]) == 0
    (prediction,) = json.loads(capsys.readouterr().out)
    assert_allclose(list(prediction["scores"].values()), expected_outputs[0], atol=1e-4)
    assert main(["evaluate", str(run.path)]) == 0 and f"on {run.scores['count']} images" in capsys.readouterr().out


@pytest.mark.parametrize("flip_in_turn", [False, True])
@pytest.mark.core
def test_spatial_labels_follow_flips(tmp_path, flip_in_turn):
    """Labels that stayed put would be wrong for half the images, and the best prediction would be the center."""
    settings = {**SETTINGS, "pretrain_epochs": 0, "flip": True, "flip_in_turn": flip_in_turn}
    run = train(make_dataset("position"), tmp_path / "run", task="position", report=False, **settings)
    assert run.scores["mean_absolute_error"] < 0.07


@pytest.mark.slow
def test_tune_minimizes_primary_metric_where_lower_is_better(tmp_path):
    fixed = {"depth": 1, "width": 1.0, "kernel_size": 3, "dropout": 0.0, "cutout": 0.0}
    settings = {**SETTINGS, **fixed, "pretrain_epochs": 0, "space": {"learning_rate": [1e-6, 0.1]}}
    best_run = tune(make_dataset("position"), tmp_path / "search", task="position", trials=2, **settings)
    assert best_run.settings.learning_rate == 0.1


@pytest.mark.parametrize("setting", [{"skip_easy": 0.25}, {"balance": True}, {"label_smoothing": 0.1}])
def test_train_rejects_setting_that_task_does_not_support(tmp_path, setting):
    with pytest.raises(NINError, match=f"`{next(iter(setting))}` does not apply to the task 'position'"):
        train(make_dataset("position"), tmp_path / "run", task="position", **setting)


def test_train_rejects_unknown_task_and_lists_installed_ones(tmp_path):
    with pytest.raises(NINError, match="multiclass, multilabel, position"):
        train(make_dataset("position"), tmp_path / "run", task="regression")
