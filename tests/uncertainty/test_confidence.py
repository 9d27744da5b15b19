"""Calibration, out-of-distribution (OOD) detection, thresholds and label errors."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from nin_keras import NINError, build_mpnin, evaluate, load, train
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import load_data
from nin_keras.data.splits import split_calibration_holdout
from nin_keras.inference.evaluation import load_evaluation_data
from nin_keras.models.transfer import load_network
from nin_keras.tasks import MULTICLASS, MULTILABEL
from nin_keras.training.batches import TrainingBatches
from nin_keras.uncertainty.calibration import fit_calibration
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, TWO_BLOCKS, make_square_images, read_csv


def test_fit_calibration_recovers_true_logits():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(0, 2, (6000, 4))
    labels = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(axis=1)
    calibration = MULTICLASS.fit_calibration(true_logits / 3, np.eye(4)[labels])
    assert calibration.scale == pytest.approx(3, rel=0.05) and not calibration.offsets.any()
    multi_hot = rng.random(true_logits.shape) < special.expit(true_logits)
    uncalibrated_logits = 2 * true_logits + [1, -2, 0, 0]
    calibration = MULTILABEL.fit_calibration(uncalibrated_logits, multi_hot)
    assert_allclose(calibration(uncalibrated_logits), true_logits, atol=0.3)


@pytest.mark.parametrize(("sample_count", "max_confidence"), [(1, 0.9), (3, 0.9), (10, 0.95), (100, 0.995)])
@pytest.mark.parametrize("logit_scale", [1, 30])
def test_fit_calibration_limits_confidence_for_small_sample_count(sample_count, max_confidence, logit_scale):
    targets = np.eye(2)[np.arange(sample_count) % 2]
    calibration = fit_calibration(MULTICLASS, logit_scale * targets, targets)
    assert 0.5 < special.softmax(calibration(logit_scale * targets), axis=1).max() < max_confidence


def test_calibration_holdout_has_whole_groups_and_is_excluded_from_batches():
    dataset = load_data(make_square_images(240))
    dataset = replace(dataset, splits=replace(dataset.splits, group_ids=np.arange(240) // 6))
    previously_trained_hashes = dataset.images.source_hashes[:120].tolist()
    dataset = split_calibration_holdout(dataset, 0.125, previously_trained_hashes)
    holdout_indices = dataset.splits.calibration_holdout
    assert len(holdout_indices) == 30 and holdout_indices.min() >= 120
    assert set(np.bincount(holdout_indices // 6)) == {0, 6}
    batches = TrainingBatches(dataset, 30, 7, (0,), balance=False)
    sampled_images = {image.tobytes() for step in range(7) for image in batches[step][0]}
    holdout_images = {image.tobytes() for image in dataset.images.read(holdout_indices)}
    assert len(sampled_images) == 210 and not sampled_images & holdout_images


@pytest.fixture(scope="module")
def noisy_label_data():
    """Every 30th label is incorrect."""
    x, y = make_square_images(900)
    y[::30] = (y[::30] + 1) % 3
    return {"x_train": x[:600], "y_train": y[:600], "x_test": x[600:], "y_test": y[600:], "class_names": CLASS_NAMES}


@pytest.fixture(scope="module")
def noisy_label_run(noisy_label_data, tmp_path_factory):
    return train(noisy_label_data, tmp_path_factory.mktemp("runs") / "run", **{**FAST_SETTINGS, "epochs": 4})


@pytest.mark.core
def test_train_folds_calibration_into_weights(noisy_label_run, noisy_label_data):
    run, x = noisy_label_run, noisy_label_data["x_test"]
    network, classifier = load_network(run), load(run, runtime="keras")
    probabilities = np.array(network.predict_on_batch(x))
    # Without calibration, label smoothing would give a mean confidence of 0.87.
    assert probabilities.max(axis=1).mean() == pytest.approx(run.accuracy, abs=0.05) and run.accuracy > 0.95
    assert_allclose(special.softmax(classifier.class_maps(x).mean(axis=(1, 2)), axis=1), probabilities, atol=1e-4)
    kernel, bias = network.get_weights()[-2:]
    assert_allclose(special.softmax(classifier.embed(x) @ kernel[0, 0] + bias, axis=1), probabilities, atol=1e-4)
    split_hashes = run.read_split_hashes()
    assert len(split_hashes["spared"]) == 75 and set(split_hashes["spared"]) < set(split_hashes["train"])

    threshold_curve = evaluate(run, noisy_label_data, runtime="keras")["tradeoff"]
    is_predicted_red, is_red = probabilities[:, 2:] >= threshold_curve["thresholds"], noisy_label_data["y_test"] == 2
    assert threshold_curve["missed"]["red"] == (~is_predicted_red[is_red]).sum(axis=0).tolist()
    assert threshold_curve["falsely_caught"]["red"] == is_predicted_red[~is_red].sum(axis=0).tolist()


def test_train_lists_label_errors_in_suspects_csv(noisy_label_run):
    listed_names = {row["name"] for row in read_csv(noisy_label_run.path / "suspects.csv")}
    assert listed_names <= {f"x_train[{index}]" for index in range(0, 600, 30)} and len(listed_names) >= 12


@pytest.mark.core
def test_ood_score_flags_ood_images_until_weights_change(noisy_label_run, noisy_label_data, tmp_path):
    run, x = noisy_label_run, noisy_label_data["x_test"]
    classifier, noise = load(run), np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), "uint8")
    assert np.mean(classifier.unfamiliarity(x) > 1) == run.scores["unfamiliar"] < 0.08
    assert np.mean(classifier.unfamiliarity(255 - x) > 1) > 0.95
    assert (classifier.unfamiliarity(np.concatenate([noise, 0 * noise, 0 * noise + 255])) > 1).all()

    network = keras.saving.load_model(run.path / "model.keras")
    network.save(tmp_path / "copy.keras")
    assert_allclose(load(tmp_path / "copy.keras").unfamiliarity(x), load(run, runtime="keras").unfamiliarity(x))
    build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS).load_weights(run.path / "model.keras")
    network.weights[0].assign(2 * network.weights[0])
    with pytest.raises(NINError, match="no unfamiliarity score"):
        load(network).unfamiliarity(x)


def test_train_calibrates_on_validation_split_only_with_test_split(run, tmp_path):
    dataset, _ = load_evaluation_data(run, load(run), run, None, LabelOptions(), verbose=False)
    validation_hashes = dataset.images.source_hashes[dataset.splits["validation"]].tolist()
    assert not set(run.read_split_hashes()["spared"]) & set(validation_hashes)
    x, y = make_square_images(90)
    data = {
        f"{prefix}_{split}": array[offset::3]
        for offset, split in enumerate(("train", "val", "test"))
        for prefix, array in zip("xy", (x[np.argsort(y)], np.sort(y)), strict=True)
    }
    three_split_run = train(data, tmp_path, **FAST_SETTINGS, report=False)
    assert "spared" not in three_split_run.read_split_hashes() and three_split_run.settings.calibration_fraction == 0
