"""The builder options that Keras applications have, and heads that the user adds."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import (
    ConvMuon,
    NINError,
    StagewisePretraining,
    build_alexnet,
    build_cnn,
    build_dsn,
    build_maxout,
    build_mpnin,
    build_nin,
    evaluate,
    load,
    pretrain,
)
from tests.helpers import TWO_BLOCKS, convert_to_onnx, make_square_images, randomize_weights, write_image_directory

X, Y = make_square_images(96)
IS_RED = (Y == 2).astype("float32")
BUILDERS = {
    "nin": lambda **options: build_nin((16, 16, 3), blocks=TWO_BLOCKS, **options),
    "dense": lambda **options: build_nin((16, 16, 3), blocks=TWO_BLOCKS, head="dense", head_dropconnect=0.5, **options),
    "cnn": lambda **options: build_cnn((16, 16, 3), width=0.125, head="gap", **options),
    "dsn": lambda **options: build_dsn((16, 16, 3), blocks=TWO_BLOCKS, companion_loss=None, **options),
    "alexnet": lambda **options: build_alexnet((16, 16, 3), **options),
    "maxout": lambda **options: build_maxout((28, 28, 3), preset="mnist", **options),
}


def build_custom_backbone():
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(12, 3, activation="relu")])


@pytest.mark.parametrize("name", BUILDERS)
def test_kernel_regularizer_penalizes_every_kernel_and_is_saved(name, tmp_path):
    BUILDERS[name](num_classes=3, kernel_regularizer=keras.regularizers.L2(0.1)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    squared_sum = sum(np.square(weight).sum() for weight in model.get_weights() if weight.ndim > 1)
    assert_allclose(float(sum(model.losses)), 0.1 * squared_sum, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [("nin", (8, 8, 8)), ("cnn", (2, 2, 8)), ("alexnet", (2, 2, 64)), ("maxout", (3, 3, 24))],
)
def test_include_top_false_returns_last_hidden_feature_maps(name, expected_shape):
    assert BUILDERS[name](include_top=False).output_shape[1:] == expected_shape


def test_include_top_false_keeps_pretrained_features():
    images = make_square_images(4, 32)[0]
    feature_maps = build_mpnin(weights="tiny-cifar10", include_top=False).predict_on_batch(images)
    assert_allclose(feature_maps.mean(axis=(1, 2)), load("tiny-cifar10").embed(images), atol=1e-4)


@pytest.mark.core
def test_compute_activations_matches_numpy_inside_block():
    model = randomize_weights(build_nin((16, 16, 3), 3, blocks=TWO_BLOCKS))
    block = model.get_layer("block_1")
    first, second = keras.Model(model.input, block.compute_activations(block.input)).predict_on_batch(X[:2])
    kernel, bias = block.convs[1].get_weights()
    assert_allclose(second, np.maximum(first @ kernel[0, 0] + bias, 0), atol=1e-4)
    assert_allclose(second, keras.Model(model.input, block.output).predict_on_batch(X[:2]), atol=1e-5)


def test_headless_model_pretrains_and_with_dense_head_explains_and_exports(tmp_path):
    base = build_mpnin((16, 16, 3), blocks=TWO_BLOCKS, include_top=False, kernel_regularizer="l2")
    with pytest.raises(NINError, match="Add a head"):
        load(base)
    assert pretrain(base, X, Y, epochs=8, verbose=False)["block_2"]["accuracy"][-1] > 0.8
    dense = keras.layers.Dense(3, activation="softmax")
    pooling = keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((16, 16, 3)), base, pooling, keras.layers.Dropout(0.1), dense])
    base.trainable = False
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    model.fit(X, Y, epochs=10, verbose=0)
    convert_to_onnx(model, (X, Y), tmp_path)
    classifier, (kernel, bias) = load(tmp_path / "model.onnx"), dense.get_weights()
    assert_allclose(classifier.predict(X), model.predict_on_batch(X), atol=1e-4)
    assert_allclose(classifier.class_maps(X), base.predict_on_batch(X) @ kernel + bias, atol=1e-3)


def test_model_without_activation_or_logit_loss_is_not_taken_for_classifier():
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)])
    with pytest.raises(NINError, match="no class names"):
        load(model)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    assert_allclose(load(model).predict(X)[:, 1:], keras.ops.sigmoid(model(X.astype("float32"))), atol=1e-5)
    model.add(keras.layers.Dense(3))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert_allclose(load(model).predict(X), keras.ops.softmax(model(X.astype("float32"))), atol=1e-4)


@pytest.mark.parametrize("has_backbone", [False, True])
def test_single_sigmoid_output_pretrains_explains_and_exports_as_two_classes(has_backbone, tmp_path):
    options = {"backbone": build_custom_backbone()} if has_backbone else {"blocks": TWO_BLOCKS}
    model = build_mpnin((16, 16, 3), 1, class_names=["red"], classifier_activation="sigmoid", **options)
    model.compile(ConvMuon(0.001), "binary_crossentropy")
    stages = StagewisePretraining(X, IS_RED, epochs=0 if has_backbone else 10, batch_size=16)
    model.fit(X, IS_RED, callbacks=[stages], verbose=0)
    assert model.output_shape == (None, 1) and list(stages.histories.values())[-1]["accuracy"][-1] > 0.9

    convert_to_onnx(model, (X, IS_RED), tmp_path)
    classifier, expected = load(tmp_path / "model.onnx"), model.predict_on_batch(X)
    assert_allclose(classifier.predict(X), np.hstack([1 - expected, expected]), atol=1e-4)
    assert_allclose(keras.ops.sigmoid(classifier.class_maps(X).mean(axis=(1, 2)))[:, 1:], expected, atol=1e-4)
    assert classifier.labels(X[:3]) == ["not red", "not red", "red"]
    scores = evaluate(classifier, write_image_directory(tmp_path / "images", X, Y // 2, ["other", "red"]))
    assert scores["count"] == 96 and scores["accuracy"] == np.mean(expected[:, 0].round() == IS_RED)
