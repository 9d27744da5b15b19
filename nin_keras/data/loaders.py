"""Reading a user's loader (a `tf.data.Dataset` or a `PyDataset`), and inferring how it preprocessed its images."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.errors import NINError
from nin_keras.images.arrays import convert_to_images
from nin_keras.images.decoding import UnreadableImage, convert_channels, open_image_source
from nin_keras.images.image_rule import DecodedImage, ImageRule

# `image_dataset_from_directory` ignores EXIF orientation and transparency.
KERAS_DEFAULT_RULE = ImageRule("bilinear", upright=False, background=None)
# The default comes first, so that it wins a tie.
CANDIDATE_RULES = [
    *(
        replace(KERAS_DEFAULT_RULE, resize=resize, fit=fit)
        for fit in ("stretch", "crop", "pad")
        for resize in ("bilinear", "nearest", "bicubic")
    ),
    replace(KERAS_DEFAULT_RULE, resize="antialiased"),
]
PROBED_FILE_COUNT = 16
PROBED_BATCH_COUNT = 8  # Keras's shuffle buffer holds 8 batches, so most of the first files appear in that many
MAX_MEAN_ABSOLUTE_ERROR = 3.0  # in gray levels; TensorFlow decodes JPEGs less accurately than Pillow
INFINITE_CARDINALITY = -1  # `tf.data.INFINITE_CARDINALITY`


def is_loader(data: Any) -> bool:
    return hasattr(data, "cardinality") or hasattr(data, "num_batches")


def get_batch_count(loader: Any) -> int | None:
    """Return the number of batches of `loader`, or None if it is unknown, infinite or zero."""
    batch_count = int(loader.cardinality()) if hasattr(loader, "cardinality") else loader.num_batches
    return batch_count if batch_count and batch_count > 0 else None


def is_infinite(loader: Any) -> bool:
    return (
        int(loader.cardinality()) == INFINITE_CARDINALITY
        if hasattr(loader, "cardinality")
        else loader.num_batches is None
    )


def iterate_loader_batches(loader: Any) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the images, labels and sample weights of each batch, as copies, since `loader` may reuse its buffers.

    An element is a tuple, or a dict as TFDS gives it. One that has a single image becomes a batch of one.
    """
    batch_indices = itertools.islice(itertools.count(), get_batch_count(loader))
    for element in loader if hasattr(loader, "cardinality") else (loader[index] for index in batch_indices):
        if isinstance(element, Mapping) and {"image", "label"} <= element.keys():
            element = element["image"], element["label"]
        if not isinstance(element, tuple | list) or len(element) < 2:
            received = f"the keys {sorted(element)}" if isinstance(element, Mapping) else "no labels"
            raise NINError(
                "The dataset must yield `(images, labels)`, `(images, labels, sample_weights)`, or dicts with the keys "
                f"'image' and 'label'. Received {received}. Select those with `map`."
            )
        images, labels = np.asarray(element[0]).copy(), np.asarray(element[1]).copy()
        if labels.ndim == 0 or (images.ndim == 3 and images.shape[-1] in (1, 3, 4)):
            images, labels = images[None], labels[None]
        sample_weights = element[2] if len(element) > 2 and element[2] is not None else np.ones(len(images))
        yield images, labels, np.atleast_1d(np.asarray(sample_weights)).astype("float64")


def infer_loader_image_rule(loader: Any) -> ImageRule | None:
    """Return the image rule that produced the pixels of `loader`, or None if they do not seem to come from files."""
    if hasattr(loader, "image_rule"):
        return loader.image_rule
    if hasattr(loader, "file_paths"):
        return _find_matching_rule(loader)
    images, *_ = next(iterate_loader_batches(loader))
    convert_to_images(images, "The dataset")  # raises for a wrong scale, the likelier cause of fractional pixels
    if (images % 1).any():
        raise NINError(
            "The dataset's pixels were resized or changed, and it has no `file_paths`, so its preprocessing cannot be "
            "inferred. Pass it as `image_dataset_from_directory` returned it, before any `cache`, `map` or `prefetch`, "
            "or build the model with `image_rule=`."
        )
    return None


def _find_matching_rule(loader: Any) -> ImageRule:
    """Decode the first files of `loader` with each of `CANDIDATE_RULES`, and return the one that matches its output."""
    first_images, *_ = next(iterate_loader_batches(loader))
    _, height, width, channel_count = first_images.shape
    pixel_grid = np.s_[..., :: 1 + height // 48, :: 1 + width // 48, :]  # at most 48×48 pixels are compared
    pixels_by_file = []
    for path in loader.file_paths[:PROBED_FILE_COUNT]:
        with suppress(UnreadableImage), open_image_source(path) as image:
            decoded_image = DecodedImage(image, (height, width), KERAS_DEFAULT_RULE)
            pixels_by_rule = []
            for rule in CANDIDATE_RULES:
                decoded_image.rule = rule
                pixels_by_rule.append(
                    convert_channels(decoded_image.compute_pixels(), min(channel_count, 3))[pixel_grid]
                )
            pixels_by_file.append(pixels_by_rule)
    expected_pixels = np.array(pixels_by_file)  # shape (file, rule, y, x, channel)

    # The loader may shuffle, so each file is compared with all of its images, and the lowest error counts.
    min_errors = np.full((len(pixels_by_file), len(CANDIDATE_RULES)), np.inf)
    for images, *_ in itertools.islice(iterate_loader_batches(loader), PROBED_BATCH_COUNT):
        if not pixels_by_file:
            continue
        for actual_pixels in images[pixel_grid][..., :3].astype("float32"):
            min_errors = np.minimum(min_errors, np.abs(expected_pixels - actual_pixels).mean(axis=(2, 3, 4)))
    matched_file_errors = min_errors[min_errors.min(axis=1) <= MAX_MEAN_ABSOLUTE_ERROR]
    if not len(matched_file_errors) or matched_file_errors.mean(axis=0).min() > MAX_MEAN_ABSOLUTE_ERROR:
        raise NINError(
            "This dataset's pixels match no resize method that an export can reproduce. Train with "
            "`nin_keras.image_batches`, or with interpolation 'bilinear', 'nearest' or 'bicubic'."
        )
    return CANDIDATE_RULES[matched_file_errors.mean(axis=0).argmin()]


def complete_spec_from_loader(spec: ModelSpec, loader: Any) -> ModelSpec:
    """Return a copy of `spec` with the image rule and the class names of `loader`, where `spec` has none."""
    spec = replace(spec, image_rule=spec.image_rule or infer_loader_image_rule(loader))
    class_names = tuple(getattr(loader, "class_names", None) or ())
    if not spec.has_class_names and len(class_names) == len(spec.class_names):
        return replace(spec, class_names=class_names, has_class_names=True)
    return spec
