"""What a dataset contains, apart from its pixels. Every reader returns a `Manifest`."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from nin_keras.data.image_store import ImageReader
from nin_keras.images.image_rule import ImageRule
from nin_keras.runs.records import TableRecord
from nin_keras.tasks.base import LabelSet, Task

SPLITS = ("train", "validation", "test")
MAX_VALIDATION_CALIBRATION_SAMPLES = 2000
AuditKind = Literal["unreadable", "ignored", "mask", "duplicate", "conflict", "seen"]


@dataclass(frozen=True)
class AuditEntry:
    """A row of `audit.csv`."""

    kind: AuditKind
    name: str
    reason: str

    @property
    def is_skipped(self) -> bool:
        """Whether the file is not read at all. The other kinds are found among the decoded images."""
        return self.kind in ("unreadable", "ignored", "mask")


@dataclass(frozen=True, eq=False)
class Targets:
    """What each sample should be predicted as.

    Args:
        task: Defines the form of `labels`.
        labels: An entry per sample, such as a class index or a multi-hot row.
        class_names: The name of each class index.
        has_class_names: False if the source has no names, so that `class_names` are numbers.
        soft_targets: A row of probabilities per sample, if a teacher has provided them.
    """

    task: Task
    labels: np.ndarray
    class_names: list[str]
    has_class_names: bool = True
    soft_targets: np.ndarray | None = None

    @functools.cached_property
    def strata(self) -> np.ndarray:
        return self.task.get_strata(self.labels)

    @property
    def label_set(self) -> LabelSet:
        return LabelSet(self.task, self.labels, self.class_names, self.has_class_names)

    def get_batch(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return what the loss compares the outputs with."""
        values = (self.labels if self.soft_targets is None else self.soft_targets)[sample_indices]
        return values if values.dtype.kind == "f" else values.astype("int32")

    def count_classes(self, sample_indices: np.ndarray) -> np.ndarray:
        return self.task.count_classes(self.labels[sample_indices], len(self.class_names))

    def serialize_labels(self, sample_indices: np.ndarray) -> bytes:
        """Return the labels as bytes to hash, which do not depend on the integer type."""
        labels = self.labels[sample_indices]
        return (labels if labels.dtype.kind == "f" else labels.astype("int64")).tobytes()


@dataclass(frozen=True, eq=False)
class Splits(Mapping[str, np.ndarray]):
    """The sample indices of each non-empty split, by name.

    Args:
        indices: Those indices.
        calibration_holdout: Training samples that give no gradient, so that they can calibrate the model.
        group_ids: An ID per sample, once `assign_groups` has found them. Samples of a group are not independent.
        validation_fraction: The fraction of training samples that was moved to the validation split, or 0.
    """

    indices: Mapping[str, np.ndarray]
    calibration_holdout: np.ndarray = field(default_factory=lambda: np.zeros(0, "int64"))
    group_ids: np.ndarray | None = None
    validation_fraction: float = 0.0

    @classmethod
    def from_names(cls, split_names: Sequence[str]) -> Self:
        """Build from each sample's split name."""
        names = np.asarray(split_names)
        return cls({}).replace_indices({split: np.flatnonzero(names == split) for split in SPLITS})

    def replace_indices(self, indices: Mapping[str, np.ndarray]) -> Self:
        """Return a copy that has the non-empty splits of `indices`."""
        return replace(self, indices={split: members for split, members in indices.items() if len(members)})

    def __getitem__(self, split: str) -> np.ndarray:
        return self.indices[split]

    def __iter__(self) -> Iterator[str]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def sizes(self) -> dict[str, int]:
        return {split: len(members) for split, members in self.items()}

    @property
    def all_indices(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, "int64"), *self.values()])

    @property
    def held_out_name(self) -> str | None:
        """The split that gives a run's score: test, else validation."""
        return next((split for split in ("test", "validation") if split in self), None)

    @property
    def optimization_indices(self) -> np.ndarray:
        """The training samples outside the calibration holdout."""
        return self["train"][~np.isin(self["train"], self.calibration_holdout)]

    @property
    def calibration_indices(self) -> np.ndarray:
        """The calibration holdout or, if there is none and a test split gives the score, validation samples."""
        if len(self.calibration_holdout) or not {"validation", "test"} <= self.keys():
            return self.calibration_holdout
        return np.random.default_rng(0).permutation(self["validation"])[:MAX_VALIDATION_CALIBRATION_SAMPLES]

    def get_group_ids(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return each sample's group. Until groups are assigned, each sample is its own."""
        return sample_indices if self.group_ids is None else self.group_ids[sample_indices]

    def shares_group_with_training(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return whether each sample's group has a training sample."""
        if self.group_ids is None or "train" not in self:
            return np.zeros(len(sample_indices), bool)
        return np.isin(self.group_ids[sample_indices], self.group_ids[self["train"]])


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A list of samples. A sample index refers to `names`, to the labels in `targets`, and to `reader`'s images."""

    source: str
    kind: Literal["sample", "arrays", "npz", "folder", "tfds"]
    reader: ImageReader
    names: Sequence[str]
    targets: Targets
    splits: Splits
    sources: Sequence[str] = ()  # the directories, archives or tables that `source` names
    user_group_ids: np.ndarray | None = None  # a hash of each sample's group name, if the user has given those
    audit: list[AuditEntry] = field(default_factory=list)
    warnings: Sequence[str] = ()  # about the source as a whole
    label_source: str = "arrays"  # or "directories", "table", "file names" or "TFDS"
    tables: Sequence[TableRecord] = ()
    image_rule: ImageRule | None = None  # how the source has already resized its images, if it has

    @property
    def task(self) -> Task:
        return self.targets.task

    @property
    def labels(self) -> np.ndarray:
        return self.targets.labels

    @property
    def class_names(self) -> list[str]:
        return self.targets.class_names

    @property
    def title(self) -> str:
        return "the built-in Fashion-MNIST sample" if self.kind == "sample" else self.source

    @property
    def short_title(self) -> str:
        """The title without parent directories, for files that are shared."""
        if self.kind == "tfds":
            return self.title
        return " + ".join(Path(source).name for source in self.sources or [self.title])

    def replace_splits(self, indices: Mapping[str, np.ndarray]) -> Self:
        """Return a copy that has the non-empty splits of `indices`."""
        return replace(self, splits=self.splits.replace_indices(indices))

    def select_balanced_indices(self, split: str, max_sample_count: int) -> np.ndarray:
        """Return up to `max_sample_count` sample indices of `split`, round-robin over strata, with a fixed seed."""
        strata = self.targets.strata
        shuffled_indices = np.random.default_rng(0).permutation(self.splits[split])
        sorted_indices = shuffled_indices[np.argsort(strata[shuffled_indices], kind="stable")]
        sorted_strata = strata[sorted_indices]
        rank_in_stratum = np.arange(len(sorted_indices)) - np.searchsorted(sorted_strata, sorted_strata)
        return sorted_indices[np.argsort(rank_in_stratum, kind="stable")[:max_sample_count]]
