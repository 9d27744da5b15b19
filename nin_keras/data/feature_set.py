"""The pooled backbone features that a run stores, from which `update` fits the head again without the images."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest, Splits, Targets
from nin_keras.data.training_record import ImageHashes, TrainingRecord
from nin_keras.errors import NINError
from nin_keras.runs.directory import Run
from nin_keras.tasks import get_task
from nin_keras.utils.files import write_atomically

FEATURES_FILE = "features.npz"


@dataclass(frozen=True, kw_only=True)
class FeatureSet(Manifest):
    """A manifest whose samples have features in place of images.

    Args:
        features: float16 of shape `(sample_count, view_count, feature_count)`. The first view is the unflipped image.
        source_hashes: A hash of each image's file. An unlabeled image that a teacher labeled has 0, and no name.
        pixel_hashes: A hash of each image's pixels at the model's size, or 0 likewise.
        is_corrected: Whether a table of corrections has set each sample's label.
        held_out_record: Hashes that recognize a copy of a held-out image.
    """

    reader: Any = None
    features: np.ndarray
    source_hashes: np.ndarray
    pixel_hashes: np.ndarray
    is_corrected: np.ndarray
    held_out_record: TrainingRecord

    @classmethod
    def from_dataset(cls, dataset: Dataset, sample_indices: np.ndarray, features: np.ndarray) -> Self:
        """Build from the `features` of `sample_indices`, which are all the samples in the splits of `dataset`."""
        is_labeled, splits, targets = sample_indices < len(dataset.names), dataset.splits, dataset.targets
        held_out_indices = np.setdiff1d(sample_indices, splits.get("train", ()))
        held_out_sets = (ImageHashes.from_dataset(dataset, held_out_indices),) if len(held_out_indices) else ()
        labeled_indices = np.where(is_labeled, sample_indices, 0)
        return cls(
            source=dataset.source,
            kind=dataset.kind,
            names=np.where(is_labeled, np.array(dataset.names)[labeled_indices], "").tolist(),
            targets=replace(
                targets,
                labels=targets.labels[sample_indices],
                soft_targets=None if targets.soft_targets is None else targets.soft_targets[sample_indices],
            ),
            splits=Splits(
                {split: np.flatnonzero(np.isin(sample_indices, members)) for split, members in splits.items()},
                calibration_holdout=np.flatnonzero(np.isin(sample_indices, splits.calibration_holdout)),
                group_ids=splits.get_group_ids(sample_indices),
            ),
            features=features.astype("float16", copy=False),
            source_hashes=dataset.images.source_hashes[labeled_indices] * is_labeled,
            pixel_hashes=dataset.images.pixel_hashes[labeled_indices] * is_labeled,
            user_group_ids=get_user_group_ids(dataset)[labeled_indices] * is_labeled,
            is_corrected=np.zeros(len(sample_indices), bool),
            held_out_record=TrainingRecord(held_out_sets),
        )

    def append(self, other: "FeatureSet") -> Self:
        """Return these samples followed by those of `other`, which has the same classes and no soft targets."""
        offset, no_indices, soft_targets = len(self.names), np.zeros(0, "int64"), self.targets.soft_targets
        if soft_targets is not None:
            soft_targets = np.concatenate([soft_targets, self.task.encode_targets(other.labels, len(self.class_names))])
        group_ids = self.splits.get_group_ids(np.arange(offset))
        other_group_ids = other.splits.get_group_ids(np.arange(len(other.names)))
        return replace(
            self,
            names=[*self.names, *other.names],
            targets=replace(
                self.targets, labels=np.concatenate([self.labels, other.labels]), soft_targets=soft_targets
            ),
            splits=Splits(
                {
                    split: np.concatenate(
                        [self.splits.get(split, no_indices), offset + other.splits.get(split, no_indices)]
                    )
                    for split in {**self.splits, **other.splits}
                },
                np.concatenate([self.splits.calibration_holdout, offset + other.splits.calibration_holdout]),
                np.concatenate([group_ids, group_ids.max() + 1 + other_group_ids]),
            ),
            features=np.concatenate([self.features, other.features]),
            source_hashes=np.concatenate([self.source_hashes, other.source_hashes]),
            pixel_hashes=np.concatenate([self.pixel_hashes, other.pixel_hashes]),
            user_group_ids=np.concatenate([get_user_group_ids(self), get_user_group_ids(other)]),
            is_corrected=np.concatenate([self.is_corrected, other.is_corrected]),
            held_out_record=self.held_out_record.merge(other.held_out_record),
        )

    def add_classes(self, new_class_names: list[str]) -> Self:
        """Return a copy with further classes, which no sample has, after the present ones."""
        class_names, soft_targets = self.class_names + new_class_names, self.targets.soft_targets
        labels = self.task.remap_labels(self.labels, np.arange(len(self.class_names)), len(class_names))
        if soft_targets is not None:
            soft_targets = np.pad(soft_targets, ((0, 0), (0, len(new_class_names))))
        return replace(self, targets=Targets(self.task, labels, class_names, soft_targets=soft_targets))

    def replace_labels(self, sample_indices: np.ndarray, new_labels: np.ndarray) -> Self:
        """Return a copy with `new_labels` for the samples. A teacher's targets stay only where the label does."""
        labels, soft_targets = self.labels.copy(), self.targets.soft_targets
        labels[sample_indices] = new_labels
        if soft_targets is not None:
            is_changed = self.find_changed_labels(labels)[:, None]
            soft_targets = np.where(is_changed, self.task.encode_targets(labels, len(self.class_names)), soft_targets)
        return replace(self, targets=replace(self.targets, labels=labels, soft_targets=soft_targets))

    def find_changed_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return whether each sample's label differs from its entry in `labels`."""
        return (self.labels != labels).reshape(len(labels), -1).any(axis=1)

    def save(self, run_directory: Path) -> None:
        arrays: dict[str, Any] = {f"split_{split}": members for split, members in self.splits.items()}
        if self.targets.soft_targets is not None:
            arrays["soft_targets"] = self.targets.soft_targets
        with write_atomically(run_directory / FEATURES_FILE) as temporary_path:
            np.savez(
                temporary_path,
                names=np.array(self.names),
                labels=self.labels,
                calibration_holdout=self.splits.calibration_holdout,
                group_ids=self.splits.get_group_ids(np.arange(len(self.names))),
                features=self.features,
                source_hashes=self.source_hashes,
                pixel_hashes=self.pixel_hashes,
                user_group_ids=get_user_group_ids(self),
                is_corrected=self.is_corrected,
                held_out_record=np.frombuffer(self.held_out_record.serialize(), "uint8"),
                **arrays,
            )

    @classmethod
    def open(cls, run: Run) -> Self:
        path = run.path / FEATURES_FILE
        try:
            with np.load(path) as stored:
                arrays = dict(stored)
            indices = {name.removeprefix("split_"): arrays[name] for name in arrays if name.startswith("split_")}
            task = get_task(str(run.record["task"]))
            return cls(
                source=run.record["data"]["source"],
                kind="arrays",
                names=arrays["names"].tolist(),
                targets=Targets(
                    task, arrays["labels"], run.record["class_names"], soft_targets=arrays.get("soft_targets")
                ),
                splits=Splits(indices, arrays["calibration_holdout"], arrays["group_ids"]),
                features=arrays["features"],
                source_hashes=arrays["source_hashes"],
                pixel_hashes=arrays["pixel_hashes"],
                user_group_ids=arrays["user_group_ids"],
                is_corrected=arrays["is_corrected"],
                held_out_record=TrainingRecord.deserialize(arrays["held_out_record"].tobytes()),
            )
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise NINError(f"{path} is corrupt ({error}). Restore it from a backup, or train again.") from error


def get_user_group_ids(manifest: Manifest) -> np.ndarray:
    """Return the hash of each sample's group name, which is 0 if the data has no named groups."""
    return np.zeros(len(manifest.names), "uint64") if manifest.user_group_ids is None else manifest.user_group_ids
