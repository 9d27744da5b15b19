"""The image rule: the preprocessing that decodes and resizes an image file into a model's input.

This file needs only NumPy and Pillow. `nin export` copies it beside the ONNX and TFLite clients.
"""

import functools
import importlib.util
import io
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

Size = tuple[int, int]  # height, width
PixelSelector = Callable[[Image.Image], Image.Image]  # crops or subsamples an image, without interpolation

MAX_PIXEL_COUNT = 250_000_000  # the largest phone cameras give 200 million
TOO_MANY_PIXELS_MESSAGE = f"it has more than the limit of {MAX_PIXEL_COUNT:,} pixels"
# A warnings filter may turn the warning into an exception.
PILLOW_SIZE_ERRORS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
MAX_IMAGE_DIMENSION = (
    100_000  # of the height and width, since resizing keeps every pixel row in memory at the target width
)
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF", "PPM")
FULL_RANGE = (0, 65535)
# The EXIF orientations that need each step. The steps apply in this order.
FLIP_X_ORIENTATIONS = (2, 3, 7, 8)  # flip left to right
FLIP_Y_ORIENTATIONS = (3, 4, 6, 7)  # flip top to bottom
TRANSPOSE_ORIENTATIONS = (5, 6, 7, 8)  # transpose
# A JPEG is decoded at a reduced scale, down to this multiple of the target size. That barely changes the result.
OVERSAMPLING = 2
STRIP_PIXEL_COUNT = 2**22
# Images with more pixels than this are decoded one at a time, since a pixel takes at least 4 bytes.
LARGE_IMAGE_PIXEL_COUNT = 50_000_000
_LARGE_IMAGE_LOCK = threading.Lock()
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
COMPRESSED_PNG_METADATA = (b"zTXt", b"iTXt", b"iCCP")


@dataclass(frozen=True)
class ImageRule:
    """How a model's input images are decoded and resized. The rule is saved with the model, and in every export.

    Args:
        resize: The interpolation method. `"antialiased"` is Pillow's bilinear filter. `"bilinear"`, `"nearest"` and
            `"bicubic"` are TensorFlow's, which do not antialias.
        fit: How to handle another aspect ratio. `"stretch"` resizes the whole image. With TensorFlow's methods it may
            also be `"crop"` or `"pad"`.
        upright: Whether to apply the image's EXIF orientation.
        background: The gray level that transparent pixels are composited on. `None` ignores the alpha channel.
        levels: The two values of a 16-bit image that are mapped to 0 and 255.

    >>> ImageRule(resize="bilinear", upright=False, background=None).fit  # as `image_dataset_from_directory` does
    'stretch'
    """

    resize: str = "antialiased"
    fit: str = "stretch"
    upright: bool = True
    background: int | None = 255
    levels: tuple[int, int] = FULL_RANGE

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(self.levels))  # JSON gives a list
        supported_fits = ("stretch",) if self.resize == "antialiased" else ("stretch", "crop", "pad")
        if self.resize not in ("antialiased", "bilinear", "nearest", "bicubic") or self.fit not in supported_fits:
            raise ValueError(f"resize={self.resize!r} with fit={self.fit!r} is not supported. See help(ImageRule).")
        if not 0 <= self.levels[0] < self.levels[1] <= 65535 or not 0 <= (self.background or 0) <= 255:
            raise ValueError(
                f"`levels` must be increasing and within 0-65535, and `background` within 0-255. Received {self}."
            )

    def format_description(self) -> str:
        """Return the rule in words, as it is stored in a model's metadata."""
        orientation = "Apply the EXIF orientation" if self.upright else "Ignore EXIF"
        bit_depth = f"map 16-bit values {self.levels[0]}-{self.levels[1]} to 0-255"
        alpha = (
            "ignore transparency" if self.background is None else f"composite transparency on level {self.background}"
        )
        region = {"stretch": "the whole image", "crop": "its central crop", "pad": "it, padded with black,"}[self.fit]
        method = (
            "antialiased bilinear" if self.resize == "antialiased" else f"TensorFlow's non-antialiased {self.resize}"
        )
        return (
            f"{orientation}, {bit_depth}, {alpha}, then resize {region} with {method} filtering. "
            "Pixels are uint8 RGB, channels last. Grayscale is 0.299 R + 0.587 G + 0.114 B."
        )

    def compute_resize_ranges(self, source_size: Size, target_size: Size) -> list[tuple[range, range]]:
        """Return, for the y axis and then the x axis, the range of source pixels and the target range that it fills.

        Args:
            source_size: The height and width of the image, after EXIF orientation.
            target_size: The height and width of the model's input.
        """
        # TensorFlow computes this in float32. A range that is off by one pixel would move every sampling position.
        scale = max(
            np.float32(source_length) / np.float32(target_length)
            for source_length, target_length in zip(source_size, target_size, strict=True)
        )
        ranges = []
        for axis, other_axis in ((0, 1), (1, 0)):
            source_length, target_length = source_size[axis], target_size[axis]
            source_range, target_range = range(source_length), range(target_length)
            if self.fit == "crop":
                length_at_target_ratio = source_size[other_axis] * target_length // target_size[other_axis]
                crop_length = max(1, min(source_length, length_at_target_ratio))
                crop_start = (source_length - crop_length) // 2
                source_range = source_range[crop_start:][:crop_length]
            if self.fit == "pad":
                resized_length = np.float32(source_length) / scale
                padding = int((target_length - resized_length) / 2)
                target_range = target_range[padding:][: max(1, int(resized_length))]
            ranges.append((source_range, target_range))
        return ranges


@contextmanager
def open_image(source: str | os.PathLike[str] | IO[bytes] | Image.Image) -> Iterator[Image.Image]:
    """Open the file `source`, detecting its format by content, or copy it if it is a Pillow image.

    Raises `ValueError` or `OSError` if it cannot be read. `MAX_PIXEL_COUNT` replaces Pillow's limit, which would
    reject a 200-megapixel image.
    """
    with ExitStack() as stack:
        if isinstance(source, Image.Image):
            image = source.copy()
        else:
            file = stack.enter_context(Path(source).open("rb")) if isinstance(source, str | os.PathLike) else source
            image = stack.enter_context(_identify_image(file))
        pixel_count = image.width * image.height
        if pixel_count > MAX_PIXEL_COUNT:
            raise ValueError(TOO_MANY_PIXELS_MESSAGE)
        if max(image.size) > MAX_IMAGE_DIMENSION:
            raise ValueError(f"it has a side of {max(image.size):,} pixels, and the limit is {MAX_IMAGE_DIMENSION:,}")
        if pixel_count > LARGE_IMAGE_PIXEL_COUNT:
            stack.enter_context(_allow_large_image(pixel_count))
            stack.callback(image.close)  # frees the pixels before the lock is released
        yield image


@contextmanager
def _allow_large_image(pixel_count: int) -> Iterator[None]:
    """Hold the large-image lock, and raise Pillow's limit to `pixel_count`.

    That limit is global to the process, so it is raised only if needed, and is restored afterwards.
    """
    with _LARGE_IMAGE_LOCK:
        pillow_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = pillow_limit and max(pillow_limit, pixel_count)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


@functools.cache
def _get_formats() -> list[str]:
    """Return those of `FORMATS` that this installation of Pillow can open."""
    if importlib.util.find_spec("pi_heif"):
        importlib.import_module("pi_heif").register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _identify_image(file: IO[bytes]) -> Image.Image:
    """Call `Image.open` on `file`, allowing up to `MAX_PIXEL_COUNT` pixels. A `ValueError` says why that failed."""
    file.seek(0)
    if not (prefix := file.read(16)):
        raise ValueError("it is empty")
    if prefix.startswith(PNG_SIGNATURE):
        file = _remove_png_metadata(file)
    try:
        with suppress(*PILLOW_SIZE_ERRORS):
            return Image.open(file, formats=_get_formats())
        with _allow_large_image(MAX_PIXEL_COUNT):
            return Image.open(file, formats=_get_formats())
    except PILLOW_SIZE_ERRORS as error:
        raise ValueError(TOO_MANY_PIXELS_MESSAGE) from error
    except UnidentifiedImageError as error:
        for format_name in _get_formats():
            accepts_prefix = Image.OPEN[format_name][1]
            if accepts_prefix and accepts_prefix(prefix) is True:
                reason = f"it is a {format_name} file that is corrupt"
                if format_name == "TIFF":
                    reason += ", or has an unsupported bit depth such as 10 or 14; save it with 8 or 16 bits"
                raise ValueError(reason) from error
        raise ValueError("it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, HEIC, AVIF, PGM or PPM image") from error


def _remove_png_metadata(file: IO[bytes]) -> IO[bytes]:
    """Return a copy of the PNG `file` without compressed text and color profiles.

    Pillow rejects a file with more than 1 MB of those, which an edit history can reach.
    """
    file.seek(0)
    content = memoryview(file.read())
    stripped_file = io.BytesIO()
    stripped_file.write(PNG_SIGNATURE)
    start = len(PNG_SIGNATURE)
    while (chunk_type := bytes(content[start + 4 : start + 8])).isalpha():
        data_length = int.from_bytes(content[start : start + 4], "big")
        end = start + 12 + data_length  # the length, type and checksum take 4 bytes each
        if chunk_type not in COMPRESSED_PNG_METADATA:
            stripped_file.write(content[start:end])
        start = end
    return stripped_file


def read_exif_orientation(image: Image.Image) -> Any:
    """Return the EXIF orientation of `image`, or None.

    As in browsers, an orientation that is only in XMP metadata is ignored. Pillow applies a TIFF's orientation itself.
    """
    if "exif" not in image.info:
        return None
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        return exif.get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # viewers show an image with corrupt EXIF data as it is stored
        return None


def scale_to_8_bit(values: np.ndarray, levels: tuple[int, int]) -> np.ndarray:
    """Map 16-bit `values` from the range `levels` to uint8."""
    low, high = levels
    step = np.float32((high - low) / 255)
    return np.rint((values.clip(low, high) - low).astype("float32") / step).astype("uint8")


class DecodedImage:
    """An image decoded at its full bit depth. A JPEG is decoded at the reduced scale that `size` allows.

    Args:
        image: An opened image whose pixels have not been loaded yet.
        size: The target height and width.
        rule: How to convert and resize the image.
    """

    def __init__(self, image: Image.Image, size: Size, rule: ImageRule) -> None:
        self.image = image
        self.size = size
        self.rule = rule
        self.original_size = image.size  # width, height
        self.tiff_tags = dict(getattr(image, "tag_v2", {}))
        self.tiff_bit_depth = max(self.tiff_tags.get(ExifTags.Base.BitsPerSample, (0,)))
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no standard range; save it with 8 or 16 bits")
        is_planar = self.tiff_tags.get(ExifTags.Base.PlanarConfiguration) == 2
        if self.tiff_bit_depth > 8 and len(image.getbands()) > 1 and is_planar:
            raise ValueError("its 16-bit channels are stored in separate planes; save it with interleaved channels")
        self.raw_mode = _get_raw_mode(image)
        self.low_bytes = _decode_low_bytes(image, self.raw_mode)
        if self.raw_mode in ("1", "L;2", "L;4") and "transparency" in image.info:
            # Pillow scales the gray levels of such a PNG to 8 bits, but older versions skip the transparent level.
            max_level = {"1": 1, "L;2": 3, "L;4": 15}[self.raw_mode]
            image.info["transparency"] = (image.info["transparency"] & max_level) * 255 // max_level
        draft = image.draft(None, (OVERSAMPLING * max(size),) * 2) if rule.resize == "antialiased" else None
        image.load()
        # The width and height of the content. The last row and column of a reduced JPEG may extend past it.
        self.content_extent = tuple(map(float, draft[1][2:] if draft else image.size))
        self.orientation = read_exif_orientation(image) if rule.upright else None

    @property
    def oriented_size(self) -> Size:
        """The original height and width, after EXIF orientation."""
        return self.original_size if self.orientation in TRANSPOSE_ORIENTATIONS else self.original_size[::-1]

    @property
    def is_16_bit(self) -> bool:
        return self.image.mode.startswith("I") or self.low_bytes is not None

    def read_16_bit_values(self, select_pixels: PixelSelector) -> tuple[np.ndarray, np.ndarray]:
        """Return the colors and the alpha of the pixels that `select_pixels` keeps, as 0-65535 with channels last."""
        values = np.atleast_3d(np.asarray(select_pixels(self.image))).astype("int32")
        if self.low_bytes is not None:
            low_bytes = np.asarray(select_pixels(self.low_bytes))
            if self.raw_mode == "LA;16B":
                low_bytes = low_bytes[..., [1, 1, 1, 3]]
            values = values << 8 | low_bytes
        elif values.min() < 0 or values.max() > 65535:
            raise ValueError("its signed or 32-bit pixels have no standard range; save it with 8 or 16 unsigned bits")
        elif self.tiff_bit_depth in (12, 16):  # Pillow neither rescales nor inverts such a TIFF
            max_value = 2**self.tiff_bit_depth - 1
            is_white_zero = self.tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
            if is_white_zero:
                values = max_value - values
            values = (values * (65535 / max_value)).round().astype("int32")
        if values.shape[2] == 4:
            return values[..., :3], values[..., 3:]
        is_opaque = (values != self.image.info.get("transparency", -1)).any(axis=2, keepdims=True)
        return values, 65535 * is_opaque

    def convert_to_8_bit(self, select_pixels: PixelSelector) -> Image.Image:
        """Return the pixels that `select_pixels` keeps, as an 8-bit grayscale, RGB or RGBA image."""
        if self.is_16_bit:
            colors, alpha = self.read_16_bit_values(select_pixels)
            colors = np.broadcast_to(scale_to_8_bit(colors, self.rule.levels), (*colors.shape[:2], 3))
            return Image.fromarray(np.dstack([colors, scale_to_8_bit(alpha, FULL_RANGE)]))
        selection = select_pixels(self.image)
        if selection.has_transparency_data:
            return selection.convert("RGBA")
        return selection if selection.mode in ("L", "RGB") else selection.convert("RGB")

    def _iterate_oriented_strips(self) -> Iterator[Image.Image]:
        """Yield the opaque, oriented image in strips from top to bottom, so that a large one is never copied whole."""
        width, height = self.image.size
        is_transposed = self.orientation in TRANSPOSE_ORIENTATIONS
        step = max(1, STRIP_PIXEL_COUNT // (height if is_transposed else width))
        if is_transposed:
            boxes = [(left, 0, min(left + step, width), height) for left in range(0, width, step)]
        else:
            boxes = [(0, top, width, min(top + step, height)) for top in range(0, height, step)]
        if self.orientation in (FLIP_X_ORIENTATIONS if is_transposed else FLIP_Y_ORIENTATIONS):
            boxes.reverse()
        for box in boxes:
            strip = self.convert_to_8_bit(lambda image: image.crop(box) if len(boxes) > 1 else image)  # noqa: B023
            if strip.mode == "RGBA":
                if self.rule.background is not None:
                    strip = Image.alpha_composite(Image.new("RGBA", strip.size, (self.rule.background,) * 3), strip)
                strip = strip.convert("RGB")
            if self.orientation in FLIP_X_ORIENTATIONS:
                strip = strip.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            if self.orientation in FLIP_Y_ORIENTATIONS:
                strip = strip.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
            yield strip.transpose(Image.Transpose.TRANSPOSE) if is_transposed else strip

    def compute_pixels(self) -> np.ndarray:
        """Return the resized image, as uint8 RGB of shape `(height, width, 3)`."""
        return self._resize_antialiased() if self.rule.resize == "antialiased" else self._resize_like_tensorflow()

    def _resize_antialiased(self) -> np.ndarray:
        """Resize each strip horizontally, and then the joined strips vertically."""
        target_height, target_width = self.size
        width, height = self.image.size
        # Find the box of the content in the oriented image.
        left, top = 0.0, 0.0
        right, bottom = self.content_extent
        if self.orientation in FLIP_X_ORIENTATIONS:
            left, right = width - right, width
        if self.orientation in FLIP_Y_ORIENTATIONS:
            top, bottom = height - bottom, height
        if self.orientation in TRANSPOSE_ORIENTATIONS:
            left, top, right, bottom, height = top, left, bottom, right, width

        width_resized = Image.new("RGB", (target_width, height))
        y = 0
        for strip in self._iterate_oriented_strips():
            box = (left, 0, right, strip.height)
            width_resized.paste(strip.resize((target_width, strip.height), Image.Resampling.BILINEAR, box), (0, y))
            y += strip.height
        content_box = (0, top, target_width, bottom)
        return np.asarray(width_resized.resize((target_width, target_height), Image.Resampling.BILINEAR, content_box))

    def _resize_like_tensorflow(self) -> np.ndarray:
        """Resize in the same two passes as `_resize_antialiased`, with the interpolation of `tf.image.resize`."""
        method = self.rule.resize
        (source_y, target_y), (source_x, target_x) = self.rule.compute_resize_ranges(self.oriented_size, self.size)

        def resize_width(strip: Image.Image) -> np.ndarray:
            transposed = np.atleast_3d(np.asarray(strip)).swapaxes(0, 1)
            return _resize_first_axis(transposed, source_x, target_x, method).swapaxes(0, 1)

        width_resized = np.concatenate([resize_width(strip) for strip in self._iterate_oriented_strips()])
        resized = _resize_first_axis(width_resized, source_y, target_y, method)
        pixels = np.zeros((*self.size, 3), "uint8")
        pixels[np.ix_(target_y, target_x)] = np.rint(resized).clip(0, 255)
        return pixels


def _resize_first_axis(pixels: np.ndarray, source_range: range, target_range: range, method: str) -> np.ndarray:
    """Resize the rows `source_range` of `pixels` to the length of `target_range`.

    As in `tf.image.resize` without antialiasing, `method` interpolates between at most the four nearest rows.
    """
    source_length, target_length = len(source_range), len(target_range)
    scale = np.float32(source_length) / np.float32(target_length)
    centers = (np.arange(target_length, dtype="float32") + 0.5) * scale
    if method == "nearest":
        return pixels[source_range.start + np.minimum(centers.astype(int), source_length - 1)]
    row_indices = np.floor(centers - 0.5).astype(int)[:, None] + np.arange(-1, 3)
    distances = np.abs(row_indices + 0.5 - centers[:, None])
    if method == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:  # the Keys cubic kernel
        inner_weights = (1.5 * distances - 2.5) * distances**2 + 1
        outer_weights = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
        weights = np.where(distances < 1, inner_weights, outer_weights)
    weights = weights * ((row_indices >= 0) & (row_indices < source_length))
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype("float32")
    nearest_rows = pixels[source_range.start + row_indices.clip(0, source_length - 1)].astype("float32")
    return np.einsum("rt,rtwc->rwc", weights, nearest_rows)


def _get_raw_mode(image: Image.Image) -> str:
    """Return Pillow's name for the stored pixel format, such as `RGB;16B`, if `image` is an unloaded PNG or TIFF."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF"):
        return ""
    return _get_decoder_arguments(tiles[0])[0]


def _get_decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """Return the decoder arguments of `tile` as a tuple. The first is the raw mode, which Pillow may store alone."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _decode_low_bytes(image: Any, raw_mode: str) -> Image.Image | None:
    """Return the low byte of each value of `image`, or None unless `raw_mode` has several 16-bit channels.

    Pillow keeps only the high bytes of such an image. Decoding it again in the opposite byte order gives the low ones.
    """
    channels, _, byte_order = raw_mode.partition(";16")
    if not byte_order or channels not in ("RGB", "RGBX", "RGBA", "LA"):
        return None
    opposite_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[byte_order]
    # A pixel of grayscale and alpha has four bytes, so RGBA holds all of them.
    swapped_mode = "RGBA" if channels == "LA" else f"{channels};16{opposite_order}"
    low_bytes: Any = Image.open(image.fp)
    low_bytes.tile = [tile._replace(args=(swapped_mode, *_get_decoder_arguments(tile)[1:])) for tile in low_bytes.tile]
    low_bytes.load()
    return low_bytes


def read(photo: str, shape: Sequence[int], rule: Mapping[str, Any] | None = None) -> np.ndarray:
    """Return an image file as the input of an exported model: a uint8 batch of shape `(1, *shape)`.

    Args:
        photo: The path of the image.
        shape: The `input_shape` in the export's metadata: height, width and channel count.
        rule: The `reading` in that metadata, which holds the fields of an `ImageRule`.
    """
    height, width, channel_count = shape
    with open_image(photo) as image:
        pixels = DecodedImage(image, (height, width), ImageRule(**(rule or {}))).compute_pixels()
    mode = "L" if channel_count == 1 else "RGB"
    return np.asarray(Image.fromarray(pixels).convert(mode)).reshape(1, *shape)
