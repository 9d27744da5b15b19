import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import NINError, build_mpnin, calibrate, evaluate, image_batches, load
from nin_keras.models.structure import ModelStructure
from nin_keras.models.transfer import load_network
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, are_weights_equal, make_square_images

X, Y = make_square_images(900)
# A fifth of the labels are random, so the best possible confidence is about 0.87.
NOISY_Y = np.where(np.arange(900) % 5 == 0, np.random.default_rng(0).integers(0, 3, 900), Y)


def fit_overconfident_model(labels, class_count=3, loss="sparse_categorical_crossentropy", **options):
    model = build_mpnin((16, 16, 3), class_count, blocks=TWO_BLOCKS, **options)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 60)), loss)
    model.fit(X[:300], labels[:300], epochs=8, verbose=0)
    ModelStructure(model).transform_logits(4.0, np.zeros(max(2, class_count), "float32"))
    return model


@pytest.mark.core
def test_calibrate_gives_observed_confidence_and_unfamiliarity_that_are_saved(tmp_path):
    model = fit_overconfident_model(Y, class_names=CLASS_NAMES)
    before = model.predict_on_batch(X[600:])
    data = {"x_train": X[:300], "y_train": Y[:300], "x_val": X[300:600], "y_val": NOISY_Y[300:600]}
    assert calibrate(model, data, verbose=False) is model
    model.save(tmp_path / "model.keras")
    classifier = load(tmp_path / "model.keras")
    after = classifier.predict(X[600:])
    accuracy = np.mean(after.argmax(axis=1) == NOISY_Y[600:])
    assert np.array_equal(after.argmax(axis=1), before.argmax(axis=1))
    assert before.max(axis=1).mean() > accuracy + 0.08 and abs(after.max(axis=1).mean() - accuracy) < 0.05
    assert np.mean(classifier.unfamiliarity(X[600:]) > 1) < 0.1 < 1 < classifier.unfamiliarity(0 * X[:1])[0]
    assert evaluate(model, (X[:30], Y[:30]))["held_out"] is False


def test_calibrate_fits_offset_and_target_recall_of_single_output_and_can_be_repeated():
    labels = (NOISY_Y == 2) & (np.arange(900) % 2 == 0)  # half of the red images, so its probability is below 0.5
    model = fit_overconfident_model(Y == 2, 1, "binary_crossentropy", class_names=["other", "rare"])
    data = X[300:600], labels[300:600].astype(int)
    first = load(calibrate(model, data, target_recall={"rare": 0.6}, verbose=False))
    assert abs(first.predict(X[600:])[:, 1].mean() - labels[600:].mean()) < 0.05
    assert np.mean(np.array(first.labels(X[600:]))[labels[600:]] == "rare") > 0.5
    second = load(calibrate(model, data, verbose=False))
    assert second.facts["operating_point"] is None
    assert_allclose(second.predict(X[600:]), first.predict(X[600:]), atol=0.02)


def test_calibrate_leaves_model_unchanged_after_error():
    model = fit_overconfident_model(Y)
    weights = model.get_weights()
    with pytest.raises(NINError, match=r"at least 161 images .* there are 10"):
        calibrate(model, (X[300:330], Y[300:330]), target_recall={"0": 0.99}, verbose=False)
    with pytest.raises(NINError, match="at chance"):
        calibrate(model, (X[300:600], np.arange(300) // 100), verbose=False)
    assert are_weights_equal(model.get_weights(), weights) and load(model).get_unavailable_reason("unfamiliarity")


def test_calibrate_uses_only_validation_images_of_image_batches_for_directory(image_directory):
    from_directory = fit_overconfident_model(Y)
    from_batches = load_network(from_directory)
    calibrate(from_directory, image_directory, verbose=False)
    calibrate(from_batches, image_batches(image_directory), verbose=False)
    assert_allclose(load(from_directory).predict(X[:9]), load(from_batches).predict(X[:9]), atol=1e-4)
    assert load(from_batches).class_names == load(from_directory).class_names == CLASS_NAMES
