"""Dividing a dataset into training, validation and test splits that share no image, and restoring a run's splits."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.groups import find_groups
from nin_keras.data.manifest import SPLITS, AuditEntry
from nin_keras.errors import NINError
from nin_keras.tasks.class_labels import CLASS_LIMIT

LEAK_REASON = "skipped, as that one is in another split"


def prepare_splits(
    dataset: Dataset, validation_fraction: float, previously_trained_hashes: Sequence[int] = ()
) -> Dataset:
    """Check that `dataset` can be trained on, remove leaks between its splits, and add a validation split.

    Args:
        dataset: The decoded data, with the splits that its source has.
        validation_fraction: The fraction of training samples to hold out, if there is no validation split.
        previously_trained_hashes: The source hashes of images that `init` or `teacher` was trained on. None of those
            is held out.
    """
    if "train" not in dataset.splits:
        raise NINError(" ".join([f"{dataset.source} has no training split.", *dataset.warnings]))
    _validate_classes(dataset, "has no readable training image. Add images or remove the class")
    _validate_not_blank(dataset)
    dataset = remove_leaks(dataset)
    _validate_classes(dataset, "has only training images that are also held out. Use different images in each split")
    dataset = _remove_previously_trained(assign_groups(dataset), previously_trained_hashes)
    return split_validation(dataset, validation_fraction, previously_trained_hashes)


def assign_groups(dataset: Dataset) -> Dataset:
    """Return `dataset` with a group for each sample, unless it has them already."""
    if dataset.splits.group_ids is not None:
        return dataset
    return replace(dataset, splits=replace(dataset.splits, group_ids=find_groups(dataset)))


def split_validation(dataset: Dataset, fraction: float, previously_trained_hashes: Sequence[int]) -> Dataset:
    """Return `dataset` with `fraction` of each stratum moved to a validation split, in whole groups.

    Groups are chosen by their source hashes, so file names and the seed make no difference.
    """
    if not fraction or "validation" in dataset.splits:
        return dataset
    dataset = assign_groups(dataset)
    training_indices, strata = dataset.splits["train"], dataset.targets.strata
    stratum_counts = _count_strata(dataset, training_indices)
    target_counts = np.minimum(np.maximum(1, np.rint(fraction * stratum_counts)), stratum_counts - 1).astype(int)
    holdout = _HoldoutSelector(dataset, previously_trained_hashes, target_counts, stratum_counts)
    holdout.add_groups(training_indices, dataset.splits.group_ids)
    # A class that is one group of near-duplicates can still be scored. The score then reports the shared groups.
    for keeps_copies_together in (True, False):
        is_missing = (_count_strata(dataset, holdout.is_selected) == 0) & (target_counts > 0)
        if is_missing.any() and dataset.user_group_ids is None:
            finer_group_ids = find_groups(dataset, include_near_duplicates=False, include_copies=keeps_copies_together)
            holdout.add_groups(training_indices[is_missing[strata[training_indices]]], finer_group_ids)
    if not holdout.is_selected.any():
        if holdout.is_previously_trained.any():
            raise NINError(
                f"The starting weights or the teacher trained on all of {dataset.source}. Add images to hold out."
            )
        units = "different images" if dataset.user_group_ids is None else "groups"
        raise NINError(f"{dataset.source} has too few {units} to hold any out. Each class needs at least two.")

    is_validation = holdout.is_selected[training_indices]
    indices = {"train": training_indices[~is_validation], "validation": training_indices[is_validation]}
    indices["test"] = dataset.splits.get("test", training_indices[:0])
    return replace(dataset, splits=replace(dataset.splits.replace_indices(indices), validation_fraction=fraction))


def split_calibration_holdout(dataset: Dataset, fraction: float, previously_trained_hashes: Sequence[int]) -> Dataset:
    """Return `dataset` with `fraction` of the training samples reserved for calibration, in whole groups."""
    holdout = select_holdout(dataset, dataset.splits["train"], fraction, previously_trained_hashes)
    return replace(dataset, splits=replace(dataset.splits, calibration_holdout=holdout))


def select_holdout(
    dataset: Dataset, training_indices: np.ndarray, fraction: float, previously_trained_hashes: Sequence[int]
) -> np.ndarray:
    """Return `fraction` of `training_indices`, in whole groups. Rounding takes at most a quarter of any stratum."""
    stratum_counts = _count_strata(dataset, training_indices)
    rounded_counts = np.diff(np.floor(np.cumsum(fraction * stratum_counts) + 1e-6), prepend=0).astype(int)
    target_counts = np.minimum(rounded_counts, np.maximum(stratum_counts // 4, fraction * stratum_counts).astype(int))
    holdout = _HoldoutSelector(dataset, previously_trained_hashes, target_counts, stratum_counts // 2)
    if target_counts.any():
        holdout.add_groups(training_indices, assign_groups(dataset).splits.group_ids)
    return np.flatnonzero(holdout.is_selected)


def extend_calibration_holdout(
    dataset: Dataset, class_index: int, min_count: int, previously_trained_hashes: Sequence[int]
) -> Dataset:
    """Return `dataset` with whole groups added to its calibration holdout, until that has `min_count` of the class.

    It takes no more than half of the class's training samples.
    """
    splits, class_count = dataset.splits, len(dataset.class_names)
    has_class = dataset.task.encode_targets(dataset.labels, class_count)[:, class_index] > 0
    max_count, holdout = has_class[splits["train"]].sum() // 2, splits.calibration_holdout
    selector = _HoldoutSelector(dataset, previously_trained_hashes, np.zeros(0), np.zeros(0))
    for members, _ in selector.list_candidates(
        splits.optimization_indices, splits.get_group_ids(np.arange(len(has_class)))
    ):
        count, added_count = has_class[holdout].sum(), has_class[members].sum()
        if count >= min_count:
            break
        if added_count and count + added_count <= max_count:
            holdout = np.union1d(holdout, members)
    return replace(dataset, splits=replace(splits, calibration_holdout=holdout))


def apply_stored_splits(dataset: Dataset, split_hashes: Mapping[str, Sequence[int]]) -> Dataset:
    """Return `dataset` with each sample in the split that lists its source hash. An unlisted sample is in none."""
    sample_indices = np.sort(dataset.splits.all_indices)

    def select_members(split: str) -> np.ndarray:
        stored_hashes = np.array(split_hashes.get(split, []), "uint64")
        return sample_indices[np.isin(dataset.images.source_hashes[sample_indices], stored_hashes)]

    splits = dataset.splits.replace_indices({split: select_members(split) for split in SPLITS})
    return replace(dataset, splits=replace(splits, calibration_holdout=select_members("spared")))


def restore_evaluation_splits(
    dataset: Dataset, split_hashes: Mapping[str, Sequence[int]], is_trained_on: np.ndarray
) -> Dataset:
    """Return a run's data, which may have changed since, with no sample that it trained on outside `train`."""
    indices = {split: members[~is_trained_on[members]] for split, members in dataset.splits.items()}
    # A split that the run took from the training samples is not in the source, so it is restored by hash.
    derived_hashes = {split: hashes for split, hashes in split_hashes.items() if split not in indices}
    for derived_split, derived_members in apply_stored_splits(dataset, derived_hashes).splits.items():
        indices = {split: np.setdiff1d(members, derived_members) for split, members in indices.items()}
        indices[derived_split] = derived_members
    return dataset.replace_splits({**indices, "train": np.flatnonzero(is_trained_on)})


class _HoldoutSelector:
    """Selects whole groups until each stratum has its target count.

    A stratum whose groups are all larger than its target gets the smallest, if that is at most half of its
    `available_counts`.
    """

    def __init__(
        self,
        dataset: Dataset,
        previously_trained_hashes: Sequence[int],
        target_counts: np.ndarray,
        available_counts: np.ndarray,
    ) -> None:
        self.dataset = dataset
        self.target_counts = target_counts
        self.available_counts = available_counts
        self.is_previously_trained = _match_hashes(dataset, previously_trained_hashes)
        self.is_selected = np.zeros(len(dataset.labels), bool)
        self._selected_counts: Counter[int] = Counter()

    def add_groups(self, sample_indices: np.ndarray, group_ids: np.ndarray | None) -> None:
        assert group_ids is not None
        candidates, selected_counts = self.list_candidates(sample_indices, group_ids), self._selected_counts
        for members, counts in candidates:  # a group that would exceed a target is skipped
            if all(
                selected_counts[stratum] + count <= self.target_counts[stratum] for stratum, count in counts.items()
            ):
                self._select_group(members, counts)
        for members, counts in sorted(candidates, key=lambda candidate: len(candidate[0])):
            is_needed = any(self.target_counts[stratum] and not selected_counts[stratum] for stratum in counts)
            leaves_half = all(
                2 * (selected_counts[stratum] + count) <= self.available_counts[stratum]
                for stratum, count in counts.items()
            )
            if is_needed and leaves_half and not self.is_selected[members[0]]:
                self._select_group(members, counts)

    def list_candidates(
        self, sample_indices: np.ndarray, group_ids: np.ndarray
    ) -> list[tuple[list[int], Counter[int]]]:
        """Return each group's members and its count per stratum, in a pseudo-random order."""
        members_by_group: dict[int, list[int]] = defaultdict(list)
        for sample_index, group_id in zip(sample_indices.tolist(), group_ids[sample_indices].tolist(), strict=True):
            members_by_group[group_id].append(sample_index)
        # Ordered by the sum of the hashes. Their minimum would favor large groups, which are the easy, typical images.
        source_hashes, strata = self.dataset.images.source_hashes, self.dataset.targets.strata
        groups = sorted(
            members_by_group.values(), key=lambda members: sum(set(source_hashes[members].tolist())) % 2**64
        )
        return [
            (members, Counter(strata[members].tolist()))
            for members in groups
            if not self.is_previously_trained[members].any()
        ]

    def _select_group(self, members: list[int], counts: Counter[int]) -> None:
        self.is_selected[members] = True
        self._selected_counts.update(counts)


def _count_strata(dataset: Dataset, sample_indices: np.ndarray) -> np.ndarray:
    strata = dataset.targets.strata
    return np.bincount(strata[sample_indices], minlength=strata.max() + 1)


def _match_hashes(dataset: Dataset, source_hashes: Sequence[int]) -> np.ndarray:
    """Return whether each sample has one of `source_hashes`, or the same pixels as a sample that has."""
    images = dataset.images
    is_listed = np.isin(images.source_hashes, np.array(source_hashes, "uint64"))
    return np.isin(images.pixel_hashes, images.pixel_hashes[is_listed])


def _validate_classes(dataset: Dataset, empty_class_problem: str) -> None:
    counts, min_count = dataset.targets.count_classes(dataset.splits["train"]), dataset.task.min_class_count
    if not min_count <= len(counts) <= CLASS_LIMIT:
        class_summary = (
            f"only one class, {dataset.class_names[0]!r}" if len(counts) == 1 else f"{len(counts):,} classes"
        )
        raise NINError(
            f"{dataset.source} has {class_summary}. The task {dataset.task.name} needs at least {min_count} and at "
            f"most {CLASS_LIMIT:,}. In a directory, each subdirectory is one class."
        )
    if not counts.all():
        class_name = dataset.class_names[counts.argmin()]
        unreadable = [entry for entry in dataset.audit if entry.kind == "unreadable" and f"{class_name}/" in entry.name]
        cause = f" Skipped {unreadable[0].name}: {unreadable[0].reason}." if unreadable else ""
        raise NINError(f"In {dataset.source}, the class {class_name!r} {empty_class_problem}.{cause}")


def _validate_not_blank(dataset: Dataset) -> None:
    images = dataset.images
    if len(np.unique(images.pixel_hashes[images.source_hashes != 0])) == 1:
        raise NINError(
            f"Every image of {dataset.source} decodes to the same pixels. Check that they are not blank, and that what "
            "differs between them is not lost in transparency or in a narrow range of 16-bit values."
        )


def remove_leaks(dataset: Dataset) -> Dataset:
    """Keep identical images in one split, preferring test to validation to training. Add duplicates to the audit."""
    split_order = [split for split in reversed(SPLITS) if split in dataset.splits]
    sample_indices = np.concatenate([dataset.splits[split] for split in split_order])
    split_indices = np.repeat(np.arange(len(split_order)), [len(dataset.splits[split]) for split in split_order])
    unique = np.unique_all(dataset.images.pixel_hashes[sample_indices])
    first_positions = unique.indices[unique.inverse_indices]
    original_indices, is_leaked = sample_indices[first_positions], split_indices != split_indices[first_positions]

    entries = []
    for position in np.flatnonzero(sample_indices != original_indices):
        index, original_index = sample_indices[position], original_indices[position]
        has_other_label = (dataset.labels[index] != dataset.labels[original_index]).any()
        reason = f"identical to {dataset.names[original_index]}"
        reason += ", which has another class" if has_other_label else ""
        reason += f"; {LEAK_REASON}" if is_leaked[position] else ""
        entries.append(AuditEntry("conflict" if has_other_label else "duplicate", dataset.names[index], reason))
    kept = {split: sample_indices[(split_indices == split_order.index(split)) & ~is_leaked] for split in dataset.splits}
    # An empty training split stays, so that the caller can name a class that is missing from it.
    indices = {split: members for split, members in kept.items() if len(members) or split == "train"}
    audit = list(dict.fromkeys(dataset.audit + entries))
    return replace(dataset, splits=replace(dataset.splits, indices=indices), audit=audit)


def _remove_previously_trained(dataset: Dataset, previously_trained_hashes: Sequence[int]) -> Dataset:
    """Remove those images from the validation and test splits, and add them to the audit."""
    is_trained_on = _match_hashes(dataset, previously_trained_hashes)
    indices, entries = {"train": dataset.splits["train"]}, []
    for split, members in dataset.splits.items():
        if split != "train":
            reason = f"removed from {split}, as the starting weights or the teacher trained on it"
            entries += [AuditEntry("seen", dataset.names[index], reason) for index in members[is_trained_on[members]]]
            indices[split] = members[~is_trained_on[members]]
    return replace(dataset.replace_splits(indices), audit=dataset.audit + entries)
