import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import ConvMuon, build_nin
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks import MULTICLASS
from nin_keras.training.monitoring import compute_gradient_norms
from nin_keras.training.optimizers import PaperSGD, WarmUpAndDecay, create_paper_schedule
from tests.helpers import TWO_BLOCKS, make_square_images

pytestmark = pytest.mark.core


def apply_random_gradients(create_optimizer, shapes, step_count):
    rng = np.random.default_rng(0)
    initial_values = [rng.normal(0, 1, shape).astype("float32") for _, shape in shapes]
    gradients = [[rng.normal(0, 1, shape).astype("float32") for _, shape in shapes] for _ in range(step_count)]
    variables = [keras.Variable(value, name=name) for value, (name, _) in zip(initial_values, shapes, strict=True)]
    optimizer = create_optimizer(variables)
    for step_gradients in gradients:
        optimizer.apply([keras.ops.convert_to_tensor(gradient) for gradient in step_gradients], variables)
    return initial_values, gradients, [variable.numpy() for variable in variables]


def test_conv_muon_matches_muon_and_adam_definitions():
    shapes = [("kernel", (3, 3, 2, 5)), ("gamma", (5,)), ("kernel", (1, 1, 5, 8)), ("bias", (8,))]
    shapes += [("kernel", (1, 1, 8, 2))]
    initial_values, gradients, final_values = apply_random_gradients(lambda _: ConvMuon(0.1), shapes, 3)
    for index in (0, 2):
        kernel, momentum = initial_values[index], 0
        for gradient in (step_gradients[index] for step_gradients in gradients):
            momentum = 0.7 * momentum + gradient
            u, singular_values, vt = np.linalg.svd((gradient + 0.7 * momentum).reshape(-1, kernel.shape[-1]), False)
            singular_values /= np.linalg.norm(singular_values)
            for _ in range(3):
                singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
            if index == 0:  # before batch norm, a step is taken at norm sqrt(outputs)
                kernel = kernel * 5**0.5 / np.linalg.norm(kernel)
            kernel = kernel - 0.1 * (u * singular_values @ vt).reshape(kernel.shape)
        scale = np.linalg.norm(initial_values[0]) / np.linalg.norm(kernel) if index == 0 else 1
        assert_allclose(final_values[index], kernel * scale, atol=1e-4)
    _, _, adam_values = apply_random_gradients(
        lambda _: keras.optimizers.Adam(0.02, beta_2=0.99, epsilon=1e-8), shapes, 3
    )
    for index in (1, 3, 4):
        assert_allclose(final_values[index], adam_values[index], atol=1e-5)


def test_conv_muon_continues_identically_after_save_and_load(tmp_path):
    model = build_nin((16, 16, 3), 3, blocks=TWO_BLOCKS, batch_norm=True)
    model.compile(ConvMuon(WarmUpAndDecay(0.1, 10), momentum=0.6), "sparse_categorical_crossentropy")
    model.train_on_batch(*make_square_images(6))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for network in (model, loaded):
        network.train_on_batch(*make_square_images(6))
    for expected, actual in zip(model.get_weights(), loaded.get_weights(), strict=True):
        assert_allclose(expected, actual, atol=1e-5)


def test_paper_sgd_applies_weight_decay_and_learning_rate_factors():
    initial_values, (gradients,), final_values = apply_random_gradients(
        lambda weights: PaperSGD(0.1, weights[2:]), [("kernel", (3, 2)), ("bias", (2,)), ("kernel", (2, 2))], 1
    )
    assert_allclose(final_values[0], initial_values[0] - 0.1 * (gradients[0] + 1e-4 * initial_values[0]), atol=1e-6)
    assert_allclose(final_values[1], initial_values[1] - 0.2 * gradients[1], atol=1e-6)
    assert_allclose(final_values[2], initial_values[2] - 0.01 * (gradients[2] + 1e-4 * initial_values[2]), atol=1e-6)


def test_schedules_return_expected_learning_rates():
    assert_allclose([WarmUpAndDecay(1.0, 100)(step) for step in (0, 1, 51, 100)], [0.5, 1, 0.5, 0], atol=1e-6)
    assert_allclose([create_paper_schedule(0.1, 26)(step) for step in (19, 21, 25)], [0.1, 0.01, 0.001], rtol=1e-6)


def test_compute_gradient_norms_matches_finite_differences():
    x, y = make_square_images(6, 8)
    model = build_nin((8, 8, 3), 3, blocks=[((2,), 1), ((), 1)], activation="tanh", classifier_activation=None)

    def compute_loss():
        return float(keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x)))

    expected = []
    for kernel in (block.convs[0].kernel for block in ModelStructure(model).blocks):
        initial_kernel, derivatives = kernel.numpy(), []
        for perturbation in 0.01 * np.eye(initial_kernel.size).reshape(-1, *initial_kernel.shape):
            kernel.assign(initial_kernel + perturbation)
            upper_loss = compute_loss()
            kernel.assign(initial_kernel - perturbation)
            derivatives.append((upper_loss - compute_loss()) / 0.02)
        kernel.assign(initial_kernel)
        expected.append(np.linalg.norm(derivatives))
    assert_allclose(compute_gradient_norms(model, x, y, MULTICLASS), expected, rtol=0.02)
