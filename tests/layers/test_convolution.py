"""The convolution algorithms of training, against the direct convolution."""

import keras
import numpy as np
import pytest

from nin_keras import MLPConv, build_mpnin
from nin_keras.layers.convolution import convolve_1x1, convolve_3x3
from nin_keras.layers.winograd import convolve_winograd

requires_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="uses TensorFlow's API")


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def convolve_with_gradients_in_numpy(inputs, kernel, output_gradient):
    radius = len(kernel) // 2

    def extract_windows(maps):
        padded_maps = np.pad(maps.astype("float64"), [(0, 0), (radius, radius), (radius, radius), (0, 0)])
        return np.lib.stride_tricks.sliding_window_view(padded_maps, kernel.shape[:2], axis=(1, 2))

    return (
        np.einsum("nhwcyx,yxcf->nhwf", extract_windows(inputs), kernel),
        np.einsum("nhwfyx,yxcf->nhwc", extract_windows(output_gradient), kernel[::-1, ::-1]),
        np.einsum("nhwcyx,nhwf->yxcf", extract_windows(inputs), output_gradient),
    )


@requires_tensorflow
@pytest.mark.parametrize("image_size", [(1, 1), (3, 4), (8, 8), (7, 15), (16, 9), (33, 17)])
@pytest.mark.parametrize(
    ("convolve", "kernel_size", "tolerance"),
    [(convolve_1x1, 1, 1e-6), (convolve_3x3, 3, 1e-6), (convolve_winograd, 3, 1e-4), (convolve_winograd, 5, 5e-4)],
)
def test_values_and_gradients_match_numpy(convolve, kernel_size, tolerance, image_size):
    import tensorflow as tf

    generator = np.random.default_rng(0)
    shapes = (2, *image_size, 5), (kernel_size, kernel_size, 5, 6), (2, *image_size, 6)
    arrays = [generator.normal(size=shape).astype("float32") for shape in shapes]
    inputs, kernel, output_gradient = map(tf.constant, arrays)
    with tf.GradientTape() as tape:
        tape.watch([inputs, kernel])
        outputs = convolve(inputs, kernel)
    results = outputs, *tape.gradient(outputs, [inputs, kernel], output_gradient)
    for actual, expected in zip(results, convolve_with_gradients_in_numpy(*arrays), strict=True):
        assert compute_relative_error(actual, expected) < tolerance


def list_operation_types(model, training):
    import tensorflow as tf

    function = tf.function(lambda images: model(images, training=training))
    graph = function.get_concrete_function(tf.TensorSpec(model.input_shape)).graph
    return [operation.type for operation in graph.get_operations()]


@requires_tensorflow
@pytest.mark.parametrize(("preset", "convolution_count"), [("tiny", 12), ("cifar", 9)])
def test_only_the_first_convolution_is_direct_in_training_and_all_are_in_inference(preset, convolution_count):
    model = build_mpnin((32, 32, 3), 10, preset)
    assert list_operation_types(model, training=True).count("Conv2D") == 1
    assert list_operation_types(model, training=False).count("Conv2D") == convolution_count


@pytest.mark.parametrize(
    "options", [{}, {"strides": 2}, {"padding": "valid"}, {"kernel_size": 1, "strides": 2}, {"kernel_size": 4}]
)
def test_block_with_biases_gives_the_same_outputs_in_training_and_inference(options):
    generator = np.random.default_rng(0)
    block = MLPConv((64, 8), **{"kernel_size": 3, **options})
    inputs = generator.normal(size=(2, 7, 10, 64)).astype("float32")
    block.build(inputs.shape)
    block.set_weights([generator.normal(size=weight.shape) for weight in block.weights])
    assert compute_relative_error(block(inputs, training=True), block(inputs, training=False)) < 1e-4


def test_model_without_a_fixed_image_size_trains():
    model = build_mpnin((None, None, 3), 2, "tiny", width=0.25)
    model.compile("sgd", "sparse_categorical_crossentropy")
    images = np.random.default_rng(0).uniform(0, 255, (4, 12, 10, 3))
    losses = model.fit(images, np.arange(4) % 2, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
