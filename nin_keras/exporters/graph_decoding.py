"""The image rule as a TensorFlow graph, for the `encoded` signature. It uses only ops that old servers support."""

from typing import Any

import tensorflow as tf

from nin_keras.images.decoding import DEFAULT_IMAGE_RULE, GRAYSCALE_WEIGHTS
from nin_keras.images.image_rule import (
    FLIP_X_ORIENTATIONS,
    FLIP_Y_ORIENTATIONS,
    MAX_IMAGE_DIMENSION,
    MAX_PIXEL_COUNT,
    OVERSAMPLING,
    TRANSPOSE_ORIENTATIONS,
    ImageRule,
)
from nin_keras.utils.arrays import Tensor

EXIF_HEADER = b"Exif\0\0"
EXIF_ORIENTATION_TAG = 0x0112
EXIF_ENTRY_BYTES = 12
EXIF_TYPE_LONG = 4  # a 32-bit value
MAX_METADATA_BYTES = 65535
JPEG_DOWNSCALE_RATIOS = (1, 2, 4, 8)


def _read_bytes(data: Tensor, offset: Any, byte_count: Any) -> Tensor:
    """Return up to `byte_count` bytes of the string `data` from `offset`. Past its end, the result is empty."""
    data_length = tf.strings.length(data, unit="BYTE")
    clipped_offset = tf.clip_by_value(tf.cast(offset, tf.int32), 0, data_length)
    return tf.strings.substr(data, clipped_offset, byte_count)


def _read_uint(data: Tensor, offset: Any, byte_count: int, is_little_endian: Any = False) -> Tensor:
    """Return the unsigned integer at `offset` in `data`, capped at 2**29. Bytes past the end count as zero."""
    raw_bytes = tf.io.decode_raw(_read_bytes(data, offset, byte_count), tf.uint8, fixed_length=byte_count)
    byte_values = tf.cast(raw_bytes, tf.int64)
    byte_weights = tf.constant([256**power for power in range(byte_count)], tf.int64)
    value = tf.reduce_sum(byte_values * tf.where(is_little_endian, byte_weights, byte_weights[::-1]), axis=-1)
    return tf.cast(tf.minimum(value, 2**29), tf.int32)


def _find_jpeg_exif(data: Tensor) -> Tensor:
    """Return the EXIF block of the JPEG `data`, or an empty string if none precedes the start-of-scan marker."""

    def is_exif_segment(offset: Tensor) -> Tensor:
        is_app1_segment = _read_bytes(data, offset, 2) == b"\xff\xe1"
        return is_app1_segment & (_read_bytes(data, offset + 4, 6) == EXIF_HEADER)

    def should_skip_segment(offset: Tensor) -> Tensor:
        is_marker = _read_bytes(data, offset, 1) == b"\xff"
        is_before_scan = _read_bytes(data, offset + 1, 1) != b"\xda"
        return is_marker & is_before_scan & ~is_exif_segment(offset)

    def skip_segment(offset: Tensor) -> list[Tensor]:
        is_fill_byte = _read_bytes(data, offset + 1, 1) == b"\xff"
        segment_length = 2 + _read_uint(data, offset + 2, 2)
        return [offset + tf.where(is_fill_byte, 1, segment_length)]

    (offset,) = tf.while_loop(should_skip_segment, skip_segment, [tf.constant(2)])
    return tf.where(is_exif_segment(offset), _read_bytes(data, offset + 10, MAX_METADATA_BYTES), b"")


def _find_png_chunk(data: Tensor, chunk_type: bytes) -> Tensor:
    """Return the bytes of the PNG `data` that follow the header of its first `chunk_type` chunk, or an empty string."""

    def should_skip_chunk(offset: Tensor) -> Tensor:
        return (offset < tf.strings.length(data)) & (_read_bytes(data, offset + 4, 4) != chunk_type)

    def skip_chunk(offset: Tensor) -> list[Tensor]:
        return [offset + 12 + _read_uint(data, offset, 4)]  # the length, type and checksum take 12 bytes

    (offset,) = tf.while_loop(should_skip_chunk, skip_chunk, [tf.constant(8)])
    return _read_bytes(data, offset + 8, MAX_METADATA_BYTES)


def _read_orientation(exif: Tensor) -> Tensor:
    """Return the orientation in the first image file directory of `exif`, or 0 if it has none."""
    has_header = _read_bytes(exif, 0, 6) == EXIF_HEADER  # some PNG writers keep it
    exif = tf.where(has_header, _read_bytes(exif, 6, MAX_METADATA_BYTES), exif)
    is_little_endian = _read_bytes(exif, 0, 2) == b"II"

    def read_field(offset: Any, byte_count: int) -> Tensor:
        return _read_uint(exif, offset, byte_count, is_little_endian)

    directory_offset = read_field(4, 4)
    directory_end = directory_offset + 2 + EXIF_ENTRY_BYTES * read_field(directory_offset, 2)
    (entry_offset,) = tf.while_loop(
        lambda offset: (offset < directory_end) & (read_field(offset, 2) != EXIF_ORIENTATION_TAG),
        lambda offset: [offset + EXIF_ENTRY_BYTES],
        [directory_offset + 2],
    )
    is_long = read_field(entry_offset + 2, 2) == EXIF_TYPE_LONG
    has_orientation = entry_offset < directory_end
    orientation = tf.where(is_long, read_field(entry_offset + 8, 4), read_field(entry_offset + 8, 2))
    return tf.where(has_orientation, orientation, 0)


def _assert_size_limits(image_size: Tensor) -> Any:
    """Return a context whose ops run only if `image_size` is within `MAX_PIXEL_COUNT` and `MAX_IMAGE_DIMENSION`."""
    pixel_count = tf.reduce_prod(tf.cast(image_size, tf.int64))
    is_within_limits = (pixel_count <= MAX_PIXEL_COUNT) & (tf.reduce_max(image_size) <= MAX_IMAGE_DIMENSION)
    message = f"More than {MAX_PIXEL_COUNT:,} pixels, or a side of more than {MAX_IMAGE_DIMENSION:,}"
    return tf.control_dependencies([tf.Assert(is_within_limits, [message])])


def _decode_jpeg(data: Tensor, max_target_side: int, rule: ImageRule) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pixels of the JPEG `data`, their extent, and the EXIF block.

    The image is downscaled while it is decoded, by the ratio that `DecodedImage` uses for `max_target_side`. The extent
    is the height and width that the image fills. It is fractional if the ratio does not divide the original size.
    """
    image_size = tf.image.extract_jpeg_shape(data)[:2]
    ratios = JPEG_DOWNSCALE_RATIOS if rule.resize == "antialiased" else JPEG_DOWNSCALE_RATIOS[:1]
    max_ratio = tf.maximum(1, tf.reduce_min(image_size) // (OVERSAMPLING * max_target_side))
    allowed_ratio_count = tf.reduce_sum(tf.cast(max_ratio >= ratios, tf.int32))
    decoders = [
        lambda ratio=ratio: tf.io.decode_jpeg(data, 3, ratio, dct_method="INTEGER_ACCURATE") for ratio in ratios
    ]
    with _assert_size_limits(image_size):
        image = tf.switch_case(allowed_ratio_count - 1, decoders)
    extent = tf.cast(image_size / tf.gather(ratios, allowed_ratio_count - 1), tf.float32)
    return image, extent, _find_jpeg_exif(data)


def _decode_png(data: Tensor, rule: ImageRule) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 8-bit RGB pixels of the PNG `data`, their height and width, and the EXIF block."""
    signature_check = tf.Assert(_read_bytes(data, 0, 4) == b"\x89PNG", ["image_bytes must hold a JPEG or a PNG"])
    # The IHDR chunk has the width at byte 16, the height at 20, the bit depth at 24 and the color type at 25.
    with tf.control_dependencies([signature_check]):
        image_size = tf.stack([_read_uint(data, 20, 4), _read_uint(data, 16, 4)])
    is_16_bit = _read_uint(data, 24, 1) == 16
    # If a 1-, 2- or 4-bit file without alpha is decoded to four channels, TensorFlow makes it nearly transparent.
    has_alpha = (_read_uint(data, 25, 1) >= 4) | (_find_png_chunk(data, b"tRNS") != b"")

    def decode_to_8_bit(channel_count: int) -> Tensor:
        min_level, max_level = rule.levels
        channel_minimums = [min_level, min_level, min_level, 0][:channel_count]
        channel_maximums = [max_level, max_level, max_level, 65535][:channel_count]

        def decode_16_bit() -> Tensor:
            values = tf.cast(tf.io.decode_png(data, channel_count, tf.uint16), tf.float32)
            channel_ranges = tf.constant(channel_maximums, tf.float32) - channel_minimums
            scaled_values = (values - channel_minimums) / (channel_ranges / 255)
            return tf.saturate_cast(tf.round(scaled_values), tf.uint8)

        return tf.cond(is_16_bit, decode_16_bit, lambda: tf.io.decode_png(data, channel_count))

    def composite_on_background() -> Tensor:
        image = decode_to_8_bit(4)
        if rule.background is None:
            return image[..., :3]
        colors = tf.cast(image[..., :3], tf.float32)
        opacity = tf.cast(image[..., 3:], tf.float32) / 255
        return tf.cast(tf.round(rule.background + (colors - rule.background) * opacity), tf.uint8)

    with _assert_size_limits(image_size):
        image = tf.cond(has_alpha, composite_on_background, lambda: decode_to_8_bit(3))
    return image, tf.cast(image_size, tf.float32), _find_png_chunk(data, b"eXIf")


def _resize_like_pillow(image: Tensor, origin: Tensor, extent: Tensor, target_size: list[int]) -> Tensor:
    """Resize the region of `image` at `origin`, of size `extent`, to `target_size` with antialiasing.

    Pillow resizes horizontally and then vertically, and rounds after each pass.
    """
    batch = image[None]
    for is_resized_axis in ([False, True], [True, False]):
        scale = tf.where(is_resized_axis, target_size / extent, 1.0)
        batch = tf.raw_ops.ScaleAndTranslate(
            images=batch,
            size=tf.where(is_resized_axis, target_size, tf.shape(batch)[1:3]),
            scale=scale,
            translation=tf.where(is_resized_axis, -origin * scale, 0.0),
            kernel_type="triangle",
            antialias=True,
        )
        batch = tf.floor(batch + 0.5)
    return batch[0]


def _resize_like_keras(image: Tensor, target_size: list[int], rule: ImageRule) -> Tensor:
    """Resize `image` to `target_size` as Keras's `image_dataset_from_directory` does."""
    if rule.fit == "crop":
        image_size = tf.shape(image)[:2]
        crop_size = tf.clip_by_value(image_size[::-1] * target_size // target_size[::-1], 1, image_size)
        crop_origin = tf.pad((image_size - crop_size) // 2, [[0, 1]])
        image = tf.slice(image, crop_origin, tf.concat([crop_size, [3]], 0))
    image = tf.ensure_shape(image, (None, None, 3))
    if rule.fit == "pad":
        image = tf.image.resize_with_pad(image, *target_size, method=rule.resize)
    else:
        image = tf.image.resize(image, target_size, rule.resize)
    return tf.clip_by_value(tf.round(tf.cast(image, tf.float32)), 0, 255)


def _apply_orientation(image: Tensor, extent: Tensor, orientation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `image` flipped and transposed by the EXIF `orientation`, and the origin and extent of its content."""
    flips_rows = tf.reduce_any(orientation == FLIP_Y_ORIENTATIONS)
    flips_columns = tf.reduce_any(orientation == FLIP_X_ORIENTATIONS)
    swaps_axes = tf.reduce_any(orientation == TRANSPOSE_ORIENTATIONS)

    is_flipped_axis = tf.stack([flips_rows, flips_columns])
    # A flip moves the partly filled last pixel of a downscaled JPEG to the start of the axis.
    origin = tf.where(is_flipped_axis, tf.cast(tf.shape(image)[:2], tf.float32) - extent, 0.0)
    image = tf.reverse(image, tf.boolean_mask([0, 1], is_flipped_axis))

    axis_order = tf.where(swaps_axes, [1, 0, 2], [0, 1, 2])
    return tf.transpose(image, axis_order), tf.gather(origin, axis_order[:2]), tf.gather(extent, axis_order[:2])


def decode_image(data: Tensor, shape: list[int], rule: ImageRule = DEFAULT_IMAGE_RULE) -> Tensor:
    """Decode the JPEG or PNG `data` by `rule`, and return a uint8 image of `shape`."""
    is_jpeg = _read_bytes(data, 0, 2) == b"\xff\xd8"
    image, extent, exif = tf.cond(
        is_jpeg, lambda: _decode_jpeg(data, max(shape[:2]), rule), lambda: _decode_png(data, rule)
    )
    orientation = _read_orientation(exif) if rule.upright else tf.constant(1)
    image, origin, extent = _apply_orientation(image, extent, orientation)
    if rule.resize == "antialiased":
        image = _resize_like_pillow(image, origin, extent, shape[:2])
    else:
        image = _resize_like_keras(image, shape[:2], rule)
    if shape[2] == 1:
        image = tf.round(tf.reduce_sum(image * GRAYSCALE_WEIGHTS, axis=-1, keepdims=True))
    return tf.reshape(tf.saturate_cast(image, tf.uint8), shape)
