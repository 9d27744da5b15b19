"""Names for numeric labels, from a file that has one name per line, or a column of IDs and one of names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nin_keras.data.manifest import Manifest
from nin_keras.data.readers.table_formats import read_sheets, read_text
from nin_keras.errors import NINError
from nin_keras.utils.names import format_names

NAME_HEADER = re.compile(r"(class(es)?|labels?|category)?[ _]?(names?)?", re.IGNORECASE)


def assign_class_names(manifest: Manifest, path: Path) -> Manifest:
    """Return a copy of `manifest` with its classes renamed by the file `path`, in the same order."""
    if not path.is_file():
        raise NINError(f"There is no file {path} for `class_names`.")
    class_ids = list(map(_normalize_id, manifest.class_names))
    names_by_id = _read_id_table(path, set(class_ids)) or _read_name_lines(path, class_ids)
    names = [names_by_id[class_id] for class_id in class_ids]
    if len(set(names)) < len(names) or not all(names):
        name = next(name for name in names if not name or names.count(name) > 1)
        raise NINError(f"{path} gives {names.count(name)} of the classes the name {name!r}. Use unique names.")
    return replace(manifest, targets=replace(manifest.targets, class_names=names, has_class_names=True))


def _normalize_id(cell: str) -> str:
    """Return `cell` without leading zeros or a zero fraction, so that the directory `007` matches the cell `7.0`."""
    return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", cell)


def _read_id_table(path: Path, class_ids: set[str]) -> dict[str, str] | None:
    """Return the class names by ID from the table in `path`, or None if no column has all of `class_ids`."""
    sheet = next(iter(read_sheets(path)), None)
    if not (sheet and sheet.rows) or (width := max(len(cells) for _, cells in sheet.rows)) < 2:
        return None
    rows = [cells + [""] * (width - len(cells)) for _, cells in sheet.rows]
    header = sheet.header or [""] * width
    if not sheet.header and class_ids.isdisjoint(map(_normalize_id, rows[0])):
        header, rows = rows[0], rows[1:]
    columns = list(zip(*rows, strict=True))
    normalized_columns = [list(map(_normalize_id, cells)) for cells in columns]
    id_columns = [column for column, ids in enumerate(normalized_columns) if class_ids <= set(ids)]
    id_columns = [column for column in id_columns if class_ids == set(normalized_columns[column])] or id_columns
    if not id_columns:
        return None
    column_pairs = [
        (id_column, name_column)
        for id_column in id_columns
        for name_column, cells in enumerate(columns)
        if name_column != id_column
        and not all(map(str.isdecimal, cells))
        and _is_one_to_one(cells, normalized_columns[id_column])
    ]
    column_pairs = [pair for pair in column_pairs if "name" in header[pair[1]].casefold()] or column_pairs
    if len(column_pairs) != 1:
        raise NINError(
            f"Cannot determine which columns of {path} are the classes' IDs and names. Keep one column of each, with a "
            "different name for every ID."
        )
    id_column, name_column = column_pairs[0]
    return dict(zip(normalized_columns[id_column], columns[name_column], strict=True))


def _is_one_to_one(names: Sequence[str], ids: Sequence[str]) -> bool:
    return len(set(names)) == len(set(ids)) == len(set(zip(names, ids, strict=True)))


def _read_name_lines(path: Path, class_ids: list[str]) -> dict[str, str]:
    """Return the class names by ID from `path`, which has one name per line. The IDs may start at 0 or 1."""
    if not all(map(str.isdecimal, class_ids)) or path.suffix.lower() not in (".txt", ".names", ".csv", ""):
        raise NINError(f"{path} has no column with the ID of every class: {format_names(class_ids)}.")
    text, _ = read_text(path)
    names = [line.strip() for line in text.rstrip().splitlines()]
    integer_ids = set(map(int, class_ids))
    if len(names) > len(integer_ids) and names[0] and NAME_HEADER.fullmatch(names[0]):
        names = names[1:]
    possible_starts = [start for start in (0, 1) if integer_ids <= set(range(start, start + len(names)))]
    if len(possible_starts) != 1:
        raise NINError(
            f"{path} has {len(names)} lines, and the labels range from {min(integer_ids)} to {max(integer_ids)}, so it "
            "is not clear which line names which label. Write each line as `ID,name`, for every label."
        )
    return {str(class_id): name for class_id, name in enumerate(names, start=possible_starts[0])}
