import numpy as np
import pytest

from nin_keras.data.sources import load_data
from nin_keras.training.batches import TrainingBatches, ValidationBatches
from tests.helpers import make_square_images


def read_epoch_images(batches):
    return np.concatenate([batches[step][0] for step in range(len(batches))])


def sort_image_bytes(images):
    return sorted(image.tobytes() for image in images)


def load_imbalanced_dataset():
    """Return 100 samples, of which the first 5 are in class 1."""
    return load_data((make_square_images(100)[0], np.arange(100) < 5))


def test_training_batches_yield_each_image_once_per_pass_and_depend_only_on_step():
    x, y = make_square_images(30)
    dataset = load_data((x, y))
    images = read_epoch_images(TrainingBatches(dataset, 4, 15, (0,), balance=False))
    assert sort_image_bytes(images[:30]) == sort_image_bytes(images[30:]) == sort_image_bytes(x)
    assert not np.array_equal(images[:30], images[30:])
    short_epoch_batches = TrainingBatches(dataset, 4, 3, (0,), balance=False)
    short_epoch_batches.start_epoch(3)
    assert np.array_equal(read_epoch_images(short_epoch_batches), images[36:48])


def test_training_batches_yield_both_orientations_in_two_passes_with_alternate_flip():
    x, y = make_square_images(30)
    dataset = load_data((x, y))
    images = read_epoch_images(TrainingBatches(dataset, 4, 15, (0,), balance=False, alternate_flip=True))
    assert sort_image_bytes(images) == sort_image_bytes([*x, *x[:, :, ::-1]])
    assert 5 < len(set(sort_image_bytes(images[:30])) & set(sort_image_bytes(x))) < 25
    assert sort_image_bytes(dataset.images.read(dataset.splits.optimization_indices)) == sort_image_bytes(x)


def test_training_batches_sample_classes_equally_with_balance():
    _, labels = TrainingBatches(load_imbalanced_dataset(), 100, 1, (0,), balance=True)[0]
    assert labels.mean() == 0.5


def test_select_hard_examples_keeps_highest_losses_and_returns_unbiased_weights():
    batches = TrainingBatches(load_data(make_square_images(200)), 10, 10, (0,), balance=False)
    losses = np.random.default_rng(0).permutation(200).astype("float32")
    weights = batches.select_hard_examples(1, losses, np.zeros(200, int))
    selected_losses = losses[batches.epoch_positions]
    assert len(set(selected_losses)) == 100 and set(selected_losses) >= set(range(120, 200))
    assert np.average(selected_losses >= 120, weights=weights) == pytest.approx(80 / 200)


def test_select_hard_examples_samples_classes_equally_with_balance():
    batches = TrainingBatches(load_imbalanced_dataset(), 20, 3, (0,), balance=True)
    weights = batches.select_hard_examples(0, np.arange(100.0), np.zeros(100, int))
    is_minority_class = batches.epoch_positions < 5
    assert is_minority_class.mean() == 0.5 and np.average(is_minority_class, weights=weights) == pytest.approx(0.5)


def test_validation_batches_give_zero_weight_to_padding():
    x, y = make_square_images(10)
    batches = ValidationBatches(load_data({"x_train": x, "y_train": y, "x_val": x, "y_val": y}), 4)
    assert [len(batches[index][0]) for index in range(3)] == [4] * 3
    assert np.concatenate([batches[index][2] for index in range(3)]).tolist() == pytest.approx([1.2] * 10 + [0, 0])
