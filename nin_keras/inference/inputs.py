"""Converting each input type that a `Classifier` accepts to uint8 batches of its input shape."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from nin_keras.errors import NINError
from nin_keras.images.arrays import convert_to_images
from nin_keras.images.decoding import convert_channels, map_in_parallel, read_image, resize_array
from nin_keras.images.image_rule import FULL_RANGE, ImageRule, scale_to_8_bit

PATH_TYPES = (str, os.PathLike)
BYTES_TYPES = (bytes, bytearray, memoryview)


@dataclass(frozen=True)
class InputReader:
    """Applies a model's image rule, so that an image gives the same pixels in every input type."""

    input_shape: tuple[int, int, int]
    image_rule: ImageRule
    batch_size: int

    def iterate_batches(self, images: Any) -> Iterator[np.ndarray]:
        """Yield uint8 batches of `images`, which is an array, a single image, or an iterable of images."""
        if hasattr(images, "shape") and not isinstance(images, BYTES_TYPES):
            batch = self._convert_array(images)
            for start in range(0, len(batch), self.batch_size):
                yield self._resize_batch(batch[start : start + self.batch_size])
        elif (
            isinstance(images, (*PATH_TYPES, *BYTES_TYPES))
            or hasattr(images, "read")
            or not isinstance(images, Iterable)
        ):
            yield self._read_input(images)
        else:
            items = images if isinstance(images, list | tuple) else map(self._copy_if_mutable, images)
            decoded_images = map_in_parallel(self._read_input, items, self.input_shape[:2])
            while chunk := list(itertools.islice(decoded_images, self.batch_size)):
                yield np.concatenate(chunk)

    def _copy_if_mutable(self, image: Any) -> Any:
        """Return a mutable `image` as a copy of its pixels, because an iterator may reuse it for the next image."""
        return image if isinstance(image, (*PATH_TYPES, bytes)) else self._read_input(image).copy()

    def _read_input(self, image: Any) -> np.ndarray:
        """Return `image` as a uint8 batch of the input shape."""
        if isinstance(image, BYTES_TYPES):
            image = io.BytesIO(image)
        if hasattr(image, "shape"):
            return self._resize_batch(self._convert_array(image))
        if not (isinstance(image, (*PATH_TYPES, Image.Image)) or hasattr(image, "read")):
            raise NINError(
                "An image must be a path, a file's bytes, an open file, a Pillow image, or an array of shape "
                f"(height, width, channels). Received a value of type {type(image).__name__}."
            )
        return self._resize_batch(read_image(image, self.input_shape[:2], self.image_rule)[None])

    def _convert_array(self, images: Any) -> np.ndarray:
        """Return `images` as a uint8 batch. A uint16 array is scaled as a 16-bit file is."""
        array = np.asarray(images)
        levels = self.image_rule.levels
        is_single_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
        batch = array[None] if is_single_image else array
        is_uint16 = batch.dtype.kind == "u" and batch.dtype.itemsize == 2  # in either byte order
        if is_uint16 and batch.size:
            if levels == FULL_RANGE and 0 < batch.max() <= 255:
                raise NINError(
                    "`images` has dtype uint16 and no value above 255, so it may hold 8-bit pixels or a nearly black "
                    "16-bit image. Convert it to uint8, after dividing it by 257 if it is the latter."
                )
            scaled = scale_to_8_bit(batch, levels)
            if batch.shape[3:] == (4,):  # the alpha channel always has the full range
                scaled[..., 3] = scale_to_8_bit(batch[..., 3], FULL_RANGE)
            batch = scaled
        elif batch.dtype != np.uint8 and levels not in (FULL_RANGE, (0, 255)):
            raise NINError(
                f"This model maps 16-bit values from {levels[0]} to {levels[1]} onto 0-255, so the scale of dtype "
                f"{batch.dtype} is ambiguous. Pass 16-bit values as uint16, or pixels in 0-255 as uint8."
            )
        return convert_to_images(batch, "images")

    def _resize_batch(self, batch: np.ndarray) -> np.ndarray:
        resized = resize_array(batch, self.input_shape[:2], self.image_rule)
        return np.ascontiguousarray(convert_channels(resized, self.input_shape[2]))
