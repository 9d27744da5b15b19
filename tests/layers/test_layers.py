import keras
import numpy as np
import pytest
from keras.ops import convert_to_numpy
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from nin_keras import NINError, layers
from nin_keras.layers.normalization import MapNormalization
from tests.helpers import randomize_weights

pytestmark = pytest.mark.core
X = np.random.default_rng(0).normal(0, 2, (4, 9, 7, 6)).astype("float32")
PIXELS = np.random.default_rng(1).uniform(0, 255, (200, 5, 4, 3)).astype("float32")


@pytest.mark.parametrize(("strides", "batch_norm"), [(1, False), (2, False), (1, True)])
def test_mlpconv_equals_perceptron_applied_to_each_patch(strides, batch_norm):
    layer = layers.MLPConv((5, 4, 3), 3, strides=strides, padding="valid", batch_norm=batch_norm)
    layer.build(X.shape)
    weights = iter(randomize_weights(layer).get_weights())
    patches = sliding_window_view(X, (3, 3), axis=(1, 2))[:, ::strides, ::strides]
    hidden = np.moveaxis(patches, 3, -1).reshape(*patches.shape[:3], -1)
    for _ in range(3):
        hidden = hidden @ next(weights).reshape(hidden.shape[-1], -1)
        if batch_norm:
            gamma, beta, mean, variance = (next(weights) for _ in range(4))
            hidden = (hidden - mean) / np.sqrt(variance + 1e-5) * gamma + beta
        else:
            hidden = hidden + next(weights)
        hidden = np.maximum(hidden, 0)
    assert_allclose(convert_to_numpy(layer(X)), hidden, atol=1e-4)


def test_mlpconv_initializes_kernels_differently_for_equal_shapes():
    layer = layers.MLPConv((6, 6, 6), 1)
    layer.build(X.shape)
    assert not np.array_equal(convert_to_numpy(layer.convs[1].kernel), convert_to_numpy(layer.convs[2].kernel))


def test_map_normalization_trains_like_keras_batch_normalization():
    results = []
    for layer_class in (MapNormalization, keras.layers.BatchNormalization):
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Conv2D(3, 1), layer_class(momentum=0.8)])
        model.set_weights([np.random.default_rng(2).uniform(0.5, 1, weight.shape) for weight in model.weights])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        model.train_on_batch(X, X[..., :3] ** 2)
        results.append([*model.get_weights(), convert_to_numpy(model(X))])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_global_average_pooling_returns_float32_mean_under_mixed_precision():
    pooled = layers.GlobalAveragePooling(dtype="mixed_bfloat16")(X)
    assert keras.backend.standardize_dtype(pooled.dtype) == "float32"
    assert_allclose(convert_to_numpy(pooled), X.mean(axis=(1, 2)), atol=1e-6)


def test_maxout_returns_maximum_of_each_channel_group():
    assert_array_equal(convert_to_numpy(layers.Maxout(3)(X)), X.reshape(4, 9, 7, 2, 3).max(axis=-1))
    with pytest.raises(NINError, match="multiple of 4"):
        layers.Maxout(4)(X)


def test_ceil_max_pooling_includes_partial_last_window():
    padded = np.pad(X, ((0, 0), (0, 1), (0, 1), (0, 0)), constant_values=-np.inf)
    expected = sliding_window_view(padded, (4, 4), axis=(1, 2))[:, ::2, ::2].max(axis=(-1, -2))
    assert_array_equal(convert_to_numpy(layers.CeilMaxPooling2D(4)(X)), expected)


def test_dropconnect_zeroes_individual_weights_only_in_training():
    layer = layers.DropConnect(60, rate=0.25, use_bias=False, seed=1)
    identity = np.eye(50, dtype="float32")
    masked_kernel, kernel = convert_to_numpy(layer(identity, training=True)), convert_to_numpy(layer.kernel)
    is_dropped = masked_kernel == 0
    assert is_dropped.mean() == pytest.approx(0.25, abs=0.03)
    assert not is_dropped.all(axis=0).any() and not is_dropped.all(axis=1).any()
    assert_allclose(masked_kernel[~is_dropped], kernel[~is_dropped] / 0.75, rtol=1e-5)
    assert_allclose(convert_to_numpy(layer(identity)), kernel, rtol=1e-5)


def test_grouped_conv2d_matches_keras_conv2d_with_groups():
    layer, keras_layer = layers.GroupedConv2D(4, 3, 2), keras.layers.Conv2D(4, 3, padding="same", groups=2)
    layer.build(X.shape), keras_layer.build(X.shape)
    first_kernel, first_bias, second_kernel, second_bias = randomize_weights(layer).get_weights()
    keras_layer.set_weights(
        [np.concatenate([first_kernel, second_kernel], axis=-1), np.concatenate([first_bias, second_bias])]
    )
    assert_allclose(convert_to_numpy(layer(X)), convert_to_numpy(keras_layer(X)), atol=1e-4)


def test_local_response_normalization_matches_tensorflow():
    tf = pytest.importorskip("tensorflow")
    expected = tf.nn.lrn(40 * X, depth_radius=2, bias=2, alpha=1e-4, beta=0.75)
    assert_allclose(convert_to_numpy(layers.LocalResponseNormalization()(40 * X)), expected, rtol=1e-4)


def test_global_contrast_normalization_matches_numpy():
    centered = PIXELS - PIXELS.mean(axis=(1, 2, 3), keepdims=True)
    expected = 55 * centered / np.linalg.norm(centered.reshape(200, -1), axis=1)[:, None, None, None]
    assert_allclose(convert_to_numpy(layers.GlobalContrastNormalization()(PIXELS)), expected, atol=1e-4)
    assert_allclose(convert_to_numpy(layers.GlobalContrastNormalization()(np.full((1, 7, 7, 3), 77.0))), 0, atol=1e-2)


def test_zca_whitening_matches_svd():
    layer = layers.ZCAWhitening()
    layer.adapt(np.array_split(PIXELS, 3))
    rows = PIXELS.reshape(200, -1).astype("float64")
    rows -= rows.mean(axis=0)
    _, singular_values, basis = np.linalg.svd(rows, full_matrices=False)
    expected = rows @ basis.T @ np.diag((singular_values**2 / 200 + 0.1) ** -0.5) @ basis
    assert_allclose(convert_to_numpy(layer(PIXELS)).reshape(200, -1), expected, atol=1e-3)
    with pytest.raises(NINError, match="at most 8192"):
        layers.ZCAWhitening().build((None, 128, 128, 3))


def test_local_contrast_normalization_matches_numpy():
    offsets = np.arange(-3, 4)
    window = np.exp(-(offsets[:, None] ** 2 + offsets**2) / 8)

    def apply_gaussian_blur(maps):
        patches = sliding_window_view(np.pad(maps, ((0, 0), (3, 3), (3, 3), (0, 0))), (7, 7), axis=(1, 2))
        return (patches * window).sum(axis=(-1, -2)) / window.sum()

    centered = X - apply_gaussian_blur(X)
    stddev = np.sqrt(apply_gaussian_blur(centered**2))
    expected = centered / np.maximum(stddev, stddev.mean(axis=(1, 2), keepdims=True))
    assert_allclose(convert_to_numpy(layers.LocalContrastNormalization()(X)), expected, atol=1e-4)


@pytest.mark.parametrize("flip", [False, True])
def test_augmentation_shifts_each_image_independently(flip):
    image = np.random.default_rng(0).uniform(0, 255, (8, 16, 3)).astype("float32")
    padded = np.pad(image, ((1, 1), (2, 2), (0, 0)), mode="reflect")
    expected_crops = [padded[top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    expected_crops += [crop[:, ::-1] for crop in expected_crops] * flip
    layer, batch = layers.Augmentation(shift=1 / 8, flip=flip, seed=0), np.stack([image] * 400)
    assert {crop.tobytes() for crop in convert_to_numpy(layer(batch, training=True))} == {
        crop.tobytes() for crop in expected_crops
    }
    assert_array_equal(convert_to_numpy(layer(batch)), batch)


def test_augmentation_keeps_cutout_and_color_jitter_within_bounds():
    batch = np.random.default_rng(0).uniform(0, 255, (100, 16, 16, 3)).astype("float32")
    is_masked = (convert_to_numpy(layers.Augmentation(cutout=0.25, seed=0)(batch, training=True)) != batch).all(axis=-1)
    assert is_masked.sum(axis=(1, 2)).max() == 16 and is_masked.sum(axis=(1, 2)).min() >= 4
    gain = convert_to_numpy(layers.Augmentation(color=0.2, seed=0)(batch, training=True)).mean(axis=(1, 2, 3))
    gain /= batch.mean(axis=(1, 2, 3))
    assert 0.799 < gain.min() < 0.85 and 1.15 < gain.max() < 1.201


def test_augmentation_compiles_under_xla():
    augmentation = layers.Augmentation(0.2, True, 0.3, 0.2)
    model = keras.Sequential([keras.Input(X.shape[1:]), augmentation, keras.layers.Conv2D(6, 1)])
    model.compile("sgd", "mse", jit_compile=True)
    assert np.isfinite(model.train_on_batch(X, X)) and model.jit_compile is True
