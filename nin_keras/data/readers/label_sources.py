"""Choosing the one source of a dataset's labels: class directories, tables or file names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from nin_keras.data.cache import get_file_signature
from nin_keras.data.options import AmbiguousData, search_file_name
from nin_keras.data.readers.inventory import Inventory
from nin_keras.data.readers.table_discovery import LocatedTable, TableFinder
from nin_keras.data.readers.table_labels import Annotation, read_annotations
from nin_keras.data.readers.traversal import SORTED_COPIES_FILE, get_file_name, is_image
from nin_keras.errors import NINError
from nin_keras.runs.records import TableRecord
from nin_keras.utils.files import compute_file_digest
from nin_keras.utils.names import format_names

DIRECTORIES, TABLE, FILE_NAMES = "directories", "table", "file names"
MISSING_LABEL_REASONS = {
    DIRECTORIES: "it is not in a class directory",
    TABLE: "no table gives it a label",
    FILE_NAMES: "the label pattern is not in its name",
}
CLASS_PREFIX_PATTERN = r"^(\D+?)[ ._-]*\d+\.\w+$"  # cat.12.jpg, golden_retriever_7.png
CAMERA_PREFIXES = re.compile("img|image|dsc.?|pxl|p|photo|pic|picture|frame|screenshot|gopr|dji", re.IGNORECASE)
UNLABELED_NAMES = {"unlabeled", "unlabelled"}  # Roboflow's column and directory
CVAT_EMPTY_LABEL = "no_label"
MAX_LABEL_ERROR_FRACTION = 0.01  # if no more of the images than this have several labels, those may be mistakes
Labels = dict[str, tuple[str, ...]]  # of each file


class SampleRecord(NamedTuple):
    file: str
    labels: tuple[str, ...]
    split: str
    group: str | None


@dataclass(frozen=True)
class SourceIndex:
    """The labeled images of one source. `empty_classes` are the training class directories that are empty."""

    inventory: Inventory
    label_source: str
    samples: list[SampleRecord]
    tables: list[TableRecord]
    empty_classes: list[str]
    warnings: list[str]


def index_source(inventory: Inventory) -> SourceIndex:
    """Label the images of `inventory`. If that is ambiguous, raise with the command for each interpretation."""
    try:
        return _build_source_index(inventory)
    except AmbiguousData as error:
        options, choices = inventory.options, list(error.choices)
        is_about_tables = any(choice.keys() & {"labels", "label_column"} for choice in choices)
        if is_about_tables and not options.label_column and inventory.layout.count_classes(1) > 1:
            choices.append({"label_depth": 1})
        commands = " or ".join(options.format_command(inventory.source, **choice) for choice in choices)
        raise NINError(f"{error} Run {commands}." if commands else str(error)) from None


def _build_source_index(inventory: Inventory) -> SourceIndex:
    options = inventory.options
    if not (inventory.named_table or options.label_pattern or options.label_depth):
        _check_root(inventory)
    located_tables = TableFinder(inventory).tables
    annotations = read_annotations(inventory, located_tables)
    label_source, labels = _choose_labels(inventory, located_tables, annotations)
    samples = _build_samples(inventory, label_source, labels, annotations)
    if label_source == DIRECTORIES:
        samples = _merge_copies_across_classes(inventory, samples)
    if label_source == TABLE:
        _check_spellings(inventory, samples)
    samples = _remove_unlabeled(inventory, samples)
    has_one_directory = label_source == DIRECTORIES and len({sample.labels for sample in samples}) == 1
    if not samples or (has_one_directory and (inventory.annotation_kinds or located_tables)):
        raise _build_no_labels_error(inventory)
    tables = [located_table.build_record() for located_table in located_tables]
    if label_source != DIRECTORIES:
        return SourceIndex(inventory, label_source, samples, tables, [], [])
    empty_classes = inventory.layout.find_empty_classes(inventory.empty_directories, options.label_depth or 1)
    return SourceIndex(inventory, label_source, samples, tables, empty_classes, _describe_deeper_levels(inventory))


def _check_root(inventory: Inventory) -> None:
    """Raise if a dataset seems to be nested in the source, beside other directories."""
    layout, options, source = inventory.layout, inventory.options, inventory.source
    if not (directory := layout.find_nested_dataset()):
        return
    name = directory.removeprefix(layout.dataset_root).partition("/")[0]
    message = f"In {source}, {directory.rstrip('/')!r} is a split or has splits, and the directories beside it do not."
    has_classes = any(layout.subdirectories[f"{directory}{child}/"] for child in layout.subdirectories[directory])
    if has_classes or layout.splits.get(name) == "train":
        command = options.format_command(inventory.root / directory)
        if inventory.root != source:  # the root is an extracted zip in the cache
            other_names = sorted(layout.subdirectories[layout.dataset_root].keys() - {name})
            command = options.format_command(source, exclude=[*options.exclude, *other_names])
        message += f" To train on it alone, run {command}."
    raise NINError(
        f"{message} If the top-level directories are the classes, run "
        f"{options.format_command(source, label_column=None, label_depth=1)}. Or arrange the images as train/CLASS and "
        "test/CLASS."
    )


def _choose_labels(
    inventory: Inventory, located_tables: list[LocatedTable], annotations: dict[str, Annotation]
) -> tuple[str, Labels]:
    options, layout = inventory.options, inventory.layout
    if pattern := options.label_pattern:
        matches = {file: search_file_name(pattern, get_file_name(file)) for file in filter(is_image, inventory.images)}
        return FILE_NAMES, {file: (label,) for file, label in matches.items() if label}
    table_labels = {
        file: annotation.labels for file, annotation in annotations.items() if annotation.labels is not None
    }
    label_tables = [located_table for located_table in located_tables if located_table.label_columns]
    depth = options.label_depth or 1
    if label_tables and (inventory.named_table or options.label_column or layout.count_classes(depth) < 2):
        return TABLE, table_labels
    if (inventory.root / SORTED_COPIES_FILE).exists():
        raise NINError(
            f"`nin predict --sort-into` wrote {inventory.source}, so its directories are a model's predictions. "
            f"After you have checked them, delete {inventory.root / SORTED_COPIES_FILE} to use them as labels."
        )
    directory_labels: Labels = {file: (label,) for file in inventory.images if (label := layout.get_label(file, depth))}
    if _are_same_classes(directory_labels, table_labels):
        return DIRECTORIES, directory_labels
    if all(located_table.is_metadata_file for located_table in label_tables):
        return TABLE, table_labels
    table_file = min(label_tables, key=lambda located_table: located_table.split not in (None, "train")).file
    raise AmbiguousData(
        f"The directories of {inventory.source} and its table {table_file} give different classes.",
        [{"labels": table_file}],
    )


def _are_same_classes(directory_labels: Labels, table_labels: Labels) -> bool:
    """Return whether both sources divide the images into the same classes.

    A table may use other names for the directories' classes, such as numbers, but not another directory's name.
    """
    common_files = [file for file, labels in table_labels.items() if labels and file in directory_labels]
    pairs = {(directory_labels[file], table_labels[file]) for file in common_files}
    directory_classes = {directory_class for directory_class, _ in pairs}
    table_classes = {table_class for _, table_class in pairs}
    is_swapped = any(
        directory_class != table_class and table_class in directory_classes for directory_class, table_class in pairs
    )
    return len(pairs) == len(directory_classes) == len(table_classes) and not is_swapped


def _build_samples(
    inventory: Inventory, label_source: str, labels: Labels, annotations: dict[str, Annotation]
) -> list[SampleRecord]:
    has_training_list = any(annotation.split == "train" for annotation in annotations.values())
    group_pattern = inventory.options.group_pattern
    no_annotation = Annotation()
    samples = []
    for file in inventory.images:
        annotation = annotations.get(file, no_annotation)
        split = annotation.split or inventory.layout.get_split(file, label_source == DIRECTORIES)
        if file not in labels:
            reason = MISSING_LABEL_REASONS[label_source]
            inventory.skip_files([file], "unreadable" if is_image(file) else "ignored", reason)
        elif has_training_list and file not in annotations and split is None:
            inventory.skip_files([file], "unreadable", "no list of a split names it")
        else:
            group = search_file_name(group_pattern, get_file_name(file)) if group_pattern else annotation.group
            samples.append(SampleRecord(file, labels[file], split or "train", group))
    return samples


def _find_copies_across_classes(inventory: Inventory, samples: list[SampleRecord]) -> list[list[SampleRecord]]:
    """Return the sets of `samples` that have the same split, file name and content, but different labels."""

    def compute_digest(sample: SampleRecord) -> Hashable:
        path = inventory.root / sample.file
        return compute_file_digest(path) if path.is_file() else path

    # The cheap keys come first, so that few files are hashed.
    key_functions: list[Callable[[SampleRecord], Hashable]] = [
        lambda sample: (sample.split, get_file_name(sample.file).removeprefix(f"{sample.labels[0]}_")),
        lambda sample: get_file_signature(inventory.root / sample.file)[1:2],  # the file size
        compute_digest,
    ]
    copy_sets = [samples]
    for get_key in key_functions:
        subsets = defaultdict(list)
        for set_index, copy_set in enumerate(copy_sets):
            for sample in copy_set:
                subsets[set_index, get_key(sample)].append(sample)
        copy_sets = [subset for subset in subsets.values() if len({sample.labels for sample in subset}) > 1]
    return copy_sets


def _merge_copies_across_classes(inventory: Inventory, samples: list[SampleRecord]) -> list[SampleRecord]:
    """Return `samples` with the copies of an image in several classes merged if `multi_label` is set, or else skipped.

    CVAT exports an image with several labels as a copy in each class directory, with or without the class as a prefix.
    """
    copy_sets = _find_copies_across_classes(inventory, samples)
    multi_label = inventory.options.multi_label
    if multi_label is None and len(copy_sets) > MAX_LABEL_ERROR_FRACTION * len(samples):
        raise AmbiguousData(
            f"{len(copy_sets):,} images of {inventory.source} are in several class directories, such as "
            f"{copy_sets[0][0].file} and {copy_sets[0][1].file}. They may have several labels, or be skipped.",
            [{"multi_label": True}, {"multi_label": False}],
        )
    new_labels: dict[SampleRecord, tuple[str, ...]] = {}
    if multi_label:
        new_labels = {sample: () for sample in samples if sample.labels == (CVAT_EMPTY_LABEL,)}
        for copy_set in copy_sets:
            new_labels[copy_set[0]] = tuple(sorted({sample.labels[0] for sample in copy_set}))
    copies = dict.fromkeys(sample for copy_set in copy_sets for sample in copy_set if sample not in new_labels)
    inventory.skip_files((sample.file for sample in copies), "ignored", "another class directory has the same image")
    return [
        sample._replace(labels=new_labels[sample]) if sample in new_labels else sample
        for sample in samples
        if sample not in copies
    ]


def _check_spellings(inventory: Inventory, samples: list[SampleRecord]) -> None:
    """Raise if two labels of `samples` differ only in letter case, Unicode form or a trailing `.0`."""
    first_spellings: dict[str, str] = {}
    for name in sorted({label for sample in samples for label in sample.labels}):
        normalized_name = re.sub(r"(?<=\d)\.0+$", "", unicodedata.normalize("NFKC", name))  # pandas may write 1 as 1.0
        if len(name) > 1:  # `a` and `A` may be different classes
            normalized_name = normalized_name.casefold()
        first_spelling = first_spellings.setdefault(normalized_name, name)
        if first_spelling != name:
            raise NINError(
                f"{inventory.source} has the labels {first_spelling!r} and {name!r}. Use one spelling, or clearly "
                "different names."
            )


def _remove_unlabeled(inventory: Inventory, samples: list[SampleRecord]) -> list[SampleRecord]:
    """Return `samples` without those that have no label, unless the data is multi-label."""
    multi_label_samples = [sample for sample in samples if len(sample.labels) > 1]
    is_multi_label = inventory.options.multi_label
    if is_multi_label is None:
        is_multi_label = len(multi_label_samples) > max(1, MAX_LABEL_ERROR_FRACTION * len(samples))
    if multi_label_samples and not is_multi_label:
        example = multi_label_samples[0]
        raise AmbiguousData(
            f"{inventory.source} gives {len(multi_label_samples):,} of {len(samples):,} images several labels, such as "
            f"{get_file_name(example.file)} ({format_names(example.labels)}). Correct them, unless that is intended.",
            [{"multi_label": True}],
        )
    class_names = {label for sample in samples for label in sample.labels}
    placeholder_labels = {
        (name,) for name in class_names if name.casefold() in UNLABELED_NAMES and len(class_names) > 2
    }
    # A split with no label at all, such as a competition's test split, is unlabeled and not a set of negative samples.
    labeled_splits = {sample.split for sample in samples if sample.labels} if is_multi_label else set()
    kept_samples = []
    for sample in samples:
        if sample.labels in placeholder_labels or not (sample.labels or sample.split in labeled_splits):
            inventory.skip_files([sample.file], "unreadable", "it has no label")
        else:
            kept_samples.append(sample)
    return kept_samples


def _describe_deeper_levels(inventory: Inventory) -> list[str]:
    leaf_count = inventory.layout.count_classes(-1)
    if inventory.options.label_depth or leaf_count <= inventory.layout.count_classes(1):
        return []
    return [
        "The classes are the top-level directories, and these have deeper levels. --label-depth chooses another: "
        f"-1 takes each image's parent directory, and gives {leaf_count:,} classes."
    ]


def _build_no_labels_error(inventory: Inventory) -> NINError:
    options = inventory.options
    sentences = [f"{inventory.source} has no labeled images."]
    if not inventory.layout.has_class_directories:
        sentences.append(f"{', '.join(inventory.layout.splits)} look like splits, but have no class directories.")
    if kinds := " and ".join(inventory.annotation_kinds):
        sentences.append(f"It has {kinds}, which mark objects. A classifier needs a label for each whole image.")
    table_files = set(inventory.table_files)
    causes = [entry for entry in inventory.audit if entry.name in table_files or "is missing" in entry.reason]
    causes.sort(key=lambda entry: entry.name.lower().endswith(".txt"))  # such a file is often a README
    sentences += [f"Skipped {entry.name}: {entry.reason}." for entry in causes[:2]]
    sentences.append("Put each class's images in a directory of its name, or name a table of labels with --labels.")
    image_names = map(get_file_name, filter(is_image, inventory.images))
    prefix_counts = Counter(search_file_name(CLASS_PREFIX_PATTERN, name) for name in image_names)
    class_names = [
        prefix
        for prefix, image_count in prefix_counts.items()
        if prefix and image_count > 1 and not CAMERA_PREFIXES.fullmatch(prefix)
    ]
    if len(class_names) == len(prefix_counts) > 1 and not (options.label_pattern or options.label_column):
        command = options.format_command(inventory.source, label_depth=None, label_pattern=CLASS_PREFIX_PATTERN)
        sentences.append(f"If the classes are {format_names(sorted(class_names), 3)}, run {command}.")
    return NINError(" ".join(sentences))
