"""An image gives the same result in every input type, and in a forked process."""

import io
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageSequence

from nin_keras import ImageRule, NINError, export
from nin_keras.inference.inputs import InputReader
from tests.helpers import make_square_images, run_python
from tests.image_files import RGB, png

FRAMES = make_square_images(5)[0]


def read_pixels(images, **rule_options):
    return np.concatenate(list(InputReader((16, 16, 3), ImageRule(**rule_options), 2).iterate_batches(images)))


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def iterate_reused_buffer(kind):
    array, image, file, content = np.empty_like(FRAMES[0]), Image.new("RGB", (16, 16)), io.BytesIO(), bytearray()
    for frame in FRAMES:
        array[:], content[:] = frame, encode_png(frame)
        image.paste(Image.fromarray(frame))
        file.seek(0), file.write(content), file.truncate()
        yield {"array": array, "image": image, "file": file, "bytearray": content}[kind]


@pytest.mark.parametrize("kind", ["array", "image", "file", "bytearray"])
def test_input_reader_copies_each_image_when_iterator_reuses_buffer(kind):
    assert_array_equal(read_pixels(iterate_reused_buffer(kind)), FRAMES)


def test_input_reader_reads_each_frame_of_image_sequence(tmp_path):
    first_frame, *other_frames = map(Image.fromarray, FRAMES)
    first_frame.save(tmp_path / "pages.tif", save_all=True, append_images=other_frames)
    with Image.open(tmp_path / "pages.tif") as pages:
        assert_array_equal(read_pixels(ImageSequence.Iterator(pages)), FRAMES)


def test_input_reader_treats_encoded_bytes_as_one_image():
    for images in (encode_png(FRAMES[0]), memoryview(encode_png(FRAMES[0])), [encode_png(FRAMES[0])]):
        assert_array_equal(read_pixels(images), FRAMES[:1])


@pytest.mark.parametrize(("levels", "max_value"), [((0, 4000), 250), ((100, 4000), 5000), ((0, 65535), 65535)])
def test_input_reader_scales_uint16_array_like_16_bit_file(levels, max_value):
    values = np.random.default_rng(0).integers(0, max_value, (20, 24, 3), "uint16")
    color_file, gray_file = png(values, RGB, 16), encode_png(values[..., 0])
    expected = read_pixels(color_file, levels=levels)
    for image in (values, values.astype(">u2"), Image.open(io.BytesIO(color_file))):
        assert_array_equal(read_pixels(image, levels=levels), expected)
    assert_array_equal(read_pixels(values[..., 0], levels=levels), read_pixels(gray_file, levels=levels))


@pytest.mark.parametrize(
    ("images", "levels", "message"),
    [
        (FRAMES.astype("uint16"), (0, 65535), "may hold 8-bit pixels"),
        (FRAMES.astype("float32"), (0, 4000), "scale of dtype float32 is ambiguous"),
        (137, (0, 65535), r"array of shape \(height, width, channels\).*type int"),
        (FRAMES[0].tolist(), (0, 65535), "type list"),
    ],
)
def test_input_reader_rejects_ambiguous_input(images, levels, message):
    with pytest.raises(NINError, match=message):
        read_pixels(images, levels=levels)


FORKING_PROGRAM = """
import os, signal, sys, numpy as np, nin_keras
images = np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), "uint8")
for model in sys.argv[1:]:
    classifier = nin_keras.load(model, threads=2)
    expected = classifier.predict(images)
    if not (process_id := os.fork()):
        signal.alarm(30)
        try:
            print(np.allclose(classifier.predict(images), expected, atol=1e-5), flush=True)
        except nin_keras.NINError as error:
            print("forked" in str(error) and "raised", flush=True)
            os._exit(0)
        sys.exit()
    assert os.waitpid(process_id, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.slow
def test_classifier_predicts_or_raises_in_forked_child(run, tmp_path):
    export(run, tmp_path, "savedmodel,tflite")
    models = ["tiny-cifar10", run.path, tmp_path / "model.tflite", tmp_path / "savedmodel", run.path / "model.keras"]
    stdout = run_python("-c", FORKING_PROGRAM, *models).stdout
    assert stdout.split() == ["True", "True", "True", "raised", "raised"]
