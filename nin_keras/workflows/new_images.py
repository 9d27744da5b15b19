"""Adding images to the stored features of a run, without changing the split of those that it has."""

from dataclasses import replace
from typing import Any

import numpy as np

from nin_keras.config.resolution import DEFAULT_VALIDATION_FRACTION
from nin_keras.config.settings import Settings
from nin_keras.data.dataset import Dataset
from nin_keras.data.feature_set import FeatureSet, get_user_group_ids
from nin_keras.data.manifest import AuditEntry, Targets
from nin_keras.data.splits import assign_groups, remove_leaks, select_holdout
from nin_keras.data.training_record import TrainingRecord
from nin_keras.tasks.operating_point import get_target_indices
from nin_keras.utils.console import log_message
from nin_keras.utils.names import casefold_name, match_classes

MIN_IMAGES_TO_HOLD_OUT = 10  # a class with fewer new images trains on all of them


def merge_classes(feature_set: FeatureSet, dataset: Dataset) -> tuple[FeatureSet, Dataset]:
    """Return both with the same classes: those of `feature_set` in their order, and then the new ones."""
    stored_names, names = feature_set.class_names, dataset.class_names
    if not dataset.targets.has_class_names and not all(name.isdecimal() for name in stored_names):
        names = [stored_names[int(name)] if int(name) < len(stored_names) else name for name in names]
    known_names = set(map(casefold_name, stored_names))
    present_classes = np.flatnonzero(dataset.targets.count_classes(dataset.splits.all_indices))
    present_names = [names[index] for index in present_classes]
    feature_set = feature_set.add_classes([name for name in present_names if casefold_name(name) not in known_names])
    class_indices = np.full(len(names), -1)
    class_indices[present_classes] = match_classes(present_names, feature_set.class_names, dataset.source, "the run")
    labels = dataset.task.remap_labels(dataset.labels, class_indices, len(feature_set.class_names))
    labels[dataset.images.source_hashes == 0] = 0  # the class of an unreadable image may have no index
    return feature_set, replace(dataset, targets=Targets(dataset.task, labels, feature_set.class_names))


def relabel_stored_images(feature_set: FeatureSet, dataset: Dataset) -> FeatureSet:
    """Return `feature_set` with the labels that `dataset` has for the same images.

    A label from a table of corrections stays, since the files were probably left where they were. So does the label of
    an image that either has several times.
    """

    def select_unique(hashes: np.ndarray) -> np.ndarray:
        unique = np.unique_all(hashes)
        return unique.indices[(unique.counts == 1) & (unique.values != 0)]

    stored_hashes, new_hashes = (
        feature_set.pixel_hashes,
        dataset.images.pixel_hashes * (dataset.images.source_hashes != 0),
    )
    stored_indices, new_indices = select_unique(stored_hashes), select_unique(new_hashes)
    stored_indices = stored_indices[~feature_set.is_corrected[stored_indices]]
    _, stored_positions, new_positions = np.intersect1d(
        stored_hashes[stored_indices], new_hashes[new_indices], return_indices=True
    )
    stored_indices, new_indices = stored_indices[stored_positions], new_indices[new_positions]
    is_covered = dataset.targets.count_classes(dataset.splits.all_indices) > 0
    labels = feature_set.task.merge_labels(feature_set.labels[stored_indices], dataset.labels[new_indices], is_covered)
    return feature_set.replace_labels(stored_indices, labels)


def split_new_images(
    dataset: Dataset, feature_set: FeatureSet, training_record: TrainingRecord, settings: Settings
) -> Dataset:
    """Return `dataset` with only the images that `feature_set` lacks in its splits.

    No image joins training if it resembles a held-out one, nor is one held out that resembles a training image.
    """
    dataset = assign_groups(remove_leaks(dataset))
    images, stored_splits = dataset.images, feature_set.splits
    group_ids = dataset.splits.get_group_ids(np.arange(len(dataset.names)))

    def find_related(record: TrainingRecord, stored_indices: np.ndarray) -> np.ndarray:
        """Return whether each sample's group has a copy of an image in `record`, or is named as a stored one is."""
        stored_group_ids = np.setdiff1d(get_user_group_ids(feature_set)[stored_indices], np.zeros(1, "uint64"))
        is_match = record.match_samples(dataset) | np.isin(get_user_group_ids(dataset), stored_group_ids)
        return np.isin(group_ids, group_ids[is_match])

    resembles_training = find_related(training_record, stored_splits["train"])
    resembles_held_out = find_related(
        feature_set.held_out_record, np.setdiff1d(stored_splits.all_indices, stored_splits["train"])
    )
    is_stored = np.isin(images.source_hashes, feature_set.source_hashes) | np.isin(
        images.pixel_hashes, feature_set.pixel_hashes
    )
    indices, audit_entries = dict.fromkeys(stored_splits, np.zeros(0, "int64")), []
    for split, members in dataset.splits.items():
        new_members = members[~is_stored[members]]
        is_leak = (resembles_held_out if split == "train" else resembles_training)[new_members]
        reason = f"skipped, as it is related to a {'held-out' if split == 'train' else 'training'} image of the run"
        audit_entries += [AuditEntry("duplicate", dataset.names[index], reason) for index in new_members[is_leak]]
        target_split = split if split in indices else stored_splits.held_out_name or ""
        indices[target_split] = np.concatenate([indices[target_split], new_members[~is_leak]])
    log_message(
        f"Note: {len(audit_entries):,} images are skipped, as the run has related ones in another split.",
        bool(audit_entries),
    )

    trained_hashes = images.source_hashes[resembles_training].tolist()
    if not dataset.splits.held_out_name:
        candidates = _list_holdout_candidates(dataset, indices["train"], feature_set, settings)
        fraction = settings.validation_fraction or DEFAULT_VALIDATION_FRACTION
        held_out_indices = select_holdout(dataset, candidates, fraction, trained_hashes)
        indices[stored_splits.held_out_name or ""] = held_out_indices
        indices["train"] = np.setdiff1d(indices["train"], held_out_indices)
    holdout = _select_calibration_holdout(dataset, indices["train"], feature_set, settings, trained_hashes)
    splits = replace(dataset.splits.replace_indices(indices), calibration_holdout=holdout)
    return replace(dataset, splits=splits, audit=dataset.audit + audit_entries)


def _list_holdout_candidates(
    dataset: Dataset, new_indices: np.ndarray, feature_set: FeatureSet, settings: Settings
) -> np.ndarray:
    """Return those of `new_indices` that may be held out. A split of the user's gets only classes that it lacks."""
    strata = dataset.targets.strata[new_indices]
    is_candidate = np.bincount(strata)[strata] >= MIN_IMAGES_TO_HOLD_OUT
    if not settings.validation_fraction:
        is_unscored = feature_set.targets.count_classes(feature_set.splits[feature_set.splits.held_out_name or ""]) == 0
        is_candidate &= _has_any_class(dataset, new_indices, np.flatnonzero(is_unscored))
    group_ids = dataset.splits.get_group_ids(new_indices)
    return new_indices[~np.isin(group_ids, group_ids[~is_candidate])]


def _select_calibration_holdout(
    dataset: Dataset, new_indices: np.ndarray, feature_set: FeatureSet, settings: Settings, trained_hashes: list[int]
) -> np.ndarray:
    """No new image gives the backbone a gradient, so all those of a class with a target recall fit its threshold."""
    if not len(feature_set.splits.calibration_holdout):
        return new_indices[:0]
    holdout = select_holdout(dataset, new_indices, settings.calibration_fraction or 0, trained_hashes)
    if not settings.target_recall:
        return holdout
    target_indices = list(get_target_indices(settings.target_recall, dataset.class_names, dataset.task))
    is_unrelated = ~np.isin(dataset.images.source_hashes[new_indices], np.array(trained_hashes, "uint64"))
    return np.union1d(holdout, new_indices[is_unrelated & _has_any_class(dataset, new_indices, target_indices)])


def _has_any_class(dataset: Dataset, sample_indices: np.ndarray, class_indices: Any) -> np.ndarray:
    targets = dataset.task.encode_targets(dataset.labels[sample_indices], len(dataset.class_names))
    return targets[:, class_indices].any(axis=1)
