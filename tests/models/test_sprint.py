"""The components of the `sprint` preset."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import Block, MLPConv, NINError, build_mpnin, load
from nin_keras.models.structure import ModelStructure
from tests.helpers import randomize_weights


@pytest.mark.core
def test_mlpconv_matches_numpy_before_and_after_folding_with_early_pool():
    x = np.random.default_rng(0).normal(size=(2, 5, 7, 3)).astype("float32")
    block, folded = (MLPConv((4,), 1, batch_norm=batch_norm, early_pool=True) for batch_norm in (True, False))
    assert block(keras.Input(x.shape[1:])).shape == folded(keras.Input(x.shape[1:])).shape == (None, 2, 3, 4)
    kernel, beta, mean, variance = randomize_weights(block).get_weights()
    pooled = (x @ kernel[0, 0])[:, :4, :6].reshape(2, 2, 2, 3, 2, 4).max(axis=(2, 4))
    expected = np.maximum((pooled - mean) / np.sqrt(variance + 1e-5) + beta, 0)
    folded.set_weights(block.compute_folded_weights())
    for layer in (block, folded):
        assert_allclose(layer(x), expected, atol=1e-5)


def test_multiply_adds_and_map_grid_account_for_early_pool():
    model = build_mpnin((8, 8, 1), 2, blocks=[Block((4, 3), early_pool=True), Block((), 1)])
    assert ModelStructure(model).count_multiply_adds() == 8 * 8 * 9 * 4 + 4 * 4 * (4 * 3 + 3 * 2)
    assert load(model).facts["map_grid"] == {"origin": [0.5, 0.5], "step": [2, 2]}


@pytest.mark.parametrize("channels", [1, 3])
def test_edge_filters_are_invertible_and_frozen(channels):
    edges = build_mpnin((16, 16, channels), 2, "sprint", width=0.1).get_layer("edges")
    positive, negative = np.split(edges.get_weights()[0].reshape(4 * channels, -1), 2, axis=1)
    gram_matrix = positive.T @ positive
    assert_allclose(gram_matrix, np.diag(np.diag(gram_matrix)), atol=1e-4)
    assert np.diag(gram_matrix).min() > 0 and (negative == -positive).all() and not edges.trainable_weights


def test_sprint_preset_downsamples_large_images_and_rejects_too_small_ones():
    classifier = load(build_mpnin((128, 128, 3), 2, "sprint", width=0.1))
    assert classifier.class_maps(np.zeros((9, 9, 3), "uint8")).shape[1] == 4
    with pytest.raises(NINError, match="too small"):
        build_mpnin((8, 8, 3), 2, "sprint", width=0.1)
