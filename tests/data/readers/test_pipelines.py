"""A `tf.data.Dataset` or a `PyDataset` as the DATA argument."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from nin_keras import NINError, build_mpnin, evaluate, image_batches, inspect, load, train
from nin_keras.data.sources import load_data
from tests.helpers import (
    CLASS_NAMES,
    FAST_SETTINGS,
    TWO_BLOCKS,
    are_weights_equal,
    load_weights,
    make_square_images,
    randomize_weights,
)

X, Y = make_square_images(60)
PAIRS = tf.data.Dataset.from_tensor_slices((X, Y))
DICTS = tf.data.Dataset.from_tensor_slices({"image": X, "label": Y, "id": np.arange(60)})


def list_samples(dataset):
    images = dataset.images.read(np.arange(len(dataset.labels)))
    return sorted(zip((image.tobytes() for image in images), dataset.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "loader",
    [PAIRS, PAIRS.shuffle(60).batch(7), DICTS, DICTS.batch(7), PAIRS.map(lambda x, y: (x, tf.one_hot(y, 3)))],
    ids=["pairs", "shuffled batches", "dicts", "batched dicts", "one-hot"],
)
def test_loader_gives_same_samples_as_arrays_in_fixed_order(loader):
    dataset = load_data(loader)
    assert list_samples(dataset) == list_samples(load_data((X, Y)))
    assert dataset.compute_fingerprint() == load_data(loader).compute_fingerprint()


def test_loader_may_have_splits_and_images_of_several_sizes():
    cropped = DICTS.map(lambda sample: {**sample, "image": sample["image"][: 14 + sample["id"] % 3]})
    assert inspect({"train": cropped, "test": DICTS.take(9)})["split_sizes"] == {"train": 60, "test": 9}
    assert load_data((cropped, cropped.take(6)), (8, 8)).images.pixels.shape == (66, 8, 8, 3)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PAIRS.repeat(), "infinite"),
        (PAIRS.take(0), "empty"),
        (PAIRS.map(lambda x, y: (x, y, 2.0)), "sample weights"),
        (PAIRS.map(lambda x, y: (x / 255, y)), "0-1"),
        (PAIRS.map(lambda x, y: {"image": x, "species": y}), "species"),
        ({"train": PAIRS, "extra": PAIRS}, "extra"),
    ],
)
def test_unusable_loader_raises_with_cause(data, message):
    with pytest.raises(NINError, match=message):
        load_data(data)


def test_train_on_directory_loader_stores_its_classes_and_resize(image_directory, tmp_path):
    def create_loaders():
        return keras.utils.image_dataset_from_directory(
            image_directory, image_size=(12, 12), interpolation="bicubic", validation_split=0.25, subset="both", seed=0
        )

    settings = {**FAST_SETTINGS, "report": False}
    train(create_loaders(), tmp_path / "run", until_epoch=1, **settings)
    run = train(create_loaders(), tmp_path / "run", resume=True, **settings)
    classifier, validation = load(run), create_loaders()[1]
    assert (classifier.class_names, classifier.input_shape) == (CLASS_NAMES, (12, 12, 3))
    assert classifier.image_rule.resize == "bicubic"
    scores = evaluate(run, validation)
    labels = zip(classifier.labels(validation.file_paths), validation.file_paths, strict=True)
    assert scores["held_out"] and scores["count"] == 30
    assert scores["accuracy"] == run.accuracy == np.mean([label == Path(path).parent.name for label, path in labels])


def test_train_takes_py_datasets_and_trains_copy_of_built_model_in_stages(image_directory, tmp_path):
    model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, kernel_regularizer=keras.regularizers.L2(1e-6))
    weights = model.get_weights()
    run = train(image_batches(image_directory), tmp_path / "run", model=model, epochs=6, report=False, verbose=False)
    assert are_weights_equal(model.get_weights(), weights) and run.accuracy > 0.9
    assert run.record["parameters"] == 3 * 9 * 8 + 64 + 8 * 9 * 8 + 3 * 16 + 8 * 3 + 3
    assert run.settings.learning_rate == 0.1 and run.settings.pretrain_epochs > 0 and evaluate(run, image_directory)
    trained = keras.saving.load_model(run.path / "model.keras")
    assert len(trained.losses) == 4
    settings = {"epochs": 1, "until_epoch": 1, "verbose": False}
    tuned_run = train((X, Y), tmp_path / "tuned", model=trained, **settings)
    assert tuned_run.settings.learning_rate == pytest.approx(0.01) and tuned_run.record["class_names"] == CLASS_NAMES


def test_train_keeps_class_layer_of_trained_model_without_class_names(tmp_path):
    model = randomize_weights(build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS))
    run = train((X, Y), tmp_path, model=model, epochs=1, until_epoch=1, verbose=False)
    assert are_weights_equal(load_weights(run.path / "checkpoints/init.keras"), model.get_weights())
