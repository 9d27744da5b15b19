"""Encoders for the PNG and TIFF variants that Pillow cannot save."""

import struct
import zlib

import numpy as np

GRAYSCALE, RGB, PALETTE, GRAYSCALE_ALPHA, RGBA = 0, 2, 3, 4, 6
# For each PNG color type, the number of samples per pixel and the allowed bit depths.
COLOUR_TYPES = {
    GRAYSCALE: (1, (1, 2, 4, 8, 16)),
    RGB: (3, (8, 16)),
    PALETTE: (1, (1, 2, 4, 8)),
    GRAYSCALE_ALPHA: (2, (8, 16)),
    RGBA: (4, (8, 16)),
}
# The first row, first column, y stride and x stride of each pass of an interlaced PNG.
ADAM7_PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def chunk(chunk_type, payload):
    """Return an encoded PNG chunk."""
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def pack_samples(samples, bit_depth):
    """Return `samples` as bytes, with `bit_depth` bits each and the most significant bit first."""
    bits = (samples.reshape(-1, 1).astype(int) >> np.arange(bit_depth)[::-1]) & 1
    return np.packbits(bits).tobytes()


def png(samples, color_type, bit_depth, is_interlaced=False, before=b"", after=b""):
    """Return an encoded PNG. `before` and `after` are chunks to insert before and after the pixel data."""
    height, width, _ = samples.shape
    scanlines = b""
    for top, left, y_stride, x_stride in ADAM7_PASSES if is_interlaced else [(0, 0, 1, 1)]:
        if left < width:
            for row in samples[top::y_stride, left::x_stride]:
                scanlines += b"\0" + pack_samples(row, bit_depth)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, is_interlaced))
    pixel_chunk = chunk(b"IDAT", zlib.compress(scanlines))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixel_chunk + after + chunk(b"IEND", b"")


def random_png(rng, size, color_type, bit_depth, is_interlaced, has_transparency_chunk, before=b"", after=b""):
    """Return an encoded PNG, and its colors and alpha from 0 to 1.

    `has_transparency_chunk` adds a tRNS chunk, if `color_type` allows one.
    """
    max_value = 2**bit_depth - 1
    samples = rng.integers(0, max_value + 1, (*size, COLOUR_TYPES[color_type][0]))
    samples[rng.random(size) < 0.3] = samples[0, 0]
    colors, alpha = samples / max_value, np.ones((*size, 1))
    if color_type == PALETTE:
        palette = rng.integers(0, 256, (max_value + 1, 4), dtype="uint8")
        alpha_count = rng.integers(1, max_value + 2) if has_transparency_chunk else 0
        palette[alpha_count:, 3] = 255
        before += chunk(b"PLTE", palette[:, :3].tobytes())
        if has_transparency_chunk:
            before += chunk(b"tRNS", palette[:alpha_count, 3].tobytes())
        colors, alpha = np.split(palette[samples[..., 0]] / 255, [3], axis=-1)
    elif color_type in (GRAYSCALE_ALPHA, RGBA):
        colors, alpha = colors[..., :-1], colors[..., -1:]
    elif has_transparency_chunk:
        before += chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
        alpha = (samples != samples[0, 0]).any(axis=-1, keepdims=True).astype(float)
    content = png(samples, color_type, bit_depth, is_interlaced, before, after)
    return content, np.broadcast_to(colors, (*size, 3)), alpha


def encode_tiff(samples, bit_depth, photometric, is_planar=False):
    """Return an uncompressed little-endian TIFF."""
    height, width, channel_count = samples.shape
    planes = np.moveaxis(samples, 2, 0) if is_planar else [samples]
    strips = [plane.astype("<u2").tobytes() if bit_depth == 16 else pack_samples(plane, bit_depth) for plane in planes]
    strip_sizes = [len(strip) for strip in strips]
    body = b"".join(strips)
    tags = {
        256: [width],
        257: [height],
        258: [bit_depth] * channel_count,
        259: [1],  # no compression
        262: [photometric],
        273: np.cumsum([8, *strip_sizes[:-1]]),  # strip offsets
        277: [channel_count],
        278: [height],  # rows per strip
        279: strip_sizes,
        284: [1 + is_planar],
    }
    tag_directory = struct.pack("<H", len(tags))
    for tag, values in tags.items():
        value_field = np.array(values, "<u2").tobytes()
        if len(value_field) > 4:  # the values go in the body, and the field holds their offset
            value_field, body = struct.pack("<I", 8 + len(body)), body + value_field
        tag_directory += struct.pack("<HHI4s", tag, 3, len(values), value_field)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + tag_directory + bytes(4)
