import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import build_nin, train
from nin_keras.data.sources import load_data
from nin_keras.inference.predictions import evaluate_samples
from nin_keras.training.batches import TrainingBatches, ValidationBatches
from nin_keras.training.hard_example_mining import HardExampleSampler
from nin_keras.training.optimizers import compile_for_logits
from nin_keras.workflows import label_issues
from tests.helpers import FAST_SETTINGS, TWO_BLOCKS, are_weights_equal, load_weights, make_square_images, read_csv

pytestmark = pytest.mark.core


def check_recorded_losses():
    """Compare each recorded loss with NumPy's, at a learning rate of 0. `test_distribution.py` also calls this."""
    x, y = make_square_images(64)
    dataset = load_data({"x_train": x, "y_train": y, "x_val": x[:8] // 2, "y_val": y[:8]})
    model = build_nin((16, 16, 3), 3, blocks=TWO_BLOCKS, classifier_activation=None)
    logits = model.predict(dataset.images.read(dataset.splits.optimization_indices), verbose=0)
    sampler = HardExampleSampler(batches := TrainingBatches(dataset, 8, 5, (0,), balance=False))
    compile_for_logits(model, keras.optimizers.SGD(0.0), dataset.task, 0.0, False, [sampler.loss_tracker])
    fit_options = {"validation_data": ValidationBatches(dataset, 8), "shuffle": False, "verbose": 0}
    history = model.fit(batches, epochs=3, callbacks=[sampler], **fit_options).history
    labels = dataset.labels[dataset.splits.optimization_indices]
    assert_allclose(sampler.losses.numpy(), dataset.task.compute_cross_entropy(np.eye(3)[labels], logits), atol=1e-4)
    assert sampler.visit_counts.numpy().sum() == 3 * 5 * 8
    assert history["accuracy"][-1] == pytest.approx(np.mean(logits.argmax(axis=1) == labels), abs=0.15)


def test_sampler_records_loss_of_each_sample():
    check_recorded_losses()


@pytest.mark.parametrize(("accuracy", "is_selected_by_loss"), [(0.6, False), (0.8, True)])
def test_sampler_selects_by_visit_count_at_low_accuracy_and_by_loss_otherwise(accuracy, is_selected_by_loss):
    batches = TrainingBatches(load_data(make_square_images(200)), 10, 10, (0,), balance=False)
    sampler = HardExampleSampler(batches)
    positions = np.arange(len(batches.sample_indices))
    for variable, value in (
        (sampler.losses, positions),
        (sampler.visit_counts, positions >= 80),
        (sampler.epoch_accuracy, accuracy),
    ):
        variable.assign(np.array(value, variable.dtype))
    sampler.on_epoch_begin(3)
    assert set(positions[-80:] if is_selected_by_loss else positions[:80]) <= set(batches.epoch_positions)


def test_train_resumes_to_identical_weights_with_skip_easy(image_directory, tmp_path):
    settings = {**FAST_SETTINGS, "epochs": 4, "skip_easy": 0.4, "flip": True, "report": False}
    uninterrupted = train(image_directory, tmp_path / "uninterrupted", **settings)
    train(image_directory, tmp_path / "paused", until_epoch=2, **settings)
    resumed = train(image_directory, tmp_path / "paused", resume=True, **settings)
    assert are_weights_equal(load_weights(resumed), load_weights(uninterrupted))


def test_find_label_issues_evaluates_only_misclassified_samples_with_skip_easy(tmp_path, monkeypatch):
    x, y = make_square_images(640)
    y[:600:31] = (y[:600:31] + 1) % 3  # 3% of each class, so that their margins are far above the limit
    evaluated_indices = []

    def record_and_evaluate(classifier, dataset, sample_indices, verbose):
        evaluated_indices.extend(sample_indices)
        return evaluate_samples(classifier, dataset, sample_indices)

    monkeypatch.setattr(label_issues, "evaluate_samples", record_and_evaluate)
    data, settings = ((x[:600], y[:600]), (x[600:], y[600:])), {**FAST_SETTINGS, "epochs": 6, "skip_easy": 0.4}
    settings |= {"calibration_fraction": 0, "label_smoothing": 0.0}
    train(data, tmp_path, until_epoch=5, **settings)  # the checkpoint must keep each sample's accuracy
    run = train(data, tmp_path, resume=True, **settings)
    reported_names = {row["name"] for row in read_csv(run.path / "suspects.csv")}
    assert reported_names <= {f"x_train[{index}]" for index in range(0, 600, 31)} and len(reported_names) >= 12
    assert set(range(0, 600, 31)) <= set(evaluated_indices) and len(evaluated_indices) < 150
