"""The package's decoder, which the clients share, and the `encoded` signature's, against known pixels."""

import functools
import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from nin_keras import load
from nin_keras.exporters.graph_decoding import decode_image
from nin_keras.exporters.publishing import publish_files
from nin_keras.images.decoding import read_image
from nin_keras.images.image_rule import ImageRule
from tests.helpers import ROOT, STORED_TRANSPOSES, make_smooth_image
from tests.image_files import COLOUR_TYPES, chunk, random_png

pytestmark = pytest.mark.colab
SIZE = (9, 12)
RULES = [ImageRule(), ImageRule(background=0, levels=(20_000, 40_000)), ImageRule(upright=False, background=None)]


@functools.cache
def build_graph_decoder(rule):
    return tf.function(
        lambda data: decode_image(data, [*SIZE, 3], rule), [tf.TensorSpec((), tf.string)], autograph=False
    )


def assert_decodes_to(content, expected, rule, tolerance=2):
    package_pixels, graph_pixels = (
        read_image(io.BytesIO(content), SIZE, rule).astype(int),
        build_graph_decoder(rule)(content).numpy(),
    )
    assert (
        np.abs(package_pixels - graph_pixels).max() <= 2
        and np.abs(package_pixels - np.asarray(expected)).max() <= tolerance
    )


def encode_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def encode_xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def orient_and_resize(stored_image, orientation, rule):
    """Return `stored_image` with `orientation` applied if `rule` requires it, resized to `SIZE`."""
    if orientation > 1 and rule.upright:
        stored_image = stored_image.transpose(
            Image.Transpose[STORED_TRANSPOSES[{6: 8, 8: 6}.get(orientation, orientation)]]
        )
    return stored_image.resize(SIZE[::-1], Image.Resampling.BILINEAR)


@pytest.mark.parametrize("file_name", ["model.onnx", "model.tflite"])
def test_publish_files_copies_package_image_rule_module(file_name, tmp_path):
    (tmp_path / file_name).touch()
    metadata = load("tiny-cifar10").facts
    publish_files(tmp_path, tmp_path / "export", {file_name: {"weights": "other"}}, metadata, None)
    assert (tmp_path / "export/image_rule.py").read_bytes() == (ROOT / "nin_keras/images/image_rule.py").read_bytes()


@pytest.mark.parametrize("rule", RULES)
def test_decoders_match_expected_pixels_for_every_png_format(rule):
    rng = np.random.default_rng(0)
    png_formats = [(color_type, depth) for color_type, (_, depths) in COLOUR_TYPES.items() for depth in depths]
    for (color_type, depth), interlaced, has_transparency_chunk in itertools.product(
        png_formats, (False, True), (False, True)
    ):
        orientation, exif_position = int(rng.integers(1, 9)), rng.choice(["before", "after"])
        chunks = {exif_position: chunk(b"eXIf", encode_exif(orientation)[rng.choice([0, 6]) :])}
        chunks["before"] = chunks.get("before", b"") + chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + encode_xmp(3))
        content, colors, alpha = random_png(
            rng, rng.integers(1, 30, 2), color_type, depth, interlaced, has_transparency_chunk, **chunks
        )
        if depth == 16:
            colors = np.interp(65535 * colors, rule.levels, (0, 1))
        composited = 255 * colors if rule.background is None else 255 * colors * alpha + rule.background * (1 - alpha)
        assert_decodes_to(
            content, orient_and_resize(Image.fromarray(np.rint(composited).astype("uint8")), orientation, rule), rule
        )


@pytest.mark.parametrize("rule", RULES[::2])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_decoders_apply_exif_orientation_and_ignore_xmp_for_jpeg(mode, rule):
    rng = np.random.default_rng(0)
    for exif_orientation, xmp_orientation in itertools.product(range(9), (0, 6)):
        metadata = {
            "exif": encode_exif(exif_orientation) if exif_orientation else b"",
            "xmp": encode_xmp(xmp_orientation) if xmp_orientation else None,
        }
        image, file = make_smooth_image(*rng.integers(20, 200, 2)).convert(mode), io.BytesIO()
        image.save(file, "JPEG", quality=100, subsampling=0, progressive=bool(rng.integers(2)), **metadata)
        # Both decoders downscale before they convert CMYK to RGB.
        tolerance = 3 if mode == "CMYK" else 2
        assert_decodes_to(
            file.getvalue(), orient_and_resize(Image.open(file).convert("RGB"), exif_orientation, rule), rule, tolerance
        )


@pytest.mark.parametrize("resize", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_read_image_matches_graph_decoder_for_keras_resize_methods(resize, fit):
    rng, rule = np.random.default_rng(0), ImageRule(resize, fit)
    for _ in range(20):
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (*rng.integers(8, 60, 2), 3), "uint8")).save(file, "PNG")
        assert_decodes_to(file.getvalue(), build_graph_decoder(rule)(file.getvalue()), rule)
