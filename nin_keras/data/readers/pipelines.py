"""The images of a user's loaders (`tf.data.Dataset` or `PyDataset`), read once into memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nin_keras.data.image_store import compute_hash
from nin_keras.data.loaders import (
    KERAS_DEFAULT_RULE,
    get_batch_count,
    infer_loader_image_rule,
    is_infinite,
    is_loader,
    iterate_loader_batches,
)
from nin_keras.data.manifest import SPLITS, Manifest, Splits, Targets
from nin_keras.data.readers.arrays import SPLIT_SUFFIXES, ArrayImageReader
from nin_keras.errors import NINError, check_choice
from nin_keras.images.arrays import convert_to_images
from nin_keras.tasks.base import Task
from nin_keras.utils.memory import get_free_memory, require_memory

MAX_SAMPLED_BYTES, MAX_SAMPLED_IMAGES = 2**28, 10_500  # of each loader, when it is subsampled
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # images, labels and sample weights


def get_split_loaders(data: Any) -> dict[str, Any]:
    """Return the loaders in the DATA argument `data` by split, or nothing if it has none.

    `data` is one loader, a tuple of loaders in the order of `SPLITS`, or a dict of them by split, as from `tfds.load`.
    Beside a loader, another split may be a pair of arrays.
    """
    if is_loader(data):
        return {"train": data}
    if isinstance(data, tuple | list) and any(map(is_loader, data)):
        if len(data) > len(SPLITS):
            raise NINError(f"Pass at most one dataset for each of {', '.join(SPLITS)}. Received {len(data)}.")
        return dict(zip(SPLITS, data, strict=False))
    if isinstance(data, Mapping) and any(map(is_loader, data.values())):
        for name in data:
            check_choice("split", str(name), SPLIT_SUFFIXES)
        return {SPLIT_SUFFIXES[str(name)]: loader for name, loader in data.items()}
    return {}


def build_loader_manifest(loaders: Mapping[str, Any], task: Task, subsample: bool = False) -> Manifest:
    """Read one epoch of each split's loader. With `subsample`, read only enough batches to verify an export.

    Each split is sorted by content, so that a loader that shuffles gives the same manifest every time.
    """
    images: list[np.ndarray] = []
    label_arrays, split_names, names = {}, [], []
    for split, loader in loaders.items():
        samples = list(_iterate_samples(_iterate_batches(loader, subsample), f"The {split} dataset", not subsample))
        if not samples:
            raise NINError(f"The {split} dataset is empty.")
        samples.sort(key=lambda sample: compute_hash(sample[0].tobytes() + sample[1].tobytes()))
        images += [image[None] for image, _ in samples]
        label_arrays[f"the {split} dataset"] = np.stack([label for _, label in samples]), len(samples)
        split_names += [split] * len(samples)
        names += [f"{split}[{index}]" for index in range(len(samples))]
    if len({image.shape[-1] for image in images}) > 1:
        raise NINError("The images of the dataset differ in their number of channels. Convert them all to RGB.")
    first_loader = next(filter(is_loader, loaders.values()))
    class_names = list(getattr(first_loader, "class_names", None) or ())
    for loader in loaders.values():
        if class_names and list(getattr(loader, "class_names", None) or class_names) != class_names:
            raise NINError("The datasets differ in `class_names`. Load each with the same `class_names=`.")
    manifest = Manifest(
        source="the dataset",
        kind="arrays",
        reader=ArrayImageReader(images),
        names=names,
        targets=Targets(*task.parse_label_arrays(label_arrays, class_names)),
        splits=Splits.from_names(split_names),
    )
    return manifest if subsample else _add_image_rule(manifest, first_loader)


def _iterate_batches(loader: Any, subsample: bool) -> Iterator[Batch]:
    if not is_loader(loader):
        images, labels = map(np.asarray, loader)
        return iter([(images, labels, np.ones(len(images)))])
    if is_infinite(loader) and not subsample:
        raise NINError("The dataset is infinite. Pass it without `repeat`, or limit it with `take`.")
    batches = iterate_loader_batches(loader)
    if not subsample or (first_batch := next(batches, None)) is None:
        return batches
    images = first_batch[0]
    max_batch_count = max(1, min(MAX_SAMPLED_BYTES // images.size, MAX_SAMPLED_IMAGES // len(images)))
    stride = math.ceil((get_batch_count(loader) or 1) / max_batch_count)
    return itertools.islice(itertools.chain([first_batch], batches), 0, max_batch_count * stride, stride)


def _iterate_samples(
    batches: Iterable[Batch], name: str, rejects_weights: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each image as uint8, with its label."""
    byte_count, free_bytes = 0, get_free_memory()
    for images, labels, sample_weights in batches:
        if rejects_weights and (sample_weights != 1).any():
            raise NINError(f"{name} has sample weights, which only Keras's `fit` applies. Remove them with `map`.")
        byte_count += images.size
        remedy = "Pass the directory or the TFDS name instead, which is read from disk."
        require_memory(3 * byte_count, f"{name}, which is read into memory,", remedy, free_bytes)
        yield from zip(convert_to_images(images, name), labels, strict=True)


def _add_image_rule(manifest: Manifest, loader: Any) -> Manifest:
    """Return `manifest` with the rule by which `loader` resized its images, if it did."""
    is_resized = (next(iterate_loader_batches(loader))[0] % 1).any()
    if is_resized and not (hasattr(loader, "file_paths") or hasattr(loader, "image_rule")):
        warning = (
            "The dataset resizes its images, and has no `file_paths` to check how. The default of `tf.image.resize` "
            "and `image_dataset_from_directory` is assumed. For another method, build the model with `image_rule=`."
        )
        return replace(manifest, image_rule=KERAS_DEFAULT_RULE, warnings=[warning])
    return replace(manifest, image_rule=infer_loader_image_rule(loader))
