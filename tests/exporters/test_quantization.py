import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose

from nin_keras.exporters.quantization.equalization import equalize_channel_ranges
from nin_keras.exporters.quantization.gptq import GPTQQuantizer

# Neighboring pixels and channels are correlated, as in a natural image.
X = np.random.default_rng(0).normal(3, 1, (8, 10, 10, 4)).cumsum(axis=2).cumsum(axis=3).astype("float32") / 10


def compute_range_ratio(feature_maps):
    """Return the ratio of the largest channel range to the median one."""
    channel_ranges = np.abs(feature_maps).max(axis=(0, 1, 2))
    return channel_ranges.max() / np.median(channel_ranges)


@pytest.mark.parametrize("has_nonlinear_consumer", [False, True])
def test_equalize_channel_ranges_balances_residual_channels_and_preserves_outputs(has_nonlinear_consumer):
    keras.utils.set_random_seed(0)
    inputs, projection = keras.Input(X.shape[1:]), layers.Conv2D(6, 1)
    shortcut = layers.Conv2D(6, 1)(inputs)
    residual_sum = layers.Add()(
        [shortcut, projection(layers.DepthwiseConv2D(3, padding="same", activation="relu")(shortcut))]
    )
    outputs = [layers.DepthwiseConv2D(3)(layers.ZeroPadding2D()(residual_sum))]
    model = keras.Model(inputs, [*outputs, keras.ops.tanh(shortcut)] if has_nonlinear_consumer else outputs)
    projection.kernel.assign(projection.kernel * np.array([300, 1, 1, 1, 1, 1], "float32"))
    expected, initial_ratio = model.predict_on_batch(X), compute_range_ratio(keras.Model(inputs, residual_sum)(X))
    equalize_channel_ranges(model, X)
    assert_allclose(model.predict_on_batch(X), expected, atol=1e-3, rtol=1e-4)
    assert (compute_range_ratio(keras.Model(inputs, residual_sum)(X)) < initial_ratio / 3) != has_nonlinear_consumer


@pytest.mark.parametrize(
    "layer",
    [
        layers.Conv2D(6, 3, strides=2, padding="same"),
        layers.Conv2D(6, (2, 3), dilation_rate=2, groups=2),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
    ],
)
def test_gptq_quantizer_uses_converter_levels_with_less_error_than_nearest_rounding(layer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), type(layer).from_config(layer.get_config())])
    expected, (kernel, bias) = model.predict_on_batch(X), model.get_weights()
    reduction_axes = (0, 1) if isinstance(layer, layers.DepthwiseConv2D) else (0, 1, 2)

    def round_to_nearest_level(kernel):
        step_size = np.abs(kernel).max(axis=reduction_axes, keepdims=True) / 7
        return np.round(kernel / step_size) * step_size

    quantized_model = GPTQQuantizer(model, X).build_quantized_model(max_level=7)
    assert_allclose(
        round_to_nearest_level(quantized_model.get_weights()[0]), quantized_model.get_weights()[0], atol=1e-6
    )
    model.set_weights([round_to_nearest_level(kernel), bias])
    gptq_errors, rounding_errors = (candidate.predict_on_batch(X) - expected for candidate in (quantized_model, model))
    assert_allclose(gptq_errors.mean(axis=(0, 1, 2)), 0, atol=1e-4)
    assert gptq_errors.std(axis=(0, 1, 2)).mean() < 0.7 * rounding_errors.std(axis=(0, 1, 2)).mean()
