import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from nin_keras import NINError, evaluate, export, load, train
from nin_keras.cli.main import main
from nin_keras.config.model_spec import ModelSpec
from nin_keras.exporters.exporting import ExportJob
from nin_keras.exporters.thresholds import fit_export_thresholds
from nin_keras.tasks import get_task
from nin_keras.tasks.operating_point import ThresholdSamples, count_allowed_misses, fit_operating_point
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, make_square_images, run_python, write_image_directory

SPEC = ModelSpec(("a", "b", "c"), (8, 8))


def draw_samples(task_name, count, rng):
    """The classes overlap, so the default rule finds about 60% of each."""
    classes = np.arange(count) % 3
    probabilities = get_task(task_name).apply_activation(rng.normal(0, 1, (count, 3)) + np.eye(3)[classes] - 0.7)
    labels = classes if task_name == "multiclass" else np.eye(3, dtype=bool)[classes]
    return ThresholdSamples(probabilities.astype("float32"), labels, np.arange(count))


def compute_recall(task_name, thresholds, samples, class_index):
    task = get_task(task_name, thresholds)
    is_predicted = task.has_class(task.decode_targets(samples.probabilities), class_index)
    return is_predicted[task.has_class(samples.labels, class_index)].mean()


@pytest.mark.parametrize("sample_count", [16, 29, 30, 100, 1000])
def test_count_allowed_misses_matches_beta_distribution_of_order_statistic(sample_count):
    def compute_confidence(miss_count):
        return stats.beta(sample_count - miss_count, miss_count + 1).sf(0.9)

    miss_count = count_allowed_misses(sample_count, 0.9)
    assert compute_confidence(miss_count) >= 0.8 > compute_confidence(miss_count + 1)


@pytest.mark.parametrize("task_name", ["multiclass", "multilabel"])
def test_threshold_reaches_target_on_new_images_four_times_in_five(task_name):
    rng = np.random.default_rng(0)
    new_samples, recalls = draw_samples(task_name, 60_000, rng), []
    for _ in range(400):
        spec = fit_operating_point(SPEC, task_name, draw_samples(task_name, 90, rng), {"b": 0.9}, "")
        recalls.append(compute_recall(task_name, spec.thresholds, new_samples, 1))
    assert 0.75 < np.mean(np.array(recalls) >= 0.9) < 0.92


def test_thresholds_meet_two_targets_or_raise_if_they_conflict():
    samples = draw_samples("multiclass", 600, np.random.default_rng(0))
    spec = fit_operating_point(SPEC, "multiclass", samples, {"a": 0.65, "B": 0.7}, "")
    assert compute_recall("multiclass", spec.thresholds, samples, 0) > 0.65
    assert compute_recall("multiclass", spec.thresholds, samples, 1) > 0.7
    with pytest.raises(NINError, match="No thresholds"):
        fit_operating_point(SPEC, "multiclass", samples, {"a": 0.95, "b": 0.95}, "")


def test_threshold_does_not_rise_without_removing_false_positives():
    labels = np.arange(90) % 3
    samples = ThresholdSamples(0.1 + 0.7 * np.eye(3)[labels], labels, np.arange(90))
    assert fit_operating_point(SPEC, "multiclass", samples, {"a": 0.5}, "").thresholds == (1 / 3,) * 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("red=0.95", "at least 32 images .* 64 training images"),
        ("pink=0.9", "'pink'"),
        ("red=90", "below 1"),
        ("red", "crack=0.9"),
    ],
)
def test_train_rejects_target_recall_before_training(value, message, image_directory, tmp_path):
    with pytest.raises(NINError, match=message):
        train(image_directory, tmp_path / "run", target_recall=value, **FAST_SETTINGS)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_stored_threshold_is_applied_by_run_exports_and_client(tmp_path, capsys):
    x, y = make_square_images(600)
    y[(y == 1) & (np.arange(600) % 4 == 0)] = 2  # a fifth of the red class looks green
    directory = write_image_directory(tmp_path / "photos", x[:300], y[:300])
    run = train(directory, tmp_path / "run", target_recall={"red": 0.95}, **{**FAST_SETTINGS, "epochs": 8})
    new_data = {"x_test": x[300:], "y_test": y[300:], "class_names": CLASS_NAMES}
    probabilities = load(run).predict(x[300:])
    assert np.mean(probabilities.argmax(axis=1)[y[300:] == 2] == 2) < 0.85
    assert evaluate(run, new_data)["per_class"]["red"]["recall"] > 0.9
    assert abs(probabilities[:, 2].mean() - np.mean(y == 2)) < 0.06
    assert "fitted for a recall of 95.0%" in (run.path / "report.html").read_text()

    arguments = ["export", str(run.path), "--format", "onnx,savedmodel", "--target-recall"]
    assert main([*arguments, "blue=0.99"]) == 1 and "at least 161 images" in capsys.readouterr().err
    assert main([*arguments, "green=0.6"]) == 0
    classifier = load(run.path / "export/model.onnx")
    assert classifier.facts["operating_point"]["target_recall"] == {"green": 0.6}
    paths = sorted(directory.glob("*/*"))[::10]
    expected = classifier.labels(paths)
    assert expected != load(run).labels(paths)
    lines = run_python("onnx_client.py", "model.onnx", *paths, cwd=run.path / "export").stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == expected
    (labels,) = load(run.path / "export/savedmodel").run_encoded([path.read_bytes() for path in paths], ["label"])
    assert [label.decode() for label in labels] == expected

    files = export(
        run, formats="tflite", target_recall="red=0.95", data=write_image_directory(tmp_path / "new", x[300:], y[300:])
    )
    assert files["model.tflite"]["thresholds"] not in (classifier.facts["thresholds"], load(run).facts["thresholds"])
    assert files["model.tflite"]["held_out"] is False
    assert "came from another model" in capsys.readouterr().err
    assert json.loads((run.path / "run.json").read_text())["settings"]["target_recall"] == {"red": 0.95}


def test_export_does_not_fit_threshold_to_images_that_score_the_run(run, image_directory, tmp_path):
    directory = shutil.copytree(image_directory, tmp_path / "copy")
    Image.fromarray(make_square_images(3, seed=9)[0][2]).save(directory / "red/new.png")
    job = ExportJob(
        run.path / "model.keras", run, directory, ["onnx"], [], tmp_path, tmp_path, target_recall={"red": 0.8}
    )
    with pytest.raises(NINError, match=r"at least 8 images .* there are 1\."):
        fit_export_thresholds(replace(SPEC, class_names=tuple(CLASS_NAMES)), load(run), job)
