import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from nin_keras import Augmentation

pytestmark = pytest.mark.core
HEIGHT, WIDTH = 40, 60


@pytest.mark.parametrize(
    "options",
    [{"flip": True}, {"shift": 0.1}, {"crop": 0.3, "shrink": 0.25}, {"flip": True, "shift": 0.1, "crop": 0.3}],
)
def test_transform_maps_input_coordinates_to_output_coordinates(options):
    """Each pixel holds its own coordinates, so the output shows where each of its pixels came from."""
    y, x = np.meshgrid((np.arange(HEIGHT) + 0.5) / HEIGHT, (np.arange(WIDTH) + 0.5) / WIDTH, indexing="ij")
    images = np.tile(np.stack([x, y, np.ones_like(x)], axis=-1), (16, 1, 1, 1)).astype("float32")
    outputs = Augmentation(**options, seed=0)(images, training=True, return_transform=True)
    augmented, transforms = map(ops.convert_to_numpy, outputs)
    _, height, width, _ = augmented.shape
    assert np.ptp(transforms, axis=0).max() > 0.05
    for row, column in [
        (height // 4, width // 3),
        (3 * height // 4, 2 * width // 3),
    ]:  # away from the reflection padding
        positions = np.einsum("bij,bj->bi", transforms, augmented[:, row, column])
        assert_allclose(positions, np.tile([(column + 0.5) / width, (row + 0.5) / height], (16, 1)), atol=1e-5)


def test_transform_is_identity_at_inference():
    _, transforms = Augmentation(flip=True, shift=0.2)(np.zeros((2, 8, 8, 3)), return_transform=True)
    assert_allclose(ops.convert_to_numpy(transforms), [np.eye(2, 3)] * 2)
