import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import nin_keras
from nin_keras import Block, NINError, build_alexnet, build_cnn, build_dsn, build_maxout, build_mpnin, build_nin, load
from nin_keras.models.structure import ModelStructure, get_output_layer
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, are_weights_equal, make_square_images, randomize_weights, run_python

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("build", "shape", "class_count", "preset", "expected_count"),
    [
        (build_nin, (32, 32, 3), 10, "cifar", 966_986),
        (build_nin, (32, 32, 3), 100, "cifar", 984_356),
        (build_nin, (32, 32, 3), 10, "svhn", 1_986_026),
        (build_nin, (28, 28, 1), 10, "mnist", 349_674),
        (build_nin, (224, 224, 3), 1000, "imagenet", 7_595_176),
        (build_maxout, (32, 32, 3), 10, "cifar", 16_247_830),
        (build_maxout, (28, 28, 1), 10, "mnist", 418_714),
        (build_alexnet, (227, 227, 3), 1000, "original", 60_965_224),
    ],
)
def test_builders_match_published_parameter_counts(build, shape, class_count, preset, expected_count):
    assert build(shape, class_count, preset).count_params() == expected_count


@pytest.mark.parametrize(("preset", "expected_millions"), [("tiny", 27), ("base", 117), ("large", 583), ("cifar", 222)])
def test_count_multiply_adds_matches_expected_value_for_preset(preset, expected_millions):
    assert round(ModelStructure(build_mpnin(preset=preset)).count_multiply_adds() / 1e6) == expected_millions


def test_build_nin_produces_expected_feature_map_sizes():
    blocks = ModelStructure(build_nin((224, 224, 3), 2, "imagenet", width=0.1)).blocks
    assert [block.output.shape[1] for block in blocks] == [54, 27, 13, 6]
    for image_size, expected_map_size in ((28, 7), (64, 8), (128, 8), (224, 7)):
        blocks = ModelStructure(build_nin((image_size, image_size, 3), 2, "tiny", width=0.1)).blocks
        assert blocks[-1].output.shape[1] == expected_map_size


@pytest.mark.parametrize("shape", [(16, 16, 3), (21, 40, 1)])
def test_class_maps_have_logits_as_spatial_means(shape):
    model = randomize_weights(build_mpnin(shape, 4, blocks=TWO_BLOCKS, classifier_activation=None))
    images = np.random.default_rng(0).integers(0, 256, (3, *shape), dtype="uint8")
    assert_allclose(nin_keras.class_maps(model, images).mean(axis=(1, 2)), model(images), atol=1e-4)


def test_build_mpnin_accepts_any_image_size_when_input_size_is_none():
    model = build_mpnin((None, None, 3), 5, "tiny", width=0.25)
    assert [tuple(model(np.ones((1, *size, 3))).shape) for size in ((20, 50), (64, 64))] == [(1, 5)] * 2
    assert load(model).input_shape == (32, 32, 3)


def test_build_nin_accepts_custom_blocks():
    model = build_nin((8, 8, 1), 2, blocks=[Block((4, 3), 5, "max"), {"filters": [6], "kernel_size": 1}])
    assert model.count_params() == (25 * 4 + 4) + (4 * 3 + 3) + (3 * 6 + 6) + (6 * 2 + 2)


@pytest.mark.slow
def test_saved_models_load_in_new_process_on_other_backend(tmp_path):
    x, _ = make_square_images(2, 32)
    np.save(tmp_path / "x.npy", x)
    models = [
        build_mpnin((32, 32, 3), 3, "tiny", width=0.25, class_names=CLASS_NAMES),
        build_cnn((32, 32, 3), 3, head_dropconnect=0.5, class_names=CLASS_NAMES),
        build_alexnet((32, 32, 3), 3, class_names=CLASS_NAMES),
        build_maxout((32, 32, 3), 3, "mnist", class_names=CLASS_NAMES),
        build_dsn((32, 32, 3), 3, blocks=TWO_BLOCKS, class_names=CLASS_NAMES),
    ]
    for index, model in enumerate(models):
        randomize_weights(model).save(tmp_path / f"{index}.keras")
    script = """import json, nin_keras, keras, numpy
models = [keras.saving.load_model(f"{index}.keras") for index in range(5)]
x = numpy.load("x.npy")
print(json.dumps([
    [numpy.array(model(x)).tolist(), model.layers[-1].spec.class_names, model.count_params()] for model in models
]))"""
    other_backend = "jax" if keras.backend.backend() == "tensorflow" else "tensorflow"
    results = json.loads(run_python("-c", script, cwd=tmp_path, KERAS_BACKEND=other_backend).stdout)
    for model, (probabilities, class_names, parameter_count) in zip(models, results, strict=True):
        assert_allclose(probabilities, model(x), atol=1e-4)
        assert class_names == CLASS_NAMES and parameter_count == getattr(model, "network", model).count_params()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "huge"}, "Unknown preset 'huge'.*tiny"),
        ({"num_classes": 1, "task": "multiclass"}, "`num_classes` must be at least 2"),
        ({"input_shape": (3, 32, 32)}, "channels last"),
        ({"input_shape": (32, 32)}, "height, width, channels"),
        ({"class_names": ["a"] * 10}, "10 distinct names"),
        ({"input_shape": (8, 8, 3), "preset": "imagenet"}, "too small"),
        ({"blocks": [64, 64]}, "`blocks` must have entries"),
        ({"weights": "nowhere"}, "No model at nowhere"),
    ],
)
def test_build_nin_rejects_invalid_arguments(options, message):
    with pytest.raises(NINError, match=message):
        build_nin(**options)


def test_build_nin_rejects_dropout_with_backbone():
    backbone = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(4, 3)])
    with pytest.raises(NINError, match="`dropout` does not apply"):
        build_nin((16, 16, 3), 3, backbone=backbone, dropout=0.5)


def test_weights_argument_provides_preset_from_keras_file_outside_run(tmp_path):
    source_model = randomize_weights(build_mpnin((16, 16, 3), 3, "tiny", width=0.25))
    source_model.save(tmp_path / "source.keras")
    model = build_mpnin((16, 16, 3), 3, width=0.25, weights=tmp_path / "source.keras")
    assert get_output_layer(model).spec.network_settings["preset"] == "tiny"
    assert are_weights_equal(model.get_weights(), source_model.get_weights())


def test_weights_argument_copies_preprocessing_and_matches_classes_by_name(run):
    x, _ = make_square_images(6)
    options = {"blocks": TWO_BLOCKS, "weights": run}
    expected = load(run, runtime="keras").predict(x)
    model = build_mpnin((16, 16, 3), 3, **options)
    assert list(get_output_layer(model).spec.class_names) == CLASS_NAMES
    assert_allclose(model(x), expected, atol=1e-5)
    reordered_model = build_mpnin((16, 16, 3), 3, class_names=CLASS_NAMES[::-1], **options)
    assert_allclose(reordered_model(x), expected[:, ::-1], atol=1e-5)
    five_class_model = build_mpnin((16, 16, 3), 5, **options)
    assert are_weights_equal(five_class_model.get_weights()[:-2], model.get_weights()[:-2])
    with pytest.raises(NINError, match="another network"):
        build_mpnin((16, 16, 3), 3, "tiny", weights=run)


@pytest.mark.parametrize("companion_loss", ["hinge", "softmax"])
def test_build_dsn_applies_decaying_weight_and_threshold_to_companion_losses(companion_loss):
    x, y = make_square_images(6)
    model = build_dsn((16, 16, 3), 3, blocks=TWO_BLOCKS, companion_loss=companion_loss, decay_steps=2, threshold=0.2)
    probabilities, *auxiliary_logits = (np.array(output) for output in model.tapped(x))
    main_loss = -np.log(probabilities[range(6), y]).mean()
    if companion_loss == "hinge":
        losses = [(np.maximum(1 - (2 * np.eye(3)[y] - 1) * logits, 0) ** 2).mean() for logits in auxiliary_logits]
    else:
        losses = [(np.log(np.exp(logits).sum(axis=1)) - logits[range(6), y]).mean() for logits in auxiliary_logits]
    auxiliary_loss = 0.3 * sum(max(loss - 0.2, 0) for loss in losses)
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    epoch_losses = model.fit(x, y, epochs=4, shuffle=False, verbose=0).history["loss"]
    assert len(auxiliary_logits) == 2 and auxiliary_loss > 0.1
    assert_allclose(
        epoch_losses, [main_loss + auxiliary_loss, main_loss + auxiliary_loss / 2, main_loss, main_loss], rtol=1e-4
    )
    assert model.count_params() > model.network.count_params()


def test_build_maxout_constrains_filter_norms():
    model = build_maxout((28, 28, 3), 3, "mnist")
    model.compile(keras.optimizers.SGD(50.0), "sparse_categorical_crossentropy")
    model.train_on_batch(*make_square_images(4, 28))
    kernels = [weight.reshape(-1, weight.shape[-1]) for weight in model.get_weights() if weight.ndim > 1]
    assert_allclose([np.linalg.norm(kernel, axis=0).max() for kernel in kernels], [0.9, *[1.9365] * 3], rtol=1e-3)
