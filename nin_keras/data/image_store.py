"""The decoded pixels of a dataset, and the interface of the readers that decode them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from nin_keras.images.decoding import convert_channels
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.images.rule_fitting import PixelStatistics
from nin_keras.utils.arrays import count_images_within


class PixelArray(Protocol):
    """uint8 images of one size, in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, sample_indices: np.ndarray, /) -> np.ndarray: ...


class DecodedImages(NamedTuple):
    """Every image of a reader at one size. An image that cannot be decoded is blank, and has a source hash of 0."""

    pixels: PixelArray
    channel_count: int
    pixel_hashes: np.ndarray
    source_hashes: np.ndarray
    decode_errors: dict[int, str]  # by sample index
    pixel_statistics: dict[int, PixelStatistics]  # of the samples that are 16-bit or transparent


class ImageReader(Protocol):
    """The original images of a manifest, as their source stores them."""

    def read_image_sizes(self) -> list[Size]:
        """Return the height and width of a sample of the images, after EXIF orientation."""

    def decode(self, size: Size, rule: ImageRule, verbose: bool) -> DecodedImages: ...


@dataclass(frozen=True, eq=False)
class ImageStore:
    """A dataset's images at one size.

    Args:
        pixels: The images. Their number of channels may differ from `channel_count`.
        channel_count: The number of channels that `read` returns.
        image_rule: How they were decoded and resized.
        pixel_hashes: A hash of each resized image, which finds identical images.
        source_hashes: A hash of each image's original bytes, which is the same at every size. It is 0 for an image
            that could not be decoded.
    """

    pixels: PixelArray
    channel_count: int
    image_rule: ImageRule
    pixel_hashes: np.ndarray
    source_hashes: np.ndarray

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, self.channel_count

    def read(self, sample_indices: np.ndarray) -> np.ndarray:
        return convert_channels(self.pixels[sample_indices], self.channel_count)

    def iterate_batches(self, sample_indices: np.ndarray, max_bytes: int = 2**21) -> Iterator[np.ndarray]:
        batch_size = count_images_within(max_bytes, self.shape)
        for start in range(0, len(sample_indices), batch_size):
            yield self.read(sample_indices[start : start + batch_size])

    def decode_again(self, reader: ImageReader, size: Size, image_rule: ImageRule, verbose: bool) -> Self:
        """Return a store of the same images from `reader` at `size`, or this store if nothing would change."""
        if (size, image_rule) == (self.size, self.image_rule):
            return self
        decoded = reader.decode(size, image_rule, verbose)
        return replace(self, pixels=decoded.pixels, pixel_hashes=decoded.pixel_hashes, image_rule=image_rule)

    def compute_content_hash(self) -> str:
        """Return a hash of the set of images, which does not depend on their names, order or splits."""
        return hashlib.sha256(np.sort(self.source_hashes[self.source_hashes != 0]).tobytes()).hexdigest()[:32]


def compute_hash(content: bytes) -> int:
    """Return a 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
