"""These tests download the two backbones from Hugging Face, once."""

import shutil

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from nin_keras import NINError, StagewisePretraining, build_mpnin, load, train
from nin_keras.backbones.weights import _fetch_weights_file
from nin_keras.config.backbones import BACKBONE_WEIGHTS_FILE, BACKBONES
from nin_keras.config.settings import normalize_overrides
from nin_keras.data.sources import build_manifest
from nin_keras.layers import Augmentation, SumOfMaps
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks import MULTICLASS
from nin_keras.training import linear_probe
from nin_keras.workflows.plan import create_plan
from tests.helpers import FAST_SETTINGS, make_square_images

# From timm 1.0.32 and Transformers 5.27 on `generate_pattern(112, 196)`: the first four channels' means over all
# cells or tokens, and two channels of the last one.
REFERENCE_FEATURES = {
    "mobilenetv4": ([0.0, 0.15304, 0.00284, 0.05287], {872: 1.106491, 781: 0.5310136}),
    "dinov2": ([0.36156, 1.93634, -2.51854, -0.33078], {138: 8.420427, 28: 7.567249}),
}


def generate_pattern(height, width):
    rows, columns = np.indices((height, width))
    return np.stack([rows * columns, 3 * rows + columns, rows * rows // 7 + 5 * columns], axis=-1)[None] % 256


@pytest.mark.core
@pytest.mark.parametrize("name", REFERENCE_FEATURES)
def test_backbone_feature_maps_match_reference_implementation(name):
    model = build_mpnin((112, 196, 3), 2, backbone=name)
    heads = ["head_1", "head_2"] if name == "dinov2" else ["head_1"]
    feature_extractor = keras.Model(model.input, {head: model.get_layer(head).input for head in heads})
    outputs = feature_extractor(generate_pattern(112, 196))
    cells = np.concatenate([np.reshape(outputs[head], (-1, outputs[head].shape[-1])) for head in heads])
    expected_means, expected_last_cell = REFERENCE_FEATURES[name]
    assert_allclose(cells.mean(axis=0)[:4], expected_means, atol=1e-4)
    assert_allclose(cells[-1, list(expected_last_cell)], list(expected_last_cell.values()), atol=1e-4)


@pytest.mark.parametrize(("name", "map_size", "origin", "step"), [("mobilenetv4", 14, 0, 16), ("dinov2", 16, 6.5, 14)])
def test_class_maps_have_expected_resolution_on_backbone(name, map_size, origin, step):
    model = load(build_mpnin((224, 224, 1), 2, backbone=name))
    assert model.class_maps(generate_pattern(50, 60)).shape == (1, map_size, map_size, 2)
    assert model.facts["map_grid"] == {"origin": [origin] * 2, "step": [step] * 2}


def test_backbone_directory_is_accepted_only_with_matching_digest(tmp_path):
    shutil.copyfile(_fetch_weights_file(BACKBONES["mobilenetv4"]), tmp_path / BACKBONE_WEIGHTS_FILE)
    assert load(build_mpnin((32, 32, 3), 2, backbone=tmp_path)).facts["backbone"] == "mobilenetv4"
    with (tmp_path / BACKBONE_WEIGHTS_FILE).open("ab") as file:
        file.write(b"x")
    with pytest.raises(NINError, match="is corrupt"):
        build_mpnin((32, 32, 3), 2, backbone=tmp_path)
    with pytest.raises(NINError, match="Unknown backbone 'resnet'"):
        build_mpnin((32, 32, 3), 2, backbone="resnet")


@pytest.mark.parametrize(
    ("original_size", "overrides", "expected_backbone", "expected_size"),
    [
        (96, {}, "mobilenetv4", 224),
        (96, {"image_size": 128}, "mobilenetv4", 128),
        (95, {}, None, 95),
        (96, {"image_size": 64}, None, 64),
        (96, {"backbone": "none"}, None, 96),
        (96, {"preset": "tiny"}, None, 96),
        (96, {"model": "mpnin"}, None, 96),
        (96, {"width": 0.5}, None, 96),
    ],
)
def test_create_plan_selects_default_backbone_for_large_images_unless_network_is_requested(
    original_size, overrides, expected_backbone, expected_size
):
    manifest = build_manifest(make_square_images(9, original_size))
    settings = create_plan(manifest, normalize_overrides(overrides)).settings
    assert (settings.backbone, settings.image_size) == (expected_backbone, (expected_size, expected_size))


def test_train_rejects_network_options_with_backbone(tmp_path):
    with pytest.raises(NINError, match="takes no preset"):
        train(make_square_images(9), tmp_path, **FAST_SETTINGS, backbone=keras.Sequential([keras.Input((16, 16, 3))]))


@pytest.mark.parametrize("feature_count", [12, 150], ids=["more images", "more features"])
def test_solve_ridge_regression_matches_scikit_learn_with_leave_group_out_validation(feature_count, monkeypatch):
    monkeypatch.setattr(linear_probe, "RIDGE_ALPHAS", (0.3,))
    rng, labels = np.random.default_rng(0), np.arange(30) % 3
    views = rng.normal(1, 1, (30, 2, feature_count)) + rng.normal(0, 0.25, (3, 1, feature_count))[labels]
    targets, weights = np.eye(3)[labels], 1.0 + labels
    statistics = linear_probe.RidgeStatistics()
    for indices in np.array_split(np.arange(30), 4):
        statistics.add_batch(views[indices], targets[indices], weights[indices])
    fold_ids = np.maximum(np.arange(30), 5)
    result = linear_probe.solve_ridge_regression(statistics, [feature_count], MULTICLASS, fold_ids)

    x, y, view_weights = views.reshape(60, -1), targets.repeat(2, axis=0), weights.repeat(2) / 2
    ridge = Ridge(0.3 * weights.mean() * np.cov(x.T, aweights=view_weights, bias=True).trace())
    actual, expected = x @ result.kernel + result.bias, ridge.fit(x, y, view_weights).predict(x) - 0.5
    logit_scale = np.abs(actual).max() / np.abs(expected).max()
    assert_allclose(actual / logit_scale, expected, atol=1e-4)

    def predict_held_out_fold(sample_indices):
        is_fitted = ~np.isin(np.arange(60) // 2, sample_indices)
        return ridge.fit(x[is_fitted], y[is_fitted], view_weights[is_fitted]).predict(x[~is_fitted])[::2] - 0.5

    folds = [range(6), *([index] for index in range(6, 30))]
    held_out_outputs = np.concatenate([predict_held_out_fold(fold) for fold in folds])
    assert result.metric_value == (held_out_outputs.argmax(axis=1) == labels).mean() < 1
    assert_allclose(result.logits / logit_scale, held_out_outputs, atol=2e-3)


@pytest.mark.core
def test_sum_of_maps_preserves_spatial_means():
    inputs = [np.random.default_rng(size).normal(size=(2, size, size, 3)).astype("float32") for size in (3, 6, 1, 3)]
    total = np.array(SumOfMaps()(inputs))
    assert total.shape == (2, 6, 6, 3)
    assert_allclose(total.mean(axis=(1, 2)), sum(maps.mean(axis=(1, 2)) for maps in inputs), atol=1e-5)


@pytest.mark.core
def test_augmentation_resamples_window_of_each_image_with_crop():
    ramps = np.broadcast_to(np.stack(np.indices((20, 40)), axis=-1), (50, 20, 40, 2)).astype("float32")
    cropped = np.array(Augmentation(crop=0.5, shrink=0.5, seed=0)(ramps, training=True))
    steps = np.diff(cropped[:, :, 0, 0], axis=1)
    assert cropped.shape == (50, 10, 20, 2) and 0.99 < steps.min() < 1.1 and 1.9 < steps.max() < 2.01
    assert np.ptp(steps, axis=1).max() < 1e-3 and np.ptp(cropped[..., 0], axis=2).max() < 1e-3


@pytest.mark.slow
def test_stagewise_pretraining_tunes_top_layers_and_leaves_backbone_frozen_for_fit():
    (x, y), (x_test, y_test) = make_square_images(48, 64), make_square_images(30, 64, seed=1)
    model = build_mpnin((64, 64, 3), 3, backbone="mobilenetv4")
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    initial_kernels = {layer.name: layer.get_weights()[0] for layer in ModelStructure(model).layers if layer.weights}
    model.fit(x, y, callbacks=[callback := StagewisePretraining(x, y, epochs=2)], verbose=0)
    changed_layers = {
        name for name, kernel in initial_kernels.items() if (model.get_layer(name).get_weights()[0] != kernel).any()
    }
    assert list(callback.histories) == ["head", "fine-tune", "head again"] and len(model.trainable_weights) == 10
    assert {"blocks_4_0", "blocks_2_5_pw_exp", "head_1"} <= changed_layers
    assert not {"conv_stem", "blocks_3_5_dw_mid"} & changed_layers
    assert model.evaluate(x_test, y_test, verbose=0)[1] > 0.9
