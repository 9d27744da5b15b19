"""A disk cache of decoded images, so that a dataset is decoded once and need not fit in memory."""

import errno
import hashlib
import io
import math
import os
import re
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.data.image_store import DecodedImages, compute_hash
from nin_keras.errors import NINError
from nin_keras.images.decoding import UnreadableImage, catch_decode_errors, map_in_parallel, open_image_source
from nin_keras.images.image_rule import DecodedImage, ImageRule, Size
from nin_keras.images.rule_fitting import PixelStatistics, compute_pixel_statistics
from nin_keras.utils.console import create_progress_bar, log_message
from nin_keras.utils.files import (
    clear_partial_files,
    compute_file_digest,
    lock_directory,
    open_cache_directory,
    read_json,
    write_atomically,
    write_json,
)

CACHE_VERSION = 4  # increment it when decoding or the content of INDEX_FILE changes
INDEX_FILE = "index.json"
PIXELS_FILE = "pixels.bin"
MAX_UNUSED_SECONDS = 30 * 24 * 3600
# The source key (a hash of the source's name, the image size and the rule), then a hash of the files' signatures.
CACHE_ENTRY_NAME = re.compile("([0-9a-f]{16})-[0-9a-f]{16}")
EncodedImage = str | io.BytesIO  # an image file's path, or its bytes


class DiskPixels:
    """An array of uint8 images in a raw file. It is not memory-mapped, so the process's memory use does not grow."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path = path
        self.shape = shape
        self._open_file()

    def _open_file(self) -> None:
        """Open the file for the lifetime of this object, since another job may remove the cache entry."""
        self._file = self.path.open("rb", buffering=0)
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskPixels, (self.path, self.shape)

    def __getitem__(self, sample_indices: np.ndarray) -> np.ndarray:
        if self._process_id != os.getpid():  # forked processes would share one file offset
            self._open_file()
        images = np.empty((len(sample_indices), *self.shape[1:]), "uint8")
        with self._lock:
            for image, sample_index in zip(images, sample_indices.tolist(), strict=True):
                self._file.seek(sample_index * image.size)
                self._file.readinto(image.data.cast("B"))
        return images


def get_file_signature(path: Path) -> tuple[Any, ...]:
    """Return `path` with its size and timestamps, which change when the file does. A missing file has only its path."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def decode_with_cache(
    source: str,
    file_signatures: Iterable[Any],
    get_encoded_images: Callable[[], Iterable[EncodedImage]],
    image_count: int,
    size: Size,
    rule: ImageRule,
    verbose: bool,
) -> DecodedImages:
    """Return the decoded images of `source` from the cache, decoding them first if it has no valid entry.

    Args:
        source: The name of the data source.
        file_signatures: Values that change when the source's files do, which invalidates the entry.
        get_encoded_images: Returns the images to decode. It is called only on a cache miss.
        image_count: The number of those images.
        size: The height and width to resize them to.
        rule: How to decode and resize them.
        verbose: Whether to show progress.
    """
    source_key = _hash_values([source, size, rule])
    with (
        open_cache_directory("images") as cache_directory,
        lock_directory(_get_lock_directory(cache_directory, source_key), wait=True),
    ):
        state_key = _hash_values([CACHE_VERSION, _hash_values(file_signatures)])
        entry_directory = cache_directory / f"{source_key}-{state_key}"
        # An entry that is missing or corrupt is rebuilt.
        with suppress(OSError, ValueError, LookupError, TypeError, OverflowError, AttributeError):
            io_error_paths = read_json(entry_directory / INDEX_FILE)["io_error_paths"]
            if not any(map(_is_readable, io_error_paths)):
                return _open_entry(entry_directory, image_count, size)
        _remove_stale_entries(cache_directory, source_key)
        entry_directory.mkdir(mode=0o700, exist_ok=True)
        with write_atomically(entry_directory / PIXELS_FILE) as temporary_path:
            index = _decode_to_file(get_encoded_images(), image_count, size, rule, temporary_path, verbose)
        write_json(entry_directory / INDEX_FILE, index)
        byte_count = (entry_directory / PIXELS_FILE).stat().st_size
        if byte_count > 2**30:
            log_message(f"Cached {byte_count / 2**30:.1f} GiB of decoded images in {entry_directory}", verbose)
        return _open_entry(entry_directory, image_count, size)


def _is_readable(path: str) -> bool:
    try:
        compute_file_digest(Path(path))
    except OSError:
        return False
    return True


def _get_lock_directory(cache_directory: Path, source_key: str) -> Path:
    """Return the lock of the entries of `source_key`. It is outside them, so removing an entry does not remove it."""
    return cache_directory / ".nin-locks" / source_key


def _open_entry(entry_directory: Path, image_count: int, size: Size) -> DecodedImages:
    index = read_json(entry_directory / INDEX_FILE)
    pixel_hashes = np.array(index["digests"], "uint64").reshape(image_count)
    source_hashes = np.array(index["keys"], "uint64").reshape(image_count)
    shape = (image_count, *size, 3)
    if (entry_directory / PIXELS_FILE).stat().st_size != math.prod(shape):
        raise ValueError(f"{PIXELS_FILE} is truncated")
    entry_directory.touch()  # records the time of last use
    decode_errors = {int(sample_index): reason for sample_index, reason in index["faults"].items()}
    pixel_statistics = {int(sample_index): PixelStatistics(*ranges) for sample_index, ranges in index["traits"].items()}
    return DecodedImages(
        pixels=DiskPixels(entry_directory / PIXELS_FILE, shape),
        channel_count=1 if index["grey"] else 3,
        pixel_hashes=pixel_hashes,
        source_hashes=source_hashes,
        decode_errors=decode_errors,
        pixel_statistics=pixel_statistics,
    )


def _remove_stale_entries(cache_directory: Path, source_key: str) -> None:
    """Remove the entries of `source_key`, and others that are unlocked and unused for `MAX_UNUSED_SECONDS`."""
    for entry_directory in cache_directory.iterdir():
        name_match = CACHE_ENTRY_NAME.fullmatch(entry_directory.name)
        if not name_match or entry_directory.is_symlink():
            continue
        entry_source_key = name_match[1]
        with suppress(OSError, NINError):
            if entry_source_key == source_key:
                _remove_entry(entry_directory)
            elif time.time() - entry_directory.stat().st_mtime > MAX_UNUSED_SECONDS:
                with lock_directory(_get_lock_directory(cache_directory, entry_source_key)):
                    _remove_entry(entry_directory)


def _remove_entry(entry_directory: Path) -> None:
    """Remove the cache's files, and `entry_directory` if it is then empty. It may also contain the user's files."""
    for file_name in (INDEX_FILE, PIXELS_FILE):
        (entry_directory / file_name).unlink(missing_ok=True)
    clear_partial_files(entry_directory)
    entry_directory.rmdir()


def _decode_to_file(
    encoded_images: Iterable[EncodedImage], image_count: int, size: Size, rule: ImageRule, path: Path, verbose: bool
) -> dict[str, Any]:
    """Write the pixels of `encoded_images` to `path`, and return the content of `INDEX_FILE`."""
    required_bytes = image_count * size[0] * size[1] * 3
    free_bytes = shutil.disk_usage(path.parent).free
    if required_bytes > free_bytes:
        raise OSError(
            errno.ENOSPC,
            f"{image_count:,} images of {size[0]}×{size[1]} need {required_bytes / 1e6:,.0f} MB, and "
            f"{free_bytes / 1e6:,.0f} are free",
        )

    def decode_image(source: EncodedImage) -> tuple[np.ndarray, PixelStatistics, int]:
        with open_image_source(source) as image:
            decoded_image = DecodedImage(image, size, rule)
            source_bytes = Path(source).read_bytes() if isinstance(source, str) else source.getvalue()
            return decoded_image.compute_pixels(), compute_pixel_statistics(decoded_image), compute_hash(source_bytes)

    is_grayscale = True
    pixel_hashes, source_hashes, io_error_paths = [], [], []
    decode_errors, pixel_statistics = {}, {}
    blank_result = np.zeros((*size, 3), "uint8"), PixelStatistics(), 0
    with (
        path.open("wb") as file,
        create_progress_bar("Decoding", image_count, verbose, unit=" images") as progress_bar,
    ):
        for sample_index, result in enumerate(map_in_parallel(catch_decode_errors(decode_image), encoded_images, size)):
            if isinstance(result, UnreadableImage):
                decode_errors[sample_index] = result.reason
                if result.is_io_error:  # the entry is valid only until this file becomes readable
                    io_error_paths.append(result.source)
            pixels, statistics, source_hash = blank_result if isinstance(result, UnreadableImage) else result
            file.write(pixels.tobytes())
            is_grayscale = is_grayscale and bool((pixels == pixels[..., :1]).all())
            pixel_hashes.append(compute_hash(pixels.tobytes()))
            source_hashes.append(source_hash)
            if any(statistics):
                pixel_statistics[sample_index] = statistics
            progress_bar.update()
    return {
        "grey": is_grayscale,
        "digests": pixel_hashes,
        "keys": source_hashes,
        "faults": decode_errors,
        "traits": pixel_statistics,
        "io_error_paths": io_error_paths,
    }


def _hash_values(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(os.fsencode(ascii(value)))
    return digest.hexdigest()[:16]
