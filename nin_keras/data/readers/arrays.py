"""Arrays in memory and `.npz` files."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from nin_keras.data.image_store import DecodedImages, compute_hash
from nin_keras.data.manifest import Manifest, Splits, Targets
from nin_keras.errors import NINError
from nin_keras.images.arrays import convert_to_images
from nin_keras.images.decoding import resize_array
from nin_keras.images.image_rule import DecodedImage, ImageRule, Size
from nin_keras.images.rule_fitting import compute_pixel_statistics
from nin_keras.tasks.base import Task
from nin_keras.utils.memory import require_memory

# The split for each suffix of an array's name, as in `x_val`.
SPLIT_SUFFIXES = {"train": "train", **dict.fromkeys(("val", "valid", "validation"), "validation"), "test": "test"}


@dataclass(frozen=True)
class ArrayImageReader:
    """Resizes images that are in memory. `batches` are uint8 arrays, which may differ in image size."""

    batches: list[np.ndarray]

    def read_image_sizes(self) -> list[Size]:
        return [images.shape[1:3] for images in self.batches[:: max(1, len(self.batches) // 64)]]

    def decode(self, size: Size, rule: ImageRule, verbose: bool) -> DecodedImages:
        original_images = [image for images in self.batches for image in images]
        original_channel_count = self.batches[0].shape[3]
        channel_count = min(3, original_channel_count)
        require_memory(
            2 * len(original_images) * size[0] * size[1] * channel_count,
            f"Holding {len(original_images):,} images of {size[0]}×{size[1]}",
            "Use a smaller image size, or pass the images as a directory, which is read from disk.",
        )
        pixels = np.concatenate([resize_array(images, size, rule) for images in self.batches])
        pixel_statistics = {}
        if original_channel_count == 4:
            pixel_statistics = {
                sample_index: compute_pixel_statistics(DecodedImage(Image.fromarray(image), size, rule))
                for sample_index, image in enumerate(original_images)
            }
        return DecodedImages(
            pixels=pixels,
            channel_count=channel_count,
            pixel_hashes=_hash_images(pixels),
            source_hashes=_hash_images(original_images),
            decode_errors={},
            pixel_statistics=pixel_statistics,
        )


def _hash_images(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([compute_hash(image.tobytes()) for image in images], "uint64")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in the file `path`. One with an unrecognized name is not loaded, and is returned empty."""
    if not zipfile.is_zipfile(path):
        raise NINError(
            f"{path} is not a complete .npz file. DATA must be a directory of class directories, an .npz file or a "
            "TFDS name."
        )
    recognized_names = {"class_names", *(f"{prefix}_{suffix}" for prefix in "xy" for suffix in SPLIT_SUFFIXES)}
    try:
        with np.load(path) as arrays:
            return {name: arrays[name] if name.lower() in recognized_names else np.empty(0) for name in arrays}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise NINError(f"Cannot read {path}: {error}. Save numeric or string arrays with `np.savez`.") from error


def convert_to_named_arrays(data: Any) -> Mapping[str, Any]:
    """Return the arrays of `data` by name.

    `data` is a dict, `(x, y)`, or `((x_train, y_train), (x_test, y_test))` as `keras.datasets` returns it.
    """
    if isinstance(data, Mapping):
        return data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise NINError(
            f"`data` must be a path, a TFDS name, `(x, y)`, a dict of arrays, a tf.data.Dataset or a PyDataset. "
            f"Received {type(data).__name__}."
        )
    if isinstance(data[0], tuple) and len(data[0]) == len(data[1]) == 2:
        return dict(zip(("x_train", "y_train", "x_test", "y_test"), (*data[0], *data[1]), strict=True))
    return {"x_train": data[0], "y_train": data[1]}


def build_array_manifest(
    arrays: Mapping[str, Any], source: str, kind: Literal["sample", "arrays", "npz"], task: Task
) -> Manifest:
    arrays = {name.lower(): array for name, array in arrays.items()}
    suffixes = [suffix for suffix in SPLIT_SUFFIXES if f"x_{suffix}" in arrays or f"y_{suffix}" in arrays] or ["train"]
    required_names = [f"{prefix}_{suffix}" for suffix in suffixes for prefix in "xy"]
    if missing_names := [name for name in required_names if name not in arrays]:
        raise NINError(
            f"{source} is missing {' and '.join(missing_names)}. It needs x_train and y_train, and may have x_val, "
            f"y_val, x_test, y_test and class_names. Received: {', '.join(arrays) or 'nothing'}."
        )
    raw_class_names = np.ravel(arrays.get("class_names", [])).tolist()
    class_names = [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in raw_class_names]
    if len(set(class_names)) < len(class_names):
        raise NINError(f"class_names in {source} repeats a name. Use a unique name for each class.")
    split_images = [convert_to_images(arrays[f"x_{suffix}"], f"x_{suffix}") for suffix in suffixes]
    if split_images[0].max() == 1:
        raise NINError(f"x_{suffixes[0]} contains only 0 and 1. Pass pixels as 0-255, as in `x * 255`.")
    image_shapes = [images.shape[1:] for images in split_images]
    if len(set(image_shapes)) > 1:
        raise NINError(f"The splits of {source} differ in shape: {image_shapes}. Use one shape.")
    sample_counts = dict(zip(suffixes, map(len, split_images), strict=True))
    label_arrays = {f"y_{suffix}": (arrays[f"y_{suffix}"], sample_counts[suffix]) for suffix in suffixes}
    return Manifest(
        source=source,
        kind=kind,
        reader=ArrayImageReader(split_images),
        names=[f"x_{suffix}[{index}]" for suffix in suffixes for index in range(sample_counts[suffix])],
        targets=Targets(*task.parse_label_arrays(label_arrays, class_names)),
        splits=Splits.from_names([SPLIT_SUFFIXES[suffix] for suffix in suffixes for _ in range(sample_counts[suffix])]),
    )
