"""Which images a model was trained on. A `.keras` file contains this record, as hashes and no pixels."""

import io
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from nin_keras.data.copies import compute_invariant_descriptors, compute_perceptual_hashes, match_perceptual_hashes
from nin_keras.data.dataset import Dataset
from nin_keras.data.near_duplicates import compute_descriptors, has_only_thumbnails
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.runs.directory import Run, locate_model

TRAINING_RECORD_FILE = "training_record.npz"
# The name in that file of each array field of `ImageHashes`.
STORED_ARRAY_NAMES = {
    "source_hashes": "keys",
    "pixel_hashes": "digests",
    "is_calibration_holdout": "is_calibration_holdout",
    "perceptual_hashes": "perceptual_hashes",
    "descriptor_center": "descriptor_center",
}
MIN_PERCEPTUAL_HASH_COUNT = 20  # the mean descriptor of fewer images is too similar to each of them
CENTER_SAMPLE_COUNT = 100


@dataclass(frozen=True, eq=False)
class ImageHashes:
    """The training images of one run.

    Args:
        source_hashes: A hash of each image's file, which does not depend on the decoder's version.
        pixel_hashes: A hash of each image's pixels, which does not depend on the file's metadata. It is empty if only
            `split.json` is available.
        is_calibration_holdout: Whether each image was reserved for calibration, and so gave no gradient.
        image_size: The size that the images were decoded at for `pixel_hashes`.
        image_rule: The rule that they were decoded with.
        perceptual_hashes: A hash of each image that is robust to re-encoding, resizing, flips and rotations. It is
            empty for thumbnails, since unrelated ones often match.
        descriptor_center: The mean invariant descriptor, which `perceptual_hashes` are relative to.
    """

    source_hashes: np.ndarray
    pixel_hashes: np.ndarray
    is_calibration_holdout: np.ndarray
    image_size: Size = (0, 0)
    image_rule: ImageRule | None = None
    perceptual_hashes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), "uint8"))
    descriptor_center: np.ndarray = field(default_factory=lambda: np.zeros(0, "float32"))

    @classmethod
    def from_dataset(cls, dataset: Dataset, sample_indices: np.ndarray) -> Self:
        images = dataset.images
        image_hashes = cls(
            source_hashes=images.source_hashes[sample_indices],
            pixel_hashes=images.pixel_hashes[sample_indices],
            is_calibration_holdout=np.isin(sample_indices, dataset.splits.calibration_holdout),
            image_size=images.size,
            image_rule=images.image_rule,
        )
        # Other images of the dataset help a small set to find its center.
        other_indices = np.setdiff1d(np.flatnonzero(images.source_hashes), sample_indices)
        missing_count = max(0, CENTER_SAMPLE_COUNT - len(sample_indices))
        center_indices = np.concatenate(
            [sample_indices, np.random.default_rng(0).permutation(other_indices)[:missing_count]]
        )
        if has_only_thumbnails(dataset) or len(center_indices) < MIN_PERCEPTUAL_HASH_COUNT:
            return image_hashes
        invariant_descriptors = compute_invariant_descriptors(compute_descriptors(dataset, center_indices))
        center = invariant_descriptors.mean(axis=0)
        perceptual_hashes = compute_perceptual_hashes(invariant_descriptors[: len(sample_indices)], center)
        return replace(image_hashes, perceptual_hashes=perceptual_hashes, descriptor_center=center)

    @classmethod
    def from_source_hashes(cls, source_hashes: Sequence[int], calibration_holdout_hashes: Sequence[int] = ()) -> Self:
        """Build from `source_hashes` alone. `calibration_holdout_hashes` is a subset of them."""
        hash_array = np.array(source_hashes, "uint64")
        return cls(
            source_hashes=hash_array,
            pixel_hashes=np.zeros(0, "uint64"),
            is_calibration_holdout=np.isin(hash_array, np.array(calibration_holdout_hashes, "uint64")),
        )

    def match_samples(self, dataset: Dataset, include_calibration_holdout: bool) -> np.ndarray:
        """Return whether each sample of `dataset` is one of these images."""
        dataset_hashes = dataset.images.source_hashes
        is_included = ~self.is_calibration_holdout | include_calibration_holdout
        is_match = np.isin(dataset_hashes, self.source_hashes[is_included])
        has_same_file = np.isin(self.source_hashes, dataset_hashes)
        # Decoding at another size is slow, and finds nothing more if `dataset` has every recorded file.
        if len(self.pixel_hashes) and not has_same_file.all():
            resized_dataset = dataset.resize(self.image_size, self.image_rule)
            is_match |= np.isin(resized_dataset.images.pixel_hashes, self.pixel_hashes[is_included])
            has_same_pixels = np.isin(self.pixel_hashes, resized_dataset.images.pixel_hashes)
            # Only missing images need perceptual hashes. The copies of an image that `dataset` has are in its group.
            is_missing = is_included & ~has_same_file & ~has_same_pixels
            if len(self.perceptual_hashes) and is_missing.any():
                all_indices = np.arange(len(dataset_hashes))
                invariant_descriptors = compute_invariant_descriptors(compute_descriptors(resized_dataset, all_indices))
                perceptual_hashes = compute_perceptual_hashes(invariant_descriptors, self.descriptor_center)
                is_match |= match_perceptual_hashes(perceptual_hashes, self.perceptual_hashes[is_missing])
        return is_match & (dataset_hashes != 0)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The training images of a model and, recursively, of its `init` and `teacher` models.

    Args:
        image_sets: One for each of those runs, and for each set of unlabeled images.
        is_complete: False if one of those models did not record its images.
        weights_digest: The digest of the weights that the record was written for.
    """

    image_sets: tuple[ImageHashes, ...] = ()
    is_complete: bool = True
    weights_digest: str = ""

    def merge(self, other: "TrainingRecord") -> "TrainingRecord":
        return TrainingRecord(self.image_sets + other.image_sets, self.is_complete and other.is_complete)

    def match_samples(self, dataset: Dataset, include_calibration_holdout: bool = True) -> np.ndarray:
        """Return whether the model was trained on each sample of `dataset`."""
        is_match = np.zeros(len(dataset.images.source_hashes), bool)
        for image_set in self.image_sets:
            is_match |= image_set.match_samples(dataset, include_calibration_holdout)
        return is_match

    def serialize(self) -> bytes:
        """Return the content of `TRAINING_RECORD_FILE`."""
        arrays: dict[str, Any] = {}
        sizes_and_rules = []
        for index, image_set in enumerate(self.image_sets):
            for field_name, stored_name in STORED_ARRAY_NAMES.items():
                arrays[f"{stored_name}_{index}"] = getattr(image_set, field_name)
            rule_fields = image_set.image_rule and asdict(image_set.image_rule)
            sizes_and_rules.append((image_set.image_size, rule_fields))
        header = {"readings": sizes_and_rules, "is_complete": self.is_complete, "weights": self.weights_digest}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, header=json.dumps(header), **arrays)
        return buffer.getvalue()

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        image_sets = []
        with np.load(io.BytesIO(content)) as arrays:
            header = json.loads(arrays["header"].item())
            for index, ((height, width), rule_fields) in enumerate(header["readings"]):
                array_fields = {
                    field_name: arrays[f"{stored_name}_{index}"]
                    for field_name, stored_name in STORED_ARRAY_NAMES.items()
                    if f"{stored_name}_{index}" in arrays
                }
                image_rule = rule_fields and ImageRule(**rule_fields)
                image_sets.append(ImageHashes(**array_fields, image_size=(height, width), image_rule=image_rule))
        return cls(tuple(image_sets), header["is_complete"], header["weights"])


def find_training_record(model: Any, run: Run | None, weights_digest: str | None) -> TrainingRecord:
    """Return what is known of the training images of `model`, without importing Keras.

    Args:
        model: Anything that `load` accepts.
        run: The run that trained it, if that is known. An export's record is in its run's model.
        weights_digest: The digest of the model's weights. If it differs from the record's, the model was trained
            further, and the result is marked as incomplete.
    """
    model_paths = [locate_model(model)] if isinstance(model, str | os.PathLike) else []
    if run:
        model_paths.append(run.path / "model.keras")
    if content := _get_asset(model) or next(filter(None, map(_read_from_keras_file, model_paths)), None):
        record = TrainingRecord.deserialize(content)
        return TrainingRecord(record.image_sets, record.is_complete and record.weights_digest == weights_digest)
    if run and (split_hashes := run.read_split_hashes()):
        source_hashes = split_hashes["train"] + split_hashes.get("inherited", [])
        image_set = ImageHashes.from_source_hashes(source_hashes, split_hashes.get("spared", []))
        return TrainingRecord((image_set,))
    return TrainingRecord(is_complete=False)


def _get_asset(model: Any) -> bytes | None:
    """Return the serialized record of a Keras model in memory."""
    layers = getattr(model, "layers", None)
    return getattr(layers[-1], "assets", {}).get(TRAINING_RECORD_FILE) if layers else None


def _read_from_keras_file(path: Path) -> bytes | None:
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        member_names = [name for name in archive.namelist() if name.endswith(TRAINING_RECORD_FILE)]
        return archive.read(member_names[0]) if member_names else None
