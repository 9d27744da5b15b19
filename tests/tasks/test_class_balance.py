"""Probabilities and labels for imbalanced classes, compared with the Bayes classifier of a known distribution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from nin_keras import evaluate, load, train
from nin_keras.config.settings import normalize_overrides
from nin_keras.data.sources import build_manifest
from nin_keras.inference.heatmaps import compute_heatmap
from nin_keras.tasks import MULTICLASS
from nin_keras.training.building import build_network
from nin_keras.workflows.plan import create_plan
from tests.helpers import FAST_SETTINGS

DEFECT_RATE, SEPARATION = 0.05, 2.0


def generate_samples(sample_count, seed):
    """Return images whose brightness is Gaussian in each class, their labels, and the true probability of a defect."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(sample_count) < DEFECT_RATE).astype(int)
    brightness = rng.normal(SEPARATION * labels)
    pixels = 110 + 20 * brightness[:, None, None, None] + rng.normal(0, 4, (sample_count, 8, 8, 1))
    log_odds = special.logit(DEFECT_RATE) + SEPARATION * (brightness - SEPARATION / 2)
    return pixels.clip(0, 255).astype("uint8"), labels, special.expit(log_odds)


DATA = tuple(generate_samples(sample_count, seed)[:2] for seed, sample_count in enumerate((4000, 4000)))
SETTINGS = {**FAST_SETTINGS, "batch_size": 64, "epochs": 3, "report": False}


@pytest.fixture(scope="module")
def balanced_run(tmp_path_factory):
    return train(DATA, tmp_path_factory.mktemp("runs") / "run", **SETTINGS)


def test_balanced_run_gives_true_probabilities_and_keeps_minority_recall(balanced_run):
    images, labels, expected = generate_samples(10_000, seed=2)
    classifier = load(balanced_run)
    actual, is_predicted_positive = classifier.predict(images)[:, 1], np.array(classifier.labels(images)) == "1"
    assert balanced_run.settings.balance and actual.mean() == pytest.approx(DEFECT_RATE, abs=0.015)
    assert actual[expected > 0.3].mean() == pytest.approx(expected[expected > 0.3].mean(), abs=0.15)
    assert np.array_equal(is_predicted_positive, actual > classifier.facts["thresholds"][1])
    assert is_predicted_positive[labels == 1].mean() > 0.75  # an argmax would have a recall of 0.32
    logits = classifier.class_maps(images[:9]).mean(axis=(1, 2))
    assert_allclose(special.softmax(logits, axis=1)[:, 1], actual[:9], 1e-3)
    borderline_maps = classifier.class_maps(images[is_predicted_positive][actual[is_predicted_positive].argmin()])[0]
    assert compute_heatmap(borderline_maps, 1, classifier.task).max() == 1


def test_evaluate_reports_class_calibration_error_and_no_chance_warning_for_balanced_run(balanced_run):
    scores, classifier = evaluate(balanced_run, DATA), load(balanced_run)
    is_predicted_positive = np.array(classifier.labels(DATA[1][0])) == "1"
    mean_gap = abs(
        classifier.predict(DATA[1][0])[is_predicted_positive, 1].mean() - DATA[1][1][is_predicted_positive].mean()
    )
    assert mean_gap - 1e-6 <= scores["per_class"]["1"]["calibration_error"] < 0.1
    assert scores["accuracy"] < scores["baseline"] and "chance" not in MULTICLASS.format_summary(scores)


def test_is_at_chance_detects_constant_prediction_when_class_has_no_images():
    evaluator = MULTICLASS.create_evaluator(["a", "b", "c"])
    evaluator.update(np.arange(400) % 2, np.tile([1.0, 0.0, 0.0], (400, 1)))
    assert MULTICLASS.is_at_chance(evaluator.compute_scores())


def test_train_restores_class_prior_without_calibration_holdout(tmp_path):
    run = train(DATA, tmp_path, calibration_fraction=0, **SETTINGS)
    assert_allclose(load(run).facts["thresholds"], np.bincount(DATA[0][1]) / len(DATA[0][1]), rtol=1e-4)


def test_init_starts_from_balanced_logits(balanced_run):
    plan, images = create_plan(build_manifest(DATA), normalize_overrides({"init": balanced_run})), DATA[1][0][:500]
    initial_labels = np.argmax(build_network(plan.settings, plan.dataset)(images), axis=1)
    assert initial_labels.astype(str).tolist() == load(balanced_run, runtime="keras").labels(images)
