import gc
import os
import sys

import pytest

# Two workers share two cores, and idle threads that spin would slow each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")

import nin_keras  # noqa: F401  # before TensorFlow, so that oneDNN is on here as it is in every child process
from tests.helpers import FAST_SETTINGS, make_square_images, write_image_directory

# The tests' networks are so small that compiling and collecting garbage take most of the time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def use_private_caches(tmp_path_factory):
    os.environ["NIN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))


@pytest.fixture(autouse=True)
def set_random_seed():
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(0)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Forty images in each of three classes."""
    return write_image_directory(tmp_path_factory.mktemp("photos"), *make_square_images(120))


@pytest.fixture(scope="session")
def run(image_directory, tmp_path_factory):
    from nin_keras import train

    return train(
        image_directory, tmp_path_factory.mktemp("runs") / "run", **{**FAST_SETTINGS, "epochs": 8, "pretrain_epochs": 1}
    )
