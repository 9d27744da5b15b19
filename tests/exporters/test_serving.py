"""SavedModels in the C++ loader. `make test-serving` sets SERVING_PYTHON to a Python with the server's TensorFlow."""

import io
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from nin_keras import Run, build_alexnet, build_mpnin, export, layers, load, train
from tests.helpers import (
    CLASS_NAMES,
    ONEDNN_ON_AVX2,
    find_reference_convolutions,
    make_square_images,
    randomize_weights,
)

pytestmark = [pytest.mark.serving, pytest.mark.skipif(sys.platform != "linux", reason="loads a .so file")]
BATCH_SIZES = (1, 2, 13)
# The installed TensorFlow represents a later server. From 2.22 on, its oneDNN has the slow kernel for one image.
PYTHON_EXECUTABLES = {os.environ.get("SERVING_PYTHON", sys.executable), sys.executable}


def send_requests(python_executable, model_directory, requests):
    """Return the replies, and the log of a server that has oneDNN on and no AVX-512."""
    requests_path = model_directory.parent / "requests.pickle"
    requests_path.write_bytes(pickle.dumps(requests))
    command = [python_executable, Path(__file__).with_name("serving_loader.py")]
    result = subprocess.run(
        [*command, model_directory, requests_path], env=os.environ | ONEDNN_ON_AVX2, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return pickle.loads(requests_path.read_bytes()), result.stdout


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("network", ["nin", "backbone", "sprint", "alexnet"])
def test_loader_matches_keras_on_fast_kernels_and_rejects_invalid_shapes(network, run, tmp_path):
    if network == "nin":
        model = run
    elif network == "backbone":
        model = train(
            make_square_images(24, 64), tmp_path / "run", backbone="mobilenetv4", image_size=64, epochs=0, verbose=False
        )
    elif network == "sprint":  # this and the next have convolutions without a bias
        model = randomize_weights(build_mpnin((32, 32, 3), 3, "sprint", width=0.25, class_names=CLASS_NAMES))
    else:
        model = build_alexnet(
            (32, 32, 3), 3, class_names=CLASS_NAMES, preprocessing=[layers.LocalContrastNormalization()]
        )
    export(model, tmp_path / "export", "savedmodel")
    classifier = load(model, runtime="keras" if isinstance(model, Run) else None)
    size = classifier.input_shape[0]
    images = make_square_images(max(BATCH_SIZES), size, seed=3)[0]
    requests = [("serving_default", images[:count].shape, images[:count].tobytes()) for count in BATCH_SIZES]
    requests += [("explain", images[:1].shape, images[:1].tobytes()), ("encoded", (1,), [encode_png(images[0])])]
    invalid_shapes = [(1, 4 * size, size, 3), (1, size, size, 1), (2, size // 2, 2 * size, 3), (size, size, 3)]
    invalid_shapes += [(1, size, size, 3, 1)]
    invalid_requests = [
        (signature, shape, bytes(int(np.prod(shape))))
        for signature in ("serving_default", "explain")
        for shape in invalid_shapes
    ]

    for python_executable in PYTHON_EXECUTABLES:
        replies, log = send_requests(python_executable, tmp_path / "export/savedmodel/1", requests + invalid_requests)
        for (_, shape, _), reply in zip(requests, replies, strict=False):
            expected = classifier.predict(images[: shape[0]])
            assert_allclose(reply["probabilities"], expected, atol=1e-4)
            assert_allclose(reply["confidence"], expected.max(axis=1), atol=1e-4)
            assert [label.decode() for label in reply["label"]] == classifier.labels(images[: shape[0]])
        if classifier.has_class_maps:
            assert_allclose(replies[len(BATCH_SIZES)]["class_maps"], classifier.class_maps(images[:1]), atol=1e-3)
        for (_, shape, _), message in zip(invalid_requests, replies[len(requests) :], strict=True):
            assert re.search(rf"must have the shape \[batch, {size}, {size}, 3\].*{' '.join(map(str, shape))}", message)
        assert find_reference_convolutions(log) == []
