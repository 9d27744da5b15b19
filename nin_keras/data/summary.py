"""How a dataset was interpreted: the record that `nin inspect` and `nin train` print, and that a run stores."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from nin_keras.config.settings import DATA_GROUP
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.data.options import parse_label_options
from nin_keras.data.sources import build_manifest
from nin_keras.data.splits import LEAK_REASON
from nin_keras.images.decoding import DEFAULT_IMAGE_RULE
from nin_keras.runs.records import DataSummary, TableRecord
from nin_keras.tasks import get_task
from nin_keras.utils.names import format_names

# The limits of the summary before training. `nin inspect` lists every class and table.
MAX_LISTED_CLASSES = 12
MAX_LISTED_TABLES = 6
MAX_LISTED_FILES = 3  # audit.csv lists all


@expand_settings_signature(group=DATA_GROUP)
def inspect(data: Any = None, **settings: Any) -> DataSummary:
    """Report what `train` would read, without decoding an image or importing Keras.

    Args:
        data: Any data source that `train` accepts.
        **settings: The data settings of `train`, such as `labels` or `label_column`.

    Returns:
        The `task`, `label_source`, `class_names`, `split_sizes`, the `class_counts` of each split, the `tables` with
        the role of each column, the `skipped_files` with the reason for each, and `notes`.

    >>> summary = inspect("photos")
    >>> summary["task"], summary["label_source"], summary["class_names"]
    ('multiclass', 'directories', ['blue', 'green', 'red'])
    """
    return summarize_manifest(build_manifest(data, parse_label_options(settings)))


def summarize_manifest(manifest: Manifest) -> DataSummary:
    return DataSummary(
        source=manifest.title,
        task=manifest.task.name,
        label_source=manifest.label_source,
        class_names=list(manifest.class_names),
        split_sizes=manifest.splits.sizes,
        class_counts={
            split: manifest.targets.count_classes(indices).tolist() for split, indices in manifest.splits.items()
        },
        tables=list(manifest.tables),
        skipped_files={entry.name: entry.reason for entry in manifest.audit if entry.is_skipped},
        notes=list(manifest.warnings),
    )


def format_summary(summary: DataSummary, max_class_count: int | None = MAX_LISTED_CLASSES) -> list[str]:
    """Return `summary` as lines of text. If `max_class_count` is None, they list every class and table."""
    tables = summary["tables"] if max_class_count is None else summary["tables"][:MAX_LISTED_TABLES]
    return [
        f"Data: {summary['source']}",
        f"Task: {summary['task']}, {get_task(summary['task']).description}; {len(summary['class_names']):,} classes",
        f"Labels from: {summary['label_source']}",
        *map(_format_table, tables),
        *_format_class_counts(summary, max_class_count),
        *_format_skipped_files(summary["skipped_files"]),
        *(f"Note: {note}" for note in summary["notes"]),
    ]


def _format_table(table: TableRecord) -> str:
    columns_by_role = {
        "files": [table["file_column"]],
        "labels": table["label_columns"],
        "split": list(filter(None, [table["split_column"]])),
        "groups": list(filter(None, [table["group_column"]])),
        "unused": table["unused_columns"],
    }
    columns = "; ".join(f"{role} {format_names(names, len(names))}" for role, names in columns_by_role.items() if names)
    sheet = f", sheet {table['sheet_name']!r}" if table["sheet_name"] else ""
    line = f"Columns of {table['file']}{sheet}: {columns}"
    if not (table["encoding"] or "utf").startswith("utf"):
        line += f". It is read as {table['encoding']}: if a class name looks wrong, save it as 'CSV UTF-8'"
    return line


def _format_class_counts(summary: DataSummary, max_class_count: int | None) -> list[str]:
    class_names, counts_by_split = summary["class_names"], summary["class_counts"]
    listed_names = class_names[:max_class_count]
    rows = [("class", *counts_by_split)]
    for class_index, name in enumerate(listed_names):
        rows.append((name, *(f"{counts[class_index]:,}" for counts in counts_by_split.values())))
    if max_class_count and (unlisted_count := len(class_names) - len(listed_names)):
        rows.append((f"({unlisted_count:,} more)", *[""] * len(counts_by_split)))
    rows.append(("all images", *(f"{size:,}" for size in summary["split_sizes"].values())))
    name_width = min(48, max(len(row[0]) for row in rows))
    lines = []
    for name, *cells in rows:
        count_columns = "".join(f"{cell:>12}" for cell in cells)
        lines.append(f"  {name:{name_width}}{count_columns}".rstrip())
    return lines


def _format_skipped_files(reason_by_file: dict[str, str]) -> list[str]:
    """Return a line for each distinct reason in `reason_by_file`, ignoring line numbers."""
    files_by_reason = defaultdict(list)
    for file, reason in reason_by_file.items():
        files_by_reason[re.sub(r"^line \d+ of ", "", reason)].append(file)
    return [f"Skipped {format_names(files, 2)}: {reason}." for reason, files in files_by_reason.items()]


def format_dataset_shape(dataset: Dataset) -> str:
    """Return one line with the split sizes, the image shape and the classes of `dataset`."""
    split_sizes = ", ".join(f"{size:,} {split}" for split, size in dataset.splits.sizes.items())
    classes = f"{len(dataset.class_names)} classes ({format_names(dataset.class_names, 3)})"
    return f"{split_sizes}; {'×'.join(map(str, dataset.images.shape))}; {classes}, {dataset.task.description}"


def summarize_audit(dataset: Dataset) -> list[str]:
    """Return lines on the problems found in decoding and splitting `dataset`. `format_summary` covers the listing."""
    undecoded_names = {dataset.names[index] for index in np.flatnonzero(dataset.images.source_hashes == 0).tolist()}
    undecoded_entries = [entry for entry in dataset.audit if entry.name in undecoded_names]
    lines = [f"Skipped {entry.name}: {entry.reason}." for entry in undecoded_entries[:MAX_LISTED_FILES]]
    if len(undecoded_entries) > MAX_LISTED_FILES:
        lines.append(f"Skipped {len(undecoded_entries) - MAX_LISTED_FILES:,} more files that cannot be read.")
    kind_counts = Counter(entry.kind for entry in dataset.audit)
    if duplicate_count := kind_counts["duplicate"] + kind_counts["conflict"]:
        lines.append(
            f"{duplicate_count:,} images are identical to another, and {kind_counts['conflict']:,} of those differ in "
            "class."
        )
    lines += _summarize_groups(dataset)
    if leak_count := sum(LEAK_REASON in entry.reason for entry in dataset.audit):
        lines.append(f"Skipped {leak_count:,} images, as identical ones are held out in another split.")
    if kind_counts["seen"]:
        lines.append(
            f"Skipped {kind_counts['seen']:,} held-out images, as the starting weights or the teacher trained on them."
        )
    image_rule = dataset.images.image_rule
    if image_rule.levels != DEFAULT_IMAGE_RULE.levels:
        lines.append("16-bit values from {:,} to {:,} are read as 0 to 255.".format(*image_rule.levels))
    if image_rule.background not in (None, DEFAULT_IMAGE_RULE.background):
        lines.append(
            f"Transparency is composited on gray level {image_rule.background}, as white would hide some images."
        )
    return lines


def _summarize_groups(dataset: Dataset) -> list[str]:
    splits = dataset.splits
    if splits.group_ids is None:
        return []
    group_sizes = np.bincount(splits.group_ids[splits.all_indices])
    group_sizes = group_sizes[group_sizes > 1]
    if not len(group_sizes):
        return []
    kind = "groups of near-duplicates" if dataset.user_group_ids is None else "named groups"
    lines = [f"{group_sizes.sum():,} images are in {len(group_sizes):,} {kind}. The largest has {group_sizes.max():,}."]
    if held_out_name := splits.held_out_name:
        shared_count = splits.shares_group_with_training(splits[held_out_name]).sum()
        if shared_count:
            lines.append(f"Of the {held_out_name} images, {shared_count:,} shared a group with training images.")
    return lines
