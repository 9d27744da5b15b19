"""Knowledge distillation: training on a teacher model's probabilities, also for unlabeled images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import numpy as np

from nin_keras.config.model_spec import get_default_thresholds
from nin_keras.data.dataset import Dataset
from nin_keras.data.image_store import ImageStore
from nin_keras.data.near_duplicates import find_near_duplicates
from nin_keras.data.readers.file_sources import build_unlabeled_manifest
from nin_keras.data.sources import load_data
from nin_keras.errors import NINError
from nin_keras.inference.classifier import Classifier
from nin_keras.tasks import get_task
from nin_keras.tasks.classification import ClassificationTask
from nin_keras.utils.console import create_progress_bar, log_message
from nin_keras.utils.files import write_atomically
from nin_keras.utils.memory import require_memory
from nin_keras.utils.names import match_classes

LABEL_WEIGHT = 0.5  # the weight of a labeled image's label in its target; the teacher provides the rest


@dataclass(frozen=True)
class SoftTargets:
    """A target for each training sample, followed by one for each unlabeled image in `unlabeled_hashes`."""

    targets: np.ndarray
    unlabeled_hashes: np.ndarray

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, targets=self.targets, keys=self.unlabeled_hashes)

    @classmethod
    def open(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(arrays["targets"], arrays["keys"])


@dataclass(frozen=True)
class _ConcatenatedPixels:
    """The images of one store, followed by those of another."""

    first: ImageStore
    second: ImageStore

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.first.source_hashes) + len(self.second.source_hashes), *self.first.shape

    def __getitem__(self, sample_indices: np.ndarray) -> np.ndarray:
        images, first_count = np.empty((len(sample_indices), *self.first.shape), "uint8"), len(self.first.source_hashes)
        is_first = sample_indices < first_count
        images[is_first] = self.first.read(sample_indices[is_first])
        images[~is_first] = self.second.read(sample_indices[~is_first] - first_count)
        return images


def load_unlabeled_dataset(directory: str | None, dataset: Dataset, verbose: bool) -> Dataset | None:
    """Decode the images in `directory` as those of `dataset` were."""
    if directory is None:
        return None
    images = dataset.images
    return load_data(
        build_unlabeled_manifest(Path(directory)), images.size, images.channel_count, verbose, images.image_rule
    )


def compute_soft_targets(
    teacher: Classifier, dataset: Dataset, unlabeled: Dataset | None, verbose: bool
) -> SoftTargets:
    if not teacher.named:
        raise NINError("The teacher was built without class_names, so its classes cannot be matched.")
    if teacher.task.name != dataset.task.name:
        raise NINError(
            f"`teacher` must have the same task as the data. Expected task={dataset.task.name!r}. "
            f"Received task={teacher.task.name!r}. Train the teacher on {dataset.task.name} data."
        )
    class_indices = match_classes(dataset.class_names, teacher.class_names, dataset.source, "the teacher")
    training_indices = dataset.splits["train"]
    unlabeled_indices = _select_unlabeled_indices(unlabeled, dataset, verbose) if unlabeled else training_indices[:0]
    image_count = len(training_indices) + len(unlabeled_indices)
    job = f"The teacher's probabilities for {image_count:,} images"
    require_memory(12 * image_count * len(class_indices), job, "Use fewer images.")

    targets, _ = _predict_soft_targets(teacher, dataset, training_indices, class_indices, verbose)
    targets += LABEL_WEIGHT * (
        dataset.task.encode_targets(dataset.labels[training_indices], len(class_indices)) - targets
    )
    if unlabeled is None or not len(unlabeled_indices):
        return SoftTargets(targets, np.zeros(0, "uint64"))
    pseudo_labels, is_usable = _predict_soft_targets(teacher, unlabeled, unlabeled_indices, class_indices, verbose)
    log_message(f"Distilling on {is_usable.sum():,} unlabeled images.", verbose)
    used_hashes = unlabeled.images.source_hashes[unlabeled_indices[is_usable]]
    return SoftTargets(np.concatenate([targets, pseudo_labels[is_usable]]), used_hashes)


def apply_soft_targets(dataset: Dataset, unlabeled: Dataset | None, soft_targets: SoftTargets) -> Dataset:
    """Return a copy of `dataset` with `soft_targets`, and with the unlabeled images added to its training split."""
    task, labeled_count = dataset.task, len(dataset.labels)
    targets = task.encode_targets(dataset.labels, len(dataset.class_names))
    training_indices, images = dataset.splits["train"], dataset.images
    if unlabeled:
        indices_by_hash = {
            source_hash: index for index, source_hash in enumerate(unlabeled.images.source_hashes.tolist())
        }
        used_hashes = soft_targets.unlabeled_hashes.tolist()
        if not indices_by_hash.keys() >= set(used_hashes):
            raise NINError(
                f"Cannot resume: some images are missing from {unlabeled.source}. Restore them, or use a new --out."
            )
        unlabeled_indices = np.array([indices_by_hash[source_hash] for source_hash in used_hashes], "int64")
        training_indices = np.concatenate([training_indices, labeled_count + unlabeled_indices])
        targets = np.pad(targets, ((0, len(unlabeled.labels)), (0, 0)))
        images = replace(images, pixels=_ConcatenatedPixels(images, unlabeled.images))
    targets[training_indices] = soft_targets.targets
    labels = np.concatenate([dataset.labels, task.decode_targets(targets[labeled_count:])])
    group_ids = np.arange(len(labels))  # each unlabeled image is its own group
    if dataset.splits.group_ids is not None:
        group_ids[:labeled_count] = dataset.splits.group_ids
    return replace(
        dataset,
        images=images,
        targets=replace(dataset.targets, labels=labels, soft_targets=targets),
        splits=replace(dataset.splits, indices={**dataset.splits, "train": training_indices}, group_ids=group_ids),
    )


def _select_unlabeled_indices(unlabeled: Dataset, dataset: Dataset, verbose: bool) -> np.ndarray:
    """Return the unlabeled images that are not among the labeled ones, and not near-duplicates of held-out ones."""
    sample_indices, source_hashes = unlabeled.splits["train"], unlabeled.images.source_hashes
    sample_indices = sample_indices[np.sort(np.unique(source_hashes[sample_indices], return_index=True)[1])]
    held_out_indices = np.concatenate([members for split, members in dataset.splits.items() if split != "train"])
    is_leak = find_near_duplicates(unlabeled, sample_indices, dataset, held_out_indices)
    if is_leak.any():
        log_message(
            f"Skipped {is_leak.sum():,} unlabeled images, as they are held out or resemble one that is.", verbose
        )
    if unreadable := [entry for entry in unlabeled.audit if entry.kind == "unreadable"]:
        example = unreadable[0]
        log_message(f"Skipped {len(unreadable):,} unlabeled files, such as {example.name}: {example.reason}.", verbose)
    return sample_indices[~is_leak & ~np.isin(source_hashes[sample_indices], dataset.images.source_hashes)]


def _predict_soft_targets(
    teacher: Classifier, dataset: Dataset, sample_indices: np.ndarray, class_indices: np.ndarray, verbose: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the teacher's targets over the student's classes, and whether each image belongs to those classes."""
    thresholds = get_default_thresholds(teacher.facts["thresholds"], teacher.facts["operating_point"])
    task = cast(ClassificationTask, get_task(teacher.task.name, thresholds))  # other tasks do not support `teacher`
    images, batch_results = dataset.resize(teacher.input_shape[:2], teacher.image_rule, verbose).images, []
    with create_progress_bar("Running the teacher", len(sample_indices), verbose, unit=" images") as bar:
        for batch in images.iterate_batches(sample_indices):
            batch_results.append(task.compute_soft_targets(teacher.predict(batch), class_indices))
            bar.update(len(batch))
    targets, is_usable = map(np.concatenate, zip(*batch_results, strict=True))
    return targets, is_usable
