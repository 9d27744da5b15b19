"""Applying a table of label corrections, such as an edited `suspects.csv`, to a run's stored samples."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nin_keras.data.feature_set import FeatureSet
from nin_keras.data.readers.table_formats import Row, read_sheets
from nin_keras.errors import NINError
from nin_keras.utils.csv_files import unescape_formula
from nin_keras.utils.names import format_names, match_classes

NAME_HEADERS = ("name", "path", "file", "filename", "image")
LABEL_HEADERS = ("label", "likelier")  # the second counts only if the first has been deleted


def apply_corrections(feature_set: FeatureSet, path: Path) -> FeatureSet:
    """Return `feature_set` with the labels in the table at `path`. Each row must name one of its images."""
    headers, rows = _read_table(path)
    name_column, label_column = (_find_column(path, headers, names) for names in (NAME_HEADERS, LABEL_HEADERS))
    name_index = _SampleNameIndex(feature_set.names)
    labels_by_sample: dict[int, np.ndarray] = {}
    for line_number, cells in rows:
        location, padded_cells = f"Line {line_number} of {path}", [*cells, *[""] * len(headers)]
        sample_index = name_index.find_sample(unescape_formula(padded_cells[name_column]), location)
        label = _parse_label(feature_set, unescape_formula(padded_cells[label_column]), location)
        if not np.array_equal(labels_by_sample.setdefault(sample_index, label), label):
            raise NINError(f"{location} gives {feature_set.names[sample_index]} a second label. Keep one of its rows.")

    corrected = feature_set.replace_labels(np.array(list(labels_by_sample)), np.array(list(labels_by_sample.values())))
    is_changed = feature_set.find_changed_labels(corrected.labels)
    if not is_changed.any():
        raise NINError(
            f"{path} changes no label. Write each correct class in the column `label`. To accept the column `likelier` "
            "in every row, delete the column `label`."
        )
    return replace(corrected, is_corrected=feature_set.is_corrected | is_changed)


def _read_table(path: Path) -> tuple[list[str], list[Row]]:
    """Return the headers in lower case, and the other rows."""
    sheets = [sheet for sheet in read_sheets(path) if sheet.rows]
    if len(sheets) > 1:
        raise NINError(f"{path} has several sheets. Keep only the one with the corrections.")
    if not sheets or len(sheets[0].rows) < (1 if sheets[0].header else 2):
        raise NINError(f"{path} has no corrections. It needs the columns `name` and `label`, and a row for each image.")
    (sheet,) = sheets
    rows = [(0, sheet.header), *sheet.rows] if sheet.header else sheet.rows
    header_rows = [[cell.casefold() for cell in cells] for _, cells in rows[:-1]]
    # Title rows may precede the headers.
    position = next((index for index, cells in enumerate(header_rows) if set(cells) & set(NAME_HEADERS)), 0)
    return header_rows[position], rows[position + 1 :]


def _find_column(path: Path, headers: list[str], accepted_headers: Sequence[str]) -> int:
    for header in accepted_headers:
        if headers.count(header) > 1:
            raise NINError(f"{path} has several columns `{header}`. Keep one.")
        if header in headers:
            return headers.index(header)
    raise NINError(f"{path} has no column `{accepted_headers[0]}`. Its columns are {format_names(headers)}.")


def _parse_label(feature_set: FeatureSet, text: str, location: str) -> np.ndarray:
    """Return the label whose classes `text` lists, separated by semicolons."""
    task, class_names = feature_set.task, feature_set.class_names
    listed_names = [text] if text in class_names else [name.strip() for name in text.split(";") if name.strip()]
    targets = np.zeros((1, len(class_names)), "float32")
    targets[0, match_classes(listed_names, class_names, location, "the run")] = 1
    labels = task.decode_targets(targets)
    if not np.array_equal(task.encode_targets(labels, len(class_names)), targets):
        raise NINError(f"{location} has {len(listed_names)} labels, and the run has {task.description}.")
    return labels[0]


class _SampleNameIndex:
    """Finds the sample that a path names. The path may omit leading directories, or have more of them."""

    def __init__(self, sample_names: Sequence[str]) -> None:
        self._samples_by_base_name: dict[str, list[tuple[list[str], int]]] = defaultdict(list)
        for sample_index, name in enumerate(sample_names):
            if name:
                parts = _split_path(name)
                self._samples_by_base_name[parts[-1]].append((parts, sample_index))

    def find_sample(self, name: str, location: str) -> int:
        parts = _split_path(name)
        candidates = self._samples_by_base_name.get(parts[-1], [])
        matches = [index for other_parts, index in candidates if other_parts == parts] or [
            index for other_parts, index in candidates if other_parts[-len(parts) :] == parts[-len(other_parts) :]
        ]
        if len(matches) != 1:
            raise NINError(
                f"{location} names {name!r}, which matches {len(matches)} images of the run. See its split.json."
            )
        return matches[0]


def _split_path(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
