"""Reading each image's labels, split and group from the tables of one source."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nin_keras.data.options import AmbiguousData
from nin_keras.data.readers import tables
from nin_keras.data.readers.inventory import Inventory
from nin_keras.data.readers.label_lists import split_cells
from nin_keras.data.readers.table_discovery import LocatedTable
from nin_keras.data.readers.traversal import get_stem
from nin_keras.errors import NINError


class Annotation(NamedTuple):
    """The table entries of one image. `labels` is None if its table has no label column."""

    labels: tuple[str, ...] | None = None
    split: str | None = None
    group: str | None = None


def read_annotations(inventory: Inventory, located_tables: Sequence[LocatedTable]) -> dict[str, Annotation]:
    """Return the annotation of each file. `located_tables` must agree wherever two of them set the same field."""
    label_cells = {
        cell
        for located_table in located_tables
        if len(located_table.label_columns) == 1
        for cell in located_table.table.values[located_table.label_columns[0]]
    }
    title = next((located_table.table.title for located_table in located_tables if located_table.label_columns), "")
    label_lists = split_cells(label_cells - {""}, inventory.options.multi_label, title) | {"": ()}
    annotations: dict[str, Annotation] = {}
    source_tables: dict[str, LocatedTable] = {}
    for located_table in located_tables:
        for file, annotation in _read_table(inventory, located_table, label_lists).items():
            if previous := annotations.get(file):
                annotation = _merge_annotations(
                    inventory, file, previous, annotation, source_tables[file], located_table
                )
            annotations[file] = annotation
            if located_table.label_columns or not previous:
                source_tables[file] = located_table
    return annotations


def _merge_annotations(
    inventory: Inventory, file: str, first: Annotation, second: Annotation, *source_tables: LocatedTable
) -> Annotation:
    for field_name, first_value, second_value in zip(Annotation._fields, first, second, strict=True):
        if first_value and second_value and first_value != second_value:
            choices: list[dict[str, object]] = [{"labels": located_table.file} for located_table in source_tables]
            if source_tables[0].file == source_tables[1].file:
                choices = [{"sheet_name": located_table.sheet_name} for located_table in source_tables]
            elif field_name != "labels":
                choices = [
                    {"exclude": [*inventory.options.exclude, located_table.file]} for located_table in source_tables
                ]
            raise AmbiguousData(
                f"{source_tables[0].table.title} and {source_tables[1].table.title} disagree on the {field_name} of "
                f"{file}.",
                choices,
            )
    labels = second.labels if first.labels is None else first.labels or second.labels or ()
    return Annotation(labels, first.split or second.split, first.group or second.group)


def _read_table(
    inventory: Inventory, located_table: LocatedTable, label_lists: dict[str, tuple[str, ...]]
) -> dict[str, Annotation]:
    table = located_table.table
    annotations: dict[str, Annotation] = {}
    split_directories = set(inventory.layout.splits.values())
    has_ambiguous_names = any(len(files) > 1 for files in located_table.matches.values())
    for line_number, cells in sorted(table.rows + table.other_rows):
        name = cells[table.file_column]
        split = located_table.split
        if located_table.split_column is not None:
            split = located_table.split_values.get(cells[located_table.split_column])
        files = located_table.matches.get(name, [])
        if split in split_directories and has_ambiguous_names:  # another split's file of that name is another image
            files = [file for file in files if inventory.layout.get_split(file) in (split, None)]
        if not files:
            reason = f"line {line_number} of {located_table.file.rpartition('/')[2]} names it, but it is missing"
            inventory.skip_files(filter(None, [name]), "unreadable", reason)
            continue
        file = files[0] if len(files) == 1 else _choose_file(inventory, files, name, split, located_table, line_number)
        if split in split_directories and located_table.split_column is None:  # `train.csv` may also label `val/`
            split = inventory.layout.get_split(file) or split
        labels = _read_labels(located_table, line_number, cells, label_lists)
        group = None if located_table.group_column is None else cells[located_table.group_column] or None
        annotation = Annotation(labels, split, group)
        previous = annotations.setdefault(file, annotation)
        if previous == annotation:
            continue
        differs_only_in_labels = previous._replace(labels=labels) == annotation
        if inventory.options.multi_label and differs_only_in_labels and labels is not None:
            annotations[file] = annotation._replace(labels=tuple(sorted({*(previous.labels or ()), *labels})))
        else:
            raise AmbiguousData(
                f"Line {line_number} of {table.title} lists {name} again, with another label, split or group. Keep one "
                "line for it, unless it has both labels.",
                [{"multi_label": True}] if differs_only_in_labels else [],
            )
    return annotations


def _choose_file(
    inventory: Inventory, files: list[str], name: str, split: str | None, located_table: LocatedTable, line_number: int
) -> str:
    """Return the one of `files` that the cell `name` refers to.

    All of `files` end with `name`. Those in `split` are preferred, then those at exactly that path, and then those in
    the same letter case.
    """
    depth = (located_table.directory + name.replace("\\", "/").removeprefix("./")).count("/")
    for is_preferred in (
        lambda file: split is not None and inventory.layout.get_split(file) == split,
        lambda file: file.count("/") == depth,
        lambda file: name.endswith((file.rpartition("/")[2], get_stem(file))),
    ):
        files = list(filter(is_preferred, files)) or files
    if len(files) > 1:
        choices = []
        if inventory.layout.count_classes(1) > 1:  # without the table, the directories give the labels
            choices.append({"exclude": [*inventory.options.exclude, located_table.file]})
        raise AmbiguousData(
            f"Line {line_number} of {located_table.table.title} may mean {files[0]} or {files[1]}. "
            "Write its directory and extension.",
            choices,
        )
    return files[0]


def _read_labels(
    located_table: LocatedTable, line_number: int, cells: list[str], label_lists: dict[str, tuple[str, ...]]
) -> tuple[str, ...] | None:
    table, columns = located_table.table, located_table.label_columns
    if not columns:
        return None
    if len(columns) == 1:
        names: Collection[str] = label_lists[cells[columns[0]]]
    else:
        multi_hot = [tables.parse_boolean(cells[column]) for column in columns]
        if None in multi_hot:
            column = columns[multi_hot.index(None)]
            raise NINError(
                f"Line {line_number} of {table.title} has {cells[column]!r} in a column of 0 and 1, "
                f"{table.headers[column]!r}. Correct it, or name the label columns with --label-column."
            )
        names = [table.headers[column] for column, is_set in zip(columns, multi_hot, strict=True) if is_set]
    return tuple(sorted({unicodedata.normalize("NFC", name) for name in names}))
