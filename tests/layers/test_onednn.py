import platform

import pytest

from tests.helpers import ONEDNN_ON_AVX2, find_reference_convolutions, run_python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
SCRIPT = """
import numpy as np, nin_keras, keras, tensorflow as tf
from numpy.testing import assert_allclose
images, labels = np.random.default_rng(0).integers(0, 256, (5, 17, 17, 3)).astype("float32"), np.arange(5) % 2
backbone = keras.Sequential([
    keras.Input((17, 17, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 3, 2, "same"),
    nin_keras.LocalResponseNormalization(), keras.layers.Conv2D(8, (2, 3), (1, 2)),
])
model = nin_keras.build_mpnin((17, 17, 3), 2, backbone=backbone)
model.set_weights([np.random.default_rng(0).normal(0, 0.3, weight.shape) for weight in model.weights])
expected = model.predict_on_batch(images)
for predict in (model.predict_on_batch, model, nin_keras.load(model).predict):
    assert_allclose(predict(images[:1]), expected[:1], atol=1e-5)
assert_allclose(model.predict(images, batch_size=2, verbose=0), expected, atol=1e-5)

initial_weights, updated_weights = model.get_weights(), []
for repeat_count in (1, 2):  # the mean gradient of an image and its copy is that image's
    model.set_weights(initial_weights)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_on_batch(images[:1].repeat(repeat_count, 0), labels[:1].repeat(repeat_count))
    updated_weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
assert_allclose(*updated_weights, atol=1e-6)
model.fit(images, labels, batch_size=2, validation_data=(images, labels), verbose=0)

graph = tf.function(model).get_concrete_function(tf.TensorSpec((1, 17, 17, 3))).graph
assert {operation.type for operation in graph.get_operations() if "Conv" in operation.type} == {"Conv2D"}
"""


@pytest.mark.colab
def test_single_image_avoids_reference_kernel_in_keras_and_leaves_export_graphs_unchanged():
    assert find_reference_convolutions(run_python("-c", SCRIPT, **ONEDNN_ON_AVX2).stdout) == []
