import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from nin_keras import NINError, ZCAWhitening, build_mpnin
from nin_keras.data.sources import build_manifest
from nin_keras.training import memory_estimation
from nin_keras.training.building import build_network
from nin_keras.workflows.plan import create_plan
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, make_square_images, randomize_weights, write_image_directory


def build_rgb_backbone():
    inputs = keras.Input((16, 16, 3))
    return keras.Model(inputs, keras.layers.Conv2D(4, 3)(keras.layers.Rescaling(1 / 255)(inputs)))


@pytest.mark.parametrize(("kind", "channel_count"), [("zca", 1), ("backbone", 1), ("backbone", 3)])
def test_plan_keeps_outputs_of_grayscale_init(tmp_path, kind, channel_count):
    images, labels = make_square_images(30)
    grayscale_images = images[..., :1]
    options = (
        {"blocks": TWO_BLOCKS, "preprocessing": [ZCAWhitening()]}
        if kind == "zca"
        else {"backbone": build_rgb_backbone()}
    )
    model = randomize_weights(build_mpnin((16, 16, 1), 3, class_names=CLASS_NAMES, **options))
    class_kernel = model.weights[-2]  # on a backbone it starts at zero, which would hide any difference
    class_kernel.assign(np.random.default_rng(0).normal(size=class_kernel.shape))
    model.save(tmp_path / "init.keras")
    data = {"x_train": images[..., :channel_count], "y_train": labels, "class_names": CLASS_NAMES}
    plan = create_plan(build_manifest(data), {"init": str(tmp_path / "init.keras")})
    network = build_network(plan.settings, plan.dataset)
    actual = network(grayscale_images.repeat(channel_count, axis=-1).astype("float32"))
    assert_allclose(actual, model(grayscale_images.astype("float32")), atol=1e-5)


def test_plan_holds_out_validation_split_if_no_test_image_is_readable(tmp_path):
    write_image_directory(tmp_path / "train", *make_square_images(30))
    (tmp_path / "test/red").mkdir(parents=True)
    (tmp_path / "test/red/corrupt.png").write_bytes(b"\x89PNG")
    plan = create_plan(build_manifest(tmp_path), {"blocks": TWO_BLOCKS})
    assert plan.dataset.splits.sizes == {"train": 24, "validation": 6}


def test_plan_checks_batch_size_of_recipe_against_memory(monkeypatch):
    monkeypatch.setattr(memory_estimation, "get_free_memory", lambda _: 1e8)
    with pytest.raises(NINError, match="batches of 128 images"):
        create_plan(build_manifest(make_square_images(30)), {"recipe": "paper"})
