"""Writing heatmap images for image files, for `nin explain`."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from nin_keras.data.readers.traversal import ALL_CLASSES_SUFFIX, HEATMAP_SUFFIX
from nin_keras.errors import NINError
from nin_keras.images.decoding import (
    UnreadableImage,
    catch_decode_errors,
    map_in_parallel,
    open_image_source,
    read_image,
)
from nin_keras.images.image_rule import DecodedImage, Size
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.heatmaps import compute_heatmap
from nin_keras.report.pictures import all_classes, compute_class_box, draw_overlay, scale_size
from nin_keras.tasks.base import list_reported_labels
from nin_keras.utils.files import write_atomically
from nin_keras.utils.names import match_classes
from nin_keras.workflows.predict import Box, Prediction, create_prediction

# The bounds of an overlay's longer side, in pixels.
MIN_OVERLAY_SIZE = 256
MAX_OVERLAY_SIZE = 1280
MAX_STEM_BYTES = 200  # a file name is limited to 255 bytes, including the hash and the suffix
SOURCE_HASH_PNG_KEY = "nin_keras photo"
_MODEL_LOCK = threading.Lock()  # a Keras model is not thread-safe


@dataclass(frozen=True)
class Explanation:
    """The rendered heatmaps of one image, before their file names are chosen.

    Args:
        prediction: The model's prediction for the image.
        source_hash: A hash of the image's path and content. It is stored in each PNG file, where it identifies the
            source image without revealing its directory.
        suffixes: The file name suffix of each label's overlay.
        boxes: The bounding box of each label.
        png_contents: The encoded PNG files, by suffix.
    """

    prediction: Prediction
    source_hash: str
    suffixes: dict[str, str]
    boxes: dict[str, Box]
    png_contents: dict[str, bytes]


def explain_files(
    classifier: Classifier,
    image_paths: Sequence[Path],
    output_directory: Path,
    draw_all_classes: bool = False,
    reference_class_name: str | None = None,
) -> Iterator[Prediction | UnreadableImage]:
    """Return an iterator that writes the heatmap overlays of each image, and yields its prediction or decode error.

    Bounding boxes are in pixels of the EXIF-oriented image.

    Args:
        classifier: A model that has class maps.
        image_paths: The image files.
        output_directory: The directory for the PNG files.
        draw_all_classes: Whether to also write a grid of all class maps, as in the NIN paper.
        reference_class_name: The class that each heatmap is contrasted with. Defaults to the task's baseline.
    """
    if reason := classifier.get_unavailable_reason("class_maps"):
        raise NINError(reason)
    reference_class = None
    if reference_class_name is not None:
        class_indices = match_classes([reference_class_name], classifier.class_names, "--against", "the model")
        reference_class = int(class_indices[0])
    output_directory.mkdir(parents=True, exist_ok=True)
    explain_image = partial(
        _explain_image, classifier, draw_all_classes=draw_all_classes, reference_class=reference_class
    )
    results = map_in_parallel(catch_decode_errors(explain_image), image_paths, (MAX_OVERLAY_SIZE, MAX_OVERLAY_SIZE))
    # Save sequentially, so that if two images have the same stem, the first one gets the name without a hash.
    return (
        result if isinstance(result, UnreadableImage) else _save_explanation(result, output_directory)
        for result in results
    )


def _explain_image(
    classifier: Classifier, image_path: Path, draw_all_classes: bool, reference_class: int | None
) -> Explanation:
    model_input, display_image, original_size = _read_input_and_display_image(classifier, image_path)
    task, metadata = classifier.task, classifier.facts
    output_names = [task.output_name, "class_maps"]
    if not classifier.get_unavailable_reason("unfamiliarity"):
        output_names.append("unfamiliarity")
    with _MODEL_LOCK:
        (probabilities,), (class_maps,), *ood_scores = classifier.outputs(model_input[None], *output_names)
    ood_score = ood_scores[0].item() if ood_scores else None
    prediction = create_prediction(classifier, image_path, probabilities, ood_score)

    # The top-scoring class is always drawn. The suffix of each other predicted label contains its class index.
    suffixes = {
        label: f".{classifier.class_names.index(label)}{HEATMAP_SUFFIX}" for label in list_reported_labels(prediction)
    }
    suffixes[prediction["label"]] = HEATMAP_SUFFIX

    source_hash = hashlib.sha256(os.fsencode(image_path.resolve()) + image_path.read_bytes()).hexdigest()[:32]
    png_contents, boxes = {}, {}
    for label, suffix in suffixes.items():
        heatmap = compute_heatmap(class_maps, classifier.class_names.index(label), task, reference_class)
        png_contents[suffix] = _encode_png(draw_overlay(display_image, heatmap, metadata), source_hash)
        boxes[label] = compute_class_box(heatmap, metadata, original_size)
    if draw_all_classes:
        grid = all_classes(display_image, task.compute_decision_logits(class_maps), metadata)
        png_contents[ALL_CLASSES_SUFFIX] = _encode_png(grid, source_hash)
    return Explanation(prediction, source_hash, suffixes, boxes, png_contents)


def _encode_png(image: Image.Image, source_hash: str) -> bytes:
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(SOURCE_HASH_PNG_KEY, source_hash)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, pnginfo=png_info)
    return buffer.getvalue()


def _save_explanation(explanation: Explanation, output_directory: Path) -> Prediction:
    """Write the PNG files of `explanation`, and return its prediction with their paths and the boxes added."""
    prediction = explanation.prediction
    image_stem = Path(prediction["path"]).stem
    reserved_suffixes = [*explanation.suffixes.values(), ALL_CLASSES_SUFFIX]
    stem = _find_available_stem(output_directory, image_stem, explanation.source_hash, reserved_suffixes)
    paths = {suffix: output_directory / f"{stem}{suffix}" for suffix in explanation.png_contents}
    for suffix, content in explanation.png_contents.items():
        with write_atomically(paths[suffix]) as temporary_path:
            temporary_path.write_bytes(content)

    prediction["heat_map"] = str(paths[HEATMAP_SUFFIX])
    prediction["box"] = explanation.boxes[prediction["label"]]
    if "labels" in prediction:
        prediction["heat_maps"] = {label: str(paths[explanation.suffixes[label]]) for label in prediction["labels"]}
        prediction["boxes"] = {label: explanation.boxes[label] for label in prediction["labels"]}
    if ALL_CLASSES_SUFFIX in paths:
        prediction["all_classes"] = str(paths[ALL_CLASSES_SUFFIX])
    return prediction


def _read_input_and_display_image(classifier: Classifier, image_path: Path) -> tuple[np.ndarray, np.ndarray, Size]:
    """Return the model's input, the image to draw the overlay on, and the original EXIF-oriented size.

    The file is decoded twice, because a JPEG is decoded at a scale that depends on the target size.
    """
    with open_image_source(image_path) as image:
        decoded_image = DecodedImage(image, classifier.input_shape[:2], classifier.image_rule)
        model_input = decoded_image.compute_pixels()
        original_size = decoded_image.oriented_size
    # The display image is uncropped and antialiased, whatever the model's preprocessing is.
    display_rule = replace(classifier.image_rule, resize="antialiased", fit="stretch")
    longer_side = min(max(*original_size, MIN_OVERLAY_SIZE), MAX_OVERLAY_SIZE)
    display_image = read_image(image_path, scale_size(original_size, longer_side), display_rule)
    return model_input, display_image, original_size


def _find_available_stem(output_directory: Path, image_stem: str, source_hash: str, suffixes: Sequence[str]) -> str:
    """Return `image_stem` if it is available with all `suffixes`, and otherwise append `source_hash` or its prefix.

    An existing file counts as available only if it was rendered from the same source image.
    """

    def is_available(path: Path) -> bool:
        with suppress(OSError), Image.open(path) as existing_image:
            return existing_image.info.get(SOURCE_HASH_PNG_KEY) == source_hash
        return not path.exists()

    truncated_stem = os.fsencode(image_stem)[:MAX_STEM_BYTES].decode(errors="ignore")
    for stem in (truncated_stem, f"{truncated_stem}-{source_hash[:6]}"):
        if all(is_available(output_directory / f"{stem}{suffix}") for suffix in suffixes):
            return stem
    return f"{truncated_stem}-{source_hash}"
