"""A model that the user's Keras code trained is exported with its training preprocessing, or rejected."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import (
    ConvMuon,
    ImageRule,
    NINError,
    StagewisePretraining,
    build_mpnin,
    evaluate,
    export,
    image_batches,
    load,
)
from nin_keras.data.loaders import infer_loader_image_rule
from nin_keras.exporters.sanity_checks import check_training_pixel_scale
from nin_keras.layers import Classification
from tests.helpers import (
    CLASS_NAMES,
    TWO_BLOCKS,
    convert_to_onnx,
    make_square_images,
    randomize_weights,
    run_python,
    write_image_directory,
)

X, Y = make_square_images(96)


def fit_model(*data, class_count=3, epochs=6, callbacks=(), learning_rate=0.05, **options):
    model = build_mpnin((16, 16, 3), class_count, blocks=TWO_BLOCKS, **options)
    model.compile(ConvMuon(learning_rate), "sparse_categorical_crossentropy")
    model.fit(*data, epochs=epochs, callbacks=list(callbacks), shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def noisy_image_directory(tmp_path_factory):
    """Non-square images with noise that an antialiased resize smooths and Keras's resize does not."""
    x, y = make_square_images(48, 90)
    return write_image_directory(tmp_path_factory.mktemp("noisy"), x[:, :61], y)


@pytest.mark.parametrize("dense_activation", [None, "sigmoid", "softmax"])
def test_export_preserves_final_activation(dense_activation, tmp_path):
    model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, classifier_activation="sigmoid")
    if dense_activation:
        outputs = keras.layers.Dense(3, dense_activation)(model.layers[-2].output)
        model = keras.Model(model.input, Classification(CLASS_NAMES, (16, 16), None)(outputs))
    convert_to_onnx(randomize_weights(model), None, tmp_path)
    for deployed in (model, tmp_path / "model.onnx"):
        assert_allclose(load(deployed).predict(X[:4]), model(X[:4]), atol=1e-4)


@pytest.mark.slow
def test_export_infers_image_rule_and_class_names_from_keras_dataset(noisy_image_directory, tmp_path):
    data = keras.utils.image_dataset_from_directory(noisy_image_directory, image_size=(16, 16), batch_size=8)
    model = fit_model(data)
    export(model, tmp_path, "onnx,savedmodel", data=data)
    unshuffled_data = keras.utils.image_dataset_from_directory(
        noisy_image_directory, image_size=(16, 16), shuffle=False
    )
    expected, deployed = model.predict(unshuffled_data, verbose=0), load(tmp_path / "model.onnx")
    assert deployed.class_names == CLASS_NAMES
    assert_allclose(deployed.predict(unshuffled_data.file_paths), expected, atol=0.01)
    line = run_python("onnx_client.py", "model.onnx", unshuffled_data.file_paths[0], cwd=tmp_path).stdout
    assert float(line.split("\t")[2]) == pytest.approx(expected[0].max(), abs=0.01)
    with pytest.raises(NINError, match="before any `cache`"):
        export(model, tmp_path, data=data.cache())


@pytest.mark.parametrize(
    ("options", "resize", "fit"),
    [
        ({"interpolation": "nearest", "crop_to_aspect_ratio": True}, "nearest", "crop"),
        ({"interpolation": "bicubic", "color_mode": "grayscale"}, "bicubic", "stretch"),
        ({"pad_to_aspect_ratio": True}, "bilinear", "pad"),
    ],
)
def test_infer_loader_image_rule_matches_loader_options(noisy_image_directory, options, resize, fit):
    data = keras.utils.image_dataset_from_directory(noisy_image_directory, image_size=(16, 20), batch_size=4, **options)
    assert infer_loader_image_rule(data) == ImageRule(resize, fit, upright=False, background=None)


def test_stagewise_pretraining_stores_image_rule_and_class_names_in_model(noisy_image_directory, tmp_path):
    data = keras.utils.image_dataset_from_directory(noisy_image_directory, image_size=(16, 16))
    fit_model(data, epochs=1, callbacks=[StagewisePretraining(data)]).save(tmp_path / "model.keras")
    classifier = load(tmp_path / "model.keras")
    assert classifier.class_names == CLASS_NAMES and classifier.image_rule.resize == "bilinear"


@pytest.mark.slow
def test_export_preserves_accuracy_of_model_trained_on_image_batches(noisy_image_directory, tmp_path):
    training, validation = image_batches(noisy_image_directory, 16, 8)
    first_batch = training[0][0]
    model = fit_model(training, class_names=training.class_names, image_rule=training.image_rule)
    assert len(training) == 5 and not np.array_equal(first_batch, training[0][0])
    assert export(model, tmp_path, "onnx", data=validation)["model.onnx"]["accuracy"] == 1
    assert evaluate(tmp_path / "model.onnx", noisy_image_directory)["accuracy"] > 0.95


@pytest.mark.parametrize("order", [sorted(range(12), key=str), list(range(12))], ids=["Keras's", "numeric"])
def test_evaluate_infers_class_order_for_model_without_class_names(order, tmp_path, capsys):
    y = np.arange(240) % 12
    colors = np.stack([y % 2 * 180, y // 2 % 2 * 180, y // 4 * 90], axis=1)
    x = (colors[:, None, None] + np.random.default_rng(0).integers(0, 60, (240, 16, 16, 3))).astype("uint8")
    labeled_directory = write_image_directory(tmp_path / "images", x, y, [str(class_index) for class_index in order])
    log = convert_to_onnx(fit_model(x, y, class_count=12, epochs=15), None, tmp_path)
    assert "without class_names" in log and "assumes" in log
    assert evaluate(tmp_path / "model.onnx", labeled_directory)["accuracy"] > 0.9
    assert "without class_names" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("x", "options", "data", "message"),
    [
        (X / 255, {}, (X, Y), "0-1"),
        (X / 255, {}, None, "trained on the scale 0-1"),
        (X, {}, (X, np.arange(96) // 32), "at chance"),
        (
            X,
            {"class_names": ["blue", "red", "green"]},
            {"x_train": X, "y_train": Y, "class_names": CLASS_NAMES},
            "order",
        ),
    ],
)
def test_export_rejects_model_with_wrong_pixel_scale_or_class_order(x, options, data, message, tmp_path):
    # The rate decays to zero, so that batch norm's statistics match the final weights on every processor.
    schedule = keras.optimizers.schedules.CosineDecay(0.05, decay_steps=45)
    model = fit_model(x, Y, epochs=25, learning_rate=schedule, **options)
    with pytest.raises(NINError, match=message):
        convert_to_onnx(model, data, tmp_path)


@pytest.mark.parametrize(("mean_pixel", "is_rejected"), [(-20, True), (3, True), (30, False)])
def test_pixel_scale_check_reads_mean_pixel_from_batch_norm(mean_pixel, is_rejected):
    model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS)
    for _ in range(60):
        model(np.full((2, 16, 16, 3), mean_pixel, "float32"), training=True)
    with pytest.raises(NINError, match="trained on the scale 0-1") if is_rejected else nullcontext():
        check_training_pixel_scale(model, (16, 16, 3))
