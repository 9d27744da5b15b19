"""The contract of every network, built-in or custom."""

import pkgutil

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from PIL import Image

from nin_keras import MLPConv, build_dsn, load, train
from nin_keras.config.networks import NETWORKS
from nin_keras.config.presets import PRESETS
from nin_keras.exporters import worker
from nin_keras.exporters.exporting import ExportJob
from nin_keras.layers import Augmentation, Classification, GlobalAveragePooling
from nin_keras.models.graph import iterate_sublayers
from nin_keras.models.structure import ModelStructure
from nin_keras.models.supervision import unwrap_model
from nin_keras.models.transfer import load_network
from nin_keras.workflows.explain import explain_files
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, make_square_images

IMAGE_SIZE = 24


def create_custom_builder(apply_body):
    """Return a function that builds a classifier around `apply_body`, which maps images to logits."""

    def build_model():
        inputs = keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3))
        return keras.Model(inputs, Classification(CLASS_NAMES, (IMAGE_SIZE, IMAGE_SIZE))(apply_body(inputs)))

    return build_model


def apply_class_head(maps):
    return GlobalAveragePooling()(MLPConv((8, 3), 1, class_layer=True)(maps))


@create_custom_builder
def build_residual_model(inputs):
    maps = MLPConv((8, 8), 3, batch_norm=True)(inputs / 255)
    return apply_class_head(MLPConv((8, 8), 3, strides=2)(maps) + layers.Conv2D(8, 3, 2, "same")(maps))


@create_custom_builder
def build_frozen_model(inputs):
    return apply_class_head(MLPConv((8, 8), 3, strides=2, trainable=False)(layers.Rescaling(1 / 128, -1)(inputs)))


@create_custom_builder
def build_nested_model(inputs):
    base = keras.Sequential(
        [keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3)), layers.Rescaling(1 / 128, -1), MLPConv((8, 8), 3)]
    )
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(base(inputs)))


@create_custom_builder
def build_two_head_model(inputs):
    maps = layers.BatchNormalization()(layers.Conv2D(8, 3, use_bias=False)(inputs))
    return layers.GlobalAveragePooling2D()(layers.Conv2D(3, 1)(maps) + layers.Conv2D(3, 3, padding="same")(maps))


def create_builtin_builder(model, preset=None):
    image_size = 67 if preset == "imagenet" else IMAGE_SIZE
    options = {"preset": preset} if preset else {}
    if "width" in NETWORKS[model].options:
        options["width"] = 0.1
    build_model = pkgutil.resolve_name(f"nin_keras.models.{NETWORKS[model].builder}")
    return lambda: build_model((image_size, image_size, 3), 3, class_names=CLASS_NAMES, **options)


BUILDERS = {name: create_builtin_builder(name) for name in NETWORKS if name != "mpnin"}
# The omitted presets differ from these only in width and depth.
BUILDERS |= {
    preset: create_builtin_builder("mpnin", preset)
    for preset in PRESETS
    if preset not in ("svhn", "base", "large", "micro")
}
BUILDERS |= {
    "residual": build_residual_model,
    "frozen": build_frozen_model,
    "nested": build_nested_model,
    "two heads": build_two_head_model,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_network_supports_training_saving_init_explanation_and_export(name, tmp_path):
    model = BUILDERS[name]()
    x, y = make_square_images(24, unwrap_model(model).input_shape[1])
    initial_weights = [weight.numpy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    model.train_on_batch(x, y)
    assert not any(
        np.array_equal(old, new.numpy()) for old, new in zip(initial_weights, model.trainable_weights, strict=True)
    )

    keras.saving.save_model(model, tmp_path / "model.keras")
    expected, classifier = np.array(model(x)), load(tmp_path / "model.keras")
    assert_allclose(classifier.predict(x), expected, atol=1e-5)

    # Two of its classes, in reverse order, at a learning rate of 0: the new head keeps their weights.
    training_layers = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: training_layers.extend(iterate_sublayers(recorder.model))
    )
    data = {"x_train": x, "y_train": y % 2, "class_names": ["red", "blue"]}
    options = {
        "epochs": 1,
        "learning_rate": 0.0,
        "calibration_fraction": 0,
        "balance": False,
        "callbacks": [recorder],
        "report": False,
        "verbose": False,
    }
    fine_tuned = load_network(train(data, tmp_path / "run", init=tmp_path / "model.keras", **options))
    assert fine_tuned.output_shape == (None, 2) and any(isinstance(layer, Augmentation) for layer in training_layers)
    for old, new in zip(
        ModelStructure(unwrap_model(model)).get_class_weights(),
        ModelStructure(fine_tuned).get_class_weights(),
        strict=True,
    ):
        assert_allclose(new.numpy(), old.numpy()[..., [2, 0]], atol=1e-6)

    Image.fromarray(x[0]).save(tmp_path / "image.png")
    assert classifier.has_class_maps == (name not in ("cnn", "maxout", "alexnet"))
    if classifier.has_class_maps:
        (prediction,) = explain_files(classifier, [tmp_path / "image.png"], tmp_path)
        assert prediction["label"] == CLASS_NAMES[expected[0].argmax()]

    job = ExportJob(tmp_path / "model.keras", None, None, ["onnx"], [], tmp_path, tmp_path / "out")
    worker.convert_and_verify(job, print)
    assert_allclose(load(tmp_path / "model.onnx").predict(x), expected, atol=1e-4)


@pytest.mark.core
def test_map_grid_counts_stride_once_for_residual_block():
    assert load(build_residual_model()).facts["map_grid"] == {"origin": [1.0, 1.0], "step": [2.0, 2.0]}


@pytest.mark.core
def test_model_structure_counts_frozen_layers():
    structure = ModelStructure(build_frozen_model())
    assert structure.count_multiply_adds() == 12 * 12 * (27 * 8 + 8 * 8 + 8 * 8 + 8 * 3)
    assert structure.count_parameters() == build_frozen_model().count_params()


@pytest.mark.core
def test_save_model_keeps_auxiliary_classifiers_of_dsn(tmp_path):
    model = build_dsn((16, 16, 3), 3, blocks=TWO_BLOCKS)
    keras.saving.save_model(model, tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), make_square_images(2)[0]
    for expected, actual in zip(model.tapped(x), loaded.tapped(x), strict=True):
        assert_allclose(expected, actual, atol=1e-6)
