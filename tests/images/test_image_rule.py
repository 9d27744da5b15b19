import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from nin_keras import load, train
from nin_keras.images import image_rule
from nin_keras.images.decoding import UnreadableImage, read_image, read_oriented_size
from nin_keras.images.image_rule import ImageRule
from tests.helpers import FAST_SETTINGS, make_smooth_image, run_python, save_with_orientation
from tests.image_files import GRAYSCALE, RGB, encode_tiff, png

# `make_smooth_image(96, 64)` in each EXIF orientation. These are stored, since the package has no HEIC encoder.
HEIC_DIRECTORY = Path(__file__).parent / "heic"


def write_image_variants(directory, seed=0):
    """Write one image in many formats. Return each path, its expected image, and its tolerance in gray levels."""
    directory.mkdir(parents=True, exist_ok=True)
    original = make_smooth_image(96, 64, seed)
    grayscale, palette = original.convert("L"), original.quantize(64)
    transparent, composited = original.convert("RGBA"), original.copy()
    transparent.paste((9, 200, 9, 0), (0, 0, 40, 30))
    composited.paste("white", (0, 0, 40, 30))
    is_transparent_index = np.asarray(palette)[..., None] == 3
    composited_palette = Image.fromarray(np.where(is_transparent_index, 255, palette.convert("RGB")).astype("uint8"))
    grayscale_16_bit = Image.fromarray(np.asarray(grayscale).astype("uint16") * 257)
    edit_history = PngImagePlugin.PngInfo()
    edit_history.add_itxt("XML:com.adobe.xmp", "<rdf:li>edit</rdf:li>" * 100_000, zip=True)
    max_quality = {"quality": 100, "subsampling": 0}
    variants = [
        ("a.JPG", original, max_quality, original, 2),
        ("progressive.jfif", original, {**max_quality, "progressive": True}, original, 2),
        ("cmyk.jpeg", original.convert("CMYK"), max_quality, original, 2),
        ("a.webp", original, {"lossless": True}, original, 0),
        ("a.tiff", original, {}, original, 0),
        ("a.bmp", original, {}, original, 0),
        ("a.ppm", original, {}, original, 0),
        ("a.pgm", grayscale, {}, grayscale, 0),
        ("16.pgm", grayscale_16_bit, {}, grayscale, 0),
        ("history.png", original, {"pnginfo": edit_history}, original, 0),
        ("really a png.jpg", original, {"format": "PNG"}, original, 0),
        ("no extension 写真", original, {"format": "PNG"}, original, 0),
        ("short exif.jpg", original, {**max_quality, "exif": b"Exif\0\0II*\0", "dpi": (72, 72)}, original, 2),
        ("bad exif.png", original, {"exif": b"Exif\0\0garbagegarbage"}, original, 0),
        ("grayscale.png", grayscale, {}, grayscale, 0),
        ("16.png", grayscale_16_bit, {}, grayscale, 0),
        ("16.tif", grayscale_16_bit, {}, grayscale, 0),
        ("palette.png", palette, {}, palette, 0),
        ("animated.gif", palette, {"save_all": True, "append_images": [grayscale]}, palette, 0),
        ("transparent.gif", palette, {"transparency": 3, "optimize": False}, composited_palette, 0),
        ("alpha.png", transparent, {}, composited, 0),
        ("alpha.webp", transparent, {"lossless": True, "exact": True}, composited, 0),
        ("grayscale alpha.png", transparent.convert("LA"), {}, composited.convert("L"), 0),
    ]
    cases = []
    for name, image, save_options, expected_image, tolerance in variants:
        image.save(directory / name, **save_options)
        cases.append((directory / name, expected_image.convert("RGB"), tolerance))
    if not seed:
        cases += [(Path(shutil.copy(path, directory)), original, 3) for path in HEIC_DIRECTORY.iterdir()]
    exif_formats = {"png": ({}, 0), "jpg": (max_quality, 2), "tif": ({}, 0), "webp": ({"lossless": True}, 0)}
    for suffix, (save_options, tolerance) in exif_formats.items():
        for orientation in range(2, 9):
            path = directory / f"oriented{orientation}.{suffix}"
            cases.append((save_with_orientation(original, path, orientation, **save_options), original, tolerance))
    return cases


def test_read_image_matches_reference_for_each_format(tmp_path):
    for path, expected_image, tolerance in write_image_variants(tmp_path):
        expected = np.asarray(expected_image.resize((24, 32), Image.Resampling.BILINEAR)).astype(int)
        assert np.abs(read_image(path, (32, 24)) - expected).max() <= tolerance, path.name
        assert read_oriented_size(path) == (64, 96), path.name


def test_train_and_predict_accept_each_format(tmp_path):
    cases = write_image_variants(tmp_path / "data" / "Käse" / "2024" / "May")
    cases += write_image_variants(tmp_path / "data" / "猫", seed=1)
    run = train(tmp_path / "data", tmp_path / "run", image_size=16, **FAST_SETTINGS)
    assert sum(run.record["data"]["split"].values()) == len(cases) and run.record["class_names"] == ["Käse", "猫"]
    model = load(run)
    paths, expected_images, _ = zip(*cases, strict=True)
    np.testing.assert_allclose(model.predict(paths), model.predict(expected_images), atol=0.02)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(200, 900), st.integers(200, 900), st.integers(1, 8))
def test_read_image_stays_accurate_for_reduced_scale_jpeg(tmp_path_factory, width, height, orientation):
    image = make_smooth_image(width, height)
    path = tmp_path_factory.mktemp("jpeg") / "a.jpg"
    save_with_orientation(image, path, orientation, quality=100, subsampling=0)
    expected = np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR)).astype(int)
    assert np.abs(read_image(path, (16, 16)) - expected).max() <= 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_image_reports_cause_for_unreadable_file(tmp_path):
    make_smooth_image(300, 200).save(tmp_path / "valid.jpg")
    make_smooth_image(4, 4).save(tmp_path / "valid.png")
    Image.new("F", (4, 4)).save(tmp_path / "float.tif")
    valid_png = (tmp_path / "valid.png").read_bytes()

    def make_png_with_declared_size(side_length):
        header = b"IHDR" + struct.pack(">II", side_length, side_length) + valid_png[24:29]
        return valid_png[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid_png[33:]

    cases = [
        (b"", "empty"),
        (b"<html>", "not a JPEG"),
        ((tmp_path / "valid.jpg").read_bytes()[:1500], "truncated"),
        ((tmp_path / "float.tif").read_bytes(), "floating-point"),
        (encode_tiff(np.zeros((4, 4, 1), int), 10, 1), "TIFF file .* such as 10 or 14"),
        (encode_tiff(np.zeros((4, 4, 3), int), 16, 2, is_planar=True), "separate planes"),
        (make_png_with_declared_size(16_000), "limit of 250,000,000"),
        (make_png_with_declared_size(90_000), "limit of 250,000,000"),
    ]
    for content, expected_reason in cases:
        (tmp_path / "x.jpg").write_bytes(content)
        with pytest.raises(UnreadableImage, match=f"x.jpg.*{expected_reason}"):
            read_image(tmp_path / "x.jpg", (8, 8))


@pytest.mark.parametrize(("bit_depth", "channel_count", "photometric"), [(12, 1, 1), (16, 1, 0), (8, 1, 0), (16, 3, 2)])
def test_read_image_applies_tiff_bit_depth_and_polarity(bit_depth, channel_count, photometric):
    expected = np.asarray(make_smooth_image(12, 8))[..., :channel_count]
    stored = np.rint((expected if photometric else 255 - expected) * ((2**bit_depth - 1) / 255))
    assert (read_image(io.BytesIO(encode_tiff(stored, bit_depth, photometric)), (8, 12)) == expected).all()


@pytest.mark.parametrize("kind", ["grayscale PNG", "color PNG", "color TIFF", "white on transparent", "RGBA arrays"])
def test_train_fits_image_rule_and_saves_it_with_model(kind, tmp_path):
    labels = np.arange(60) % 2
    drawings = np.random.default_rng(0).integers(0, 30, (60, 16, 16, 3))
    drawings[labels == 0, 4:12, 7:9] = drawings[labels == 1, 7:9, 4:12] = 120
    white_on_transparent = np.concatenate([np.full_like(drawings, 255), 2 * drawings[..., :1]], axis=-1).astype("uint8")
    files = [tmp_path / "data" / str(label) / f"{index}.png" for index, label in enumerate(labels)]
    for path, values_16_bit, rgba_pixels in zip(files, drawings + 7700, white_on_transparent, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rgba_pixels).save(path)
        if kind == "grayscale PNG":
            path.write_bytes(png(values_16_bit[..., :1], GRAYSCALE, 16))
        elif kind == "color PNG":
            path.write_bytes(png(values_16_bit, RGB, 16))
        elif kind == "color TIFF":
            path.write_bytes(encode_tiff(values_16_bit, 16, 2))
    data = (white_on_transparent, labels) if "arrays" in kind else tmp_path / "data"
    run = train(data, tmp_path / "run", **{**FAST_SETTINGS, "epochs": 12}, report=False)
    model = load(shutil.copy(run.path / "model.keras", tmp_path / "alone.keras"))
    assert np.ptp(read_image(files[0], (16, 16), model.image_rule)) > 200
    assert run.accuracy == 1 and model.labels(files) == [str(label) for label in labels]


@pytest.mark.parametrize("rule", [ImageRule(), ImageRule("bilinear", "crop")])
def test_read_image_gives_same_pixels_when_reading_in_strips(rule, tmp_path, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 45, 4), dtype="uint8"))
    files = [save_with_orientation(noise, tmp_path / f"{orientation}.png", orientation) for orientation in range(1, 9)]
    expected = read_image(files[0], (20, 24), rule)
    monkeypatch.setattr(image_rule, "STRIP_PIXEL_COUNT", 500)
    assert all(np.array_equal(read_image(file, (20, 24), rule), expected) for file in files)


def test_map_in_parallel_decodes_large_images_one_at_a_time(tmp_path):
    Image.new("LA", (9000, 7000), 90).save(tmp_path / "a.png", compress_level=1)
    script = f"""from nin_keras.images.decoding import map_in_parallel, read_image
list(map_in_parallel(lambda path: read_image(path, (8, 8)), [{str(tmp_path / "a.png")!r}] * 2, (8, 8)))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    peak_memory_bytes = 1024 * int(run_python("-c", script).stdout)
    decoded_image_bytes = 4 * 9000 * 7000
    assert peak_memory_bytes < 1.9 * decoded_image_bytes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_read_image_exceeds_pillow_limit_without_changing_it(suffix, tmp_path, monkeypatch):
    make_smooth_image(200, 200).save(tmp_path / f"a.{suffix}")
    expected = read_image(tmp_path / f"a.{suffix}", (8, 8))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    monkeypatch.setattr(image_rule, "LARGE_IMAGE_PIXEL_COUNT", 5_000)
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}", (8, 8)), expected)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / f"a.{suffix}")


def test_import_leaves_pillow_limits_unchanged():
    program = """from PIL import Image, PngImagePlugin
limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
import nin_keras.images.decoding
assert limits == (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK)"""
    assert run_python("-c", program, check=False).returncode == 0


@pytest.mark.parametrize("size", [(1, 100_001), (100_001, 1)])
def test_read_image_rejects_side_over_limit(size, tmp_path):
    Image.new("1", size).save(tmp_path / "strip.png")
    with pytest.raises(UnreadableImage, match="side of 100,001 pixels, and the limit is 100,000"):
        read_image(tmp_path / "strip.png", (8, 8))
