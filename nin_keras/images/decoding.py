"""Decoding images with an `ImageRule`, and reporting why an image cannot be decoded.

The decoding and resizing itself is `DecodedImage` in `image_rule.py`. Training reads through `data/cache.py`.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import IO

import numpy as np
from PIL import Image

from nin_keras.errors import NINError
from nin_keras.images.image_rule import (
    TRANSPOSE_ORIENTATIONS,
    DecodedImage,
    ImageRule,
    Size,
    open_image,
    read_exif_orientation,
)
from nin_keras.utils.files import PathLike

DEFAULT_IMAGE_RULE = ImageRule()
DEFAULT_MAX_IMAGE_SIZE = 128
GRAYSCALE_WEIGHTS = (0.299, 0.587, 0.114)

ImageSource = PathLike | IO[bytes] | Image.Image


class UnreadableImage(NINError):
    """An image cannot be decoded. With `is_io_error`, the system failed to read the file, which may be valid."""

    def __init__(self, source: object, reason: str, is_io_error: bool = False) -> None:
        super().__init__(f"Cannot read {source}: {reason}.")
        self.source = source
        self.reason = reason
        self.is_io_error = is_io_error


@contextmanager
def open_image_source(source: ImageSource) -> Iterator[Image.Image]:
    """Open `source`, detecting its format by content. An error inside the block is raised as `UnreadableImage`."""
    if isinstance(source, Image.Image) and getattr(source, "tile", None) and not source.tell():
        # The image is not decoded yet. Reopen its file, which has the bit depth that Pillow would lose.
        source = getattr(source, "filename", None) or getattr(source, "fp", None) or source
    try:
        with open_image(source) as image:
            yield image
    except MemoryError as error:  # the file may be valid, so it must not be skipped silently
        raise NINError(f"There is not enough memory to decode {source}. Free memory, or downscale it.") from error
    except Exception as error:  # decoders raise many exception types
        is_io_error = getattr(error, "errno", None) not in (None, errno.EINVAL)  # a corrupt offset gives EINVAL
        reason = getattr(error, "strerror", None) or str(error).strip()
        raise UnreadableImage(source, reason, is_io_error) from error


def read_oriented_size(source: ImageSource) -> Size:
    """Return the height and width of `source` after EXIF orientation, reading only its header."""
    with open_image_source(source) as image:
        return image.size if read_exif_orientation(image) in TRANSPOSE_ORIENTATIONS else image.size[::-1]


def read_image(source: ImageSource, size: Size, rule: ImageRule = DEFAULT_IMAGE_RULE) -> np.ndarray:
    """Return `source` decoded and resized to `size` by `rule`, as uint8 RGB of shape `(height, width, 3)`."""
    with open_image_source(source) as image:
        return DecodedImage(image, size, rule).compute_pixels()


def catch_decode_errors[Item, Result](read: Callable[[Item], Result]) -> Callable[[Item], Result | UnreadableImage]:
    """Wrap `read` to return an `UnreadableImage` instead of raising it, so that one file does not stop the others."""

    def read_or_return_error(item: Item) -> Result | UnreadableImage:
        try:
            return read(item)
        except UnreadableImage as error:
            return error

    return read_or_return_error


def convert_channels(images: np.ndarray, channel_count: int) -> np.ndarray:
    """Return uint8 `images` with `channel_count` channels, converting to grayscale or repeating the one channel."""
    if images.shape[-1] == channel_count:
        return images
    if channel_count == 3:
        return images.repeat(3, axis=-1)
    luminance = images @ np.array(GRAYSCALE_WEIGHTS, "float32")
    return np.rint(luminance).astype("uint8")[..., None]


def resize_array(images: np.ndarray, size: Size, rule: ImageRule = DEFAULT_IMAGE_RULE) -> np.ndarray:
    """Return `images`, a uint8 batch with 1, 3 or 4 channels, resized to `size` by `rule` and without alpha."""
    if images.shape[1:3] == size and images.shape[3] != 4:
        return images
    is_grayscale = images.shape[3] == 1
    channel_count = 1 if is_grayscale else 3
    pillow_images = (Image.fromarray(image[..., 0] if is_grayscale else image) for image in images)
    resized_images = np.empty((len(images), *size, channel_count), "uint8")
    for index, pixels in enumerate(map_in_parallel(lambda image: read_image(image, size, rule), pillow_images, size)):
        resized_images[index] = pixels[..., :channel_count]
    return resized_images


def generate_smooth_noise(image_count: int, size: Size) -> np.ndarray:
    """Return `image_count` smooth random RGB images of `size`, as test inputs for when there is no data."""
    noise = np.random.default_rng(0).integers(0, 256, (image_count, 6, 6, 3), "uint8")
    return resize_array(noise, size)


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], size: Size
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, from a thread pool. Pillow releases the GIL.

    `size` is the image size of the results. It limits how many are prefetched, and so the memory use.
    """
    worker_count = min(os.cpu_count() or 1, 8)
    prefetch_count = max(worker_count, min(256, 2**25 // (size[0] * size[1])))
    remaining_items = iter(items)
    with ThreadPoolExecutor(worker_count) as pool:
        while chunk := list(islice(remaining_items, prefetch_count)):
            # Submit batches, because scheduling one task costs as much as decoding a small image.
            batch_size = max(1, len(chunk) // (4 * worker_count))
            batches = [chunk[start : start + batch_size] for start in range(0, len(chunk), batch_size)]
            for results in pool.map(lambda batch: [function(item) for item in batch], batches):
                yield from results


def choose_image_size(original_sizes: Iterable[Size], max_image_size: int = DEFAULT_MAX_IMAGE_SIZE) -> Size:
    """Return the size to decode images of `original_sizes` at.

    Small images that all have one size keep it. Otherwise the result is a square of about the median area, whose
    size is a multiple of 8 and is capped at `max_image_size`.
    """
    sizes = list(original_sizes) or [(max_image_size, max_image_size)]
    if len(set(sizes)) == 1 and max(sizes[0]) <= max(max_image_size, 32):
        return sizes[0]
    median_size = float(np.median(np.sqrt(np.prod(sizes, axis=1))))
    square_size = min(max_image_size, 8 * max(1, round(median_size / 8)))
    return square_size, square_size
