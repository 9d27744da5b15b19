"""Recognizing masks and box annotations, which are neither images to classify nor tables of labels."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nin_keras.data.readers.traversal import get_file_name, get_stem, is_image

LOSSLESS_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif")
MASK_NAME_SUFFIX = re.compile(r"[ _.-](mask|gt|label|seg|segmentation)s?$", re.IGNORECASE)
# Such as `masks`, `train_masks` and `mask-images`, but not the classes `with_mask` and `no_mask`.
MASK_DIRECTORY = re.compile(
    r"(^|/)((train|val|valid|test|seg)[ _-])?(masks?|gt|ground.?truth|annotations|labels|segmentation\w*)"
    r"([ _-](images?|imgs?|train|val|valid|test))?(/|$)",
    re.IGNORECASE,
)
SAMPLED_MASK_COUNT = 16
MAX_MASK_SIZE_RATIO = 0.5
SIDECAR_FORMATS = {".xml": "Pascal VOC", ".txt": "YOLO", ".json": "JSON"}
MIN_SIDECAR_COUNT = 3  # a single `train.txt` beside a `train.jpg` is not an annotation
COCO_NAME = re.compile(r"((.*[._-])?coco([._-].*)?|instances_.*)\.json", re.IGNORECASE)


def find_masks(root: Path, images: Sequence[str]) -> set[str]:
    """Return those of `images` that are named after another image, and compress to under half of its size.

    The size distinguishes a segmentation mask from an image of a person who wears a mask, without decoding either.
    `images` are relative to `root`.
    """
    # By directory, then by stem without a mask suffix.
    images_by_directory: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        directory, stem = image.rpartition("/")[0], MASK_NAME_SUFFIX.sub("", get_stem(image))
        images_by_directory[directory][stem].append(image)
    mask_directories = {directory for directory in images_by_directory if MASK_DIRECTORY.search(directory)}
    original_directories = sorted(images_by_directory.keys() - mask_directories) if mask_directories else []
    original_by_stem = {
        stem: stem_images[0]
        for directory in original_directories
        for stem, stem_images in images_by_directory[directory].items()
    }
    masks: set[str] = set()
    for directory, images_by_stem in images_by_directory.items():
        pairs = []  # each is a possible mask and its original
        for stem, stem_images in images_by_stem.items():
            if len(stem_images) > 1:
                original = min(stem_images, key=lambda image: (get_stem(image) != stem, _is_lossless(image)))
                pairs += [(image, original) for image in stem_images if image != original and _is_lossless(image)]
            elif stem in original_by_stem and directory in mask_directories:
                pairs.append((stem_images[0], original_by_stem[stem]))
        sampled_pairs = pairs[:: 1 + len(pairs) // SAMPLED_MASK_COUNT]
        small_mask_count = sum(
            _compute_compressed_size(root / mask) < MAX_MASK_SIZE_RATIO * _compute_compressed_size(root / original)
            for mask, original in sampled_pairs
        )
        if small_mask_count >= 0.75 * len(sampled_pairs):
            masks.update(mask for mask, _ in pairs)
    return masks


def _is_lossless(image: str) -> bool:
    return image.lower().endswith(LOSSLESS_SUFFIXES)


def _compute_compressed_size(path: Path) -> int:
    if not path.is_file():
        return 0
    is_uncompressed = path.suffix.lower() in (".bmp", ".tif", ".tiff", ".pgm", ".ppm")
    return len(zlib.compress(path.read_bytes(), 1)) if is_uncompressed else path.stat().st_size


def find_box_annotations(files: Sequence[str]) -> dict[str, str]:
    """Return the format of each of `files` that annotates one image, or that belongs to a detection dataset."""
    other_files = [file for file in files if not is_image(file)]
    image_stems = {get_stem(file) for file in files if is_image(file)} if other_files else set()
    formats = {file: "COCO" for file in other_files if COCO_NAME.fullmatch(get_file_name(file))}
    formats |= {file: "box" for file in other_files if file.endswith("_boxes.txt")}
    for suffix, format_name in SIDECAR_FORMATS.items():
        sidecars = [file for file in other_files if file.lower().endswith(suffix) and get_stem(file) in image_stems]
        if len(sidecars) >= MIN_SIDECAR_COUNT:
            formats |= dict.fromkeys(sidecars, format_name)
    if "Pascal VOC" in formats.values():
        formats |= {file: "Pascal VOC" for file in other_files if "/ImageSets/" in f"/{file}"}
    return formats
