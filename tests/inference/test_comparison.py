"""Per-class intervals, top-k results, and comparing two models."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from nin_keras import NINError, evaluate, load
from nin_keras.cli.main import main
from nin_keras.tasks import MULTICLASS, MULTILABEL
from nin_keras.tasks.weak_classes import analyze_classes
from tests.helpers import CLASS_NAMES, make_square_images

RNG = np.random.default_rng(0)
LABELS = np.arange(400) % 5
PROBABILITIES = MULTICLASS.apply_activation(RNG.normal(0, 1, (400, 5)) + np.diag([3, 2, 0.2, 1, 9])[LABELS])


def test_class_intervals_match_scipy_and_widen_for_groups():
    evaluator = MULTICLASS.evaluate_outputs(LABELS, PROBABILITIES)
    matrix, scores = metrics.confusion_matrix(LABELS, PROBABILITIES.argmax(axis=1)), evaluator.compute_scores()
    for name, totals in (("precision", matrix.sum(axis=0)), ("recall", matrix.sum(axis=1))):
        expected = stats.binomtest(matrix[1, 1], totals[1]).proportion_ci(method="wilson")
        assert scores["per_class"]["1"][f"{name}_interval"] == pytest.approx(list(expected))
    tripled = MULTICLASS.evaluate_outputs(np.tile(LABELS, 3), np.tile(PROBABILITIES, (3, 1)))
    tripled_scores = tripled.compute_scores(np.tile(np.arange(400), 3))["per_class"]["1"]
    assert tripled_scores["recall_interval"] == pytest.approx(scores["per_class"]["1"]["recall_interval"])


def test_top_k_accuracy_matches_scikit_learn():
    evaluator = MULTICLASS.evaluate_outputs(LABELS, PROBABILITIES)
    for k in (1, 2, 4):
        assert evaluator.compute_top_k_accuracy(k) == metrics.top_k_accuracy_score(LABELS, PROBABILITIES, k=k)
    with pytest.raises(NINError, match="one label per image"):
        MULTILABEL.evaluate_outputs(PROBABILITIES > 0.3, PROBABILITIES).compute_top_k_accuracy(2)


def test_analyze_classes_names_weakest_classes_and_missing_images():
    evaluator = MULTICLASS.evaluate_outputs(LABELS, PROBABILITIES)
    analysis = analyze_classes(evaluator, evaluator.compute_scores(), [50, 50, 10, 90, 20])
    matrix = metrics.confusion_matrix(LABELS, PROBABILITIES.argmax(axis=1))
    assert [weak_class.name for weak_class in analysis.weakest] == ["2", "3", "1", "0"]
    assert analysis.weakest[0].confused_with == str((matrix - np.diag(matrix.diagonal()))[2].argmax())
    assert analysis.short_of_training == ["2", "1", "0"]
    assert 5 < analysis.missing_held_out["3"] < 20 and "4" not in analysis.missing_held_out  # about 92 give ±10


def test_report_opens_with_weakest_classes(run):
    assert re.findall("<h2>(.*?)</h2>", (run.path / "report.html").read_text())[:2] == [
        "Weakest classes",
        "Learning curves",
    ]


def test_commands_give_top_k(run, image_directory, capsys):
    image_path = image_directory / "red/2.png"
    probabilities = load(run).predict(image_path)[0]
    expected = [CLASS_NAMES[index] for index in np.argsort(-probabilities)[:2]]
    assert main(["predict", str(run.path), str(image_path), "--top-k", "2", "--json"]) == 0
    (prediction,) = json.loads(capsys.readouterr().out)
    assert prediction["top_k"] == load(run).top_k(image_path, 2)[0]
    assert main(["predict", str(run.path), str(image_path), "--top-k", "2"]) == 0
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == expected
    assert main(["evaluate", str(run.path), "--top-k", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["top_k_accuracy"] == 1
    assert main(["predict", str(run.path), str(image_path), "--top-k", "0"]) == 1


def test_compare_to_gives_paired_difference_and_changes_by_class_name(run):
    classifier = load(run)

    def run_other_model(batch, names):
        """The classes are in reverse order, and red becomes green in images that start with an even value."""
        probabilities, *other_outputs = classifier.run(batch, names)
        is_changed = (probabilities.argmax(axis=1) == 2) & (batch[:, -1, -1, 0] % 2 == 0)
        return [np.where(is_changed[:, None], [0.0, 1, 0], probabilities)[:, ::-1], *other_outputs]

    other = replace(classifier, facts={**classifier.facts, "class_names": CLASS_NAMES[::-1]}, run=run_other_model)
    x, y = make_square_images(300, seed=5)
    data = {"x_test": x, "y_test": y, "class_names": CLASS_NAMES}
    comparison = evaluate(other, data, compare_to=run)["comparison"]
    true_labels, labels, run_labels = (
        np.array(CLASS_NAMES)[y],
        np.array(other.labels(x)),
        np.array(classifier.labels(x)),
    )
    differences = (labels == true_labels).astype(int) - (run_labels == true_labels)
    assert comparison["difference"] == pytest.approx(differences.mean()) and differences.mean() < -0.1
    assert comparison["interval"] == pytest.approx(
        stats.norm.interval(0.95, differences.mean(), stats.sem(differences)), abs=0.005
    )
    assert list(comparison["worse_classes"]) == ["red"]
    changed_names = [f"x_test[{index}]" for index in np.flatnonzero(labels != run_labels)]
    assert [image["name"] for image in comparison["changed_images"]] == changed_names
    assert comparison["changed_class_indices"] == {"red": [2, 0], "blue": [0, 2]}


def test_compare_to_uses_only_images_that_neither_model_has_seen(run, image_directory, capsys):
    model = replace(load(run))  # it has no training record, so all 120 images are scored
    evaluation = evaluate(model, image_directory, compare_to=run)
    assert (evaluation["count"], evaluation["comparison"]["count"]) == (120, 24)
    assert evaluation["comparison"]["held_out"] is None
    assert main(["evaluate", str(run.path), "--compare-to", str(run.path / "model.keras")]) == 0
    assert "on 24 images" in (output := capsys.readouterr().out) and "within noise" in output


def test_compare_to_matches_numbered_classes_with_named_ones(run):
    classifier = load(run)
    numbered = replace(classifier, facts={**classifier.facts, "class_names": ["0", "1", "2"]})
    comparison = evaluate(numbered, make_square_images(30, seed=5), compare_to=run)["comparison"]
    assert not (comparison["changed_images"] or comparison["changed_class_indices"] or comparison["worse_classes"])
