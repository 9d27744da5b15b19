"""Reading each format of label file into rows of text cells."""

import csv
import io
import json
import locale
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from nin_keras.data.readers.traversal import IMAGE_SUFFIXES, is_image
from nin_keras.errors import NINError
from nin_keras.utils.memory import require_memory

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", *WORKBOOK_SUFFIXES)
MAX_TABLE_BYTES = 2**30
MEMORY_PER_BYTE = 40  # of the file, once its cells are Python strings
DELIMITERS = "\t;|,"  # in order of preference
SAMPLED_LINE_COUNT = 1000
IMAGE_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
AFTER_IMAGE_NAME = re.compile(rf'{IMAGE_SUFFIX_PATTERN}"? *(.)', re.IGNORECASE)
LIST_LINE = re.compile(rf"(.+?{IMAGE_SUFFIX_PATTERN}|\S+)(?:\s+(.*))?", re.IGNORECASE)
# The last three are from JSON that only resembles Label Studio's.
PARSE_ERRORS = (
    *(OSError, ValueError, RecursionError, csv.Error, ElementTree.ParseError, zipfile.BadZipFile),
    *(KeyError, TypeError, AttributeError),
)
Row = tuple[int, list[str]]  # its line number in the file, and its cells


class UnreadableTable(NINError):
    """The file is not valid in its format, so it may or may not contain labels."""


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows of a file, or of one sheet of a workbook. Only JSON and XML files have a `header` here."""

    rows: list[Row]
    header: list[str] | None = None
    sheet_name: str | None = None
    encoding: str | None = None


def read_sheets(path: Path) -> list[Sheet]:
    """Return the tables in the file `path`. A JSON or XML file with an unrecognized structure has none."""
    suffix = path.suffix.lower()
    try:
        if suffix in WORKBOOK_SUFFIXES:
            return _read_workbook(path)
        if suffix == ".xml":
            return _read_cvat_xml(path)
        text, encoding = read_text(path)
        if suffix == ".jsonl":
            records = [json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()]
        elif suffix == ".json":
            records = json.loads(text)
            if isinstance(records, dict):  # from each file name to its label
                records = [{"file": name, "label": label} for name, label in records.items() if is_image(name)]
        else:
            return [Sheet(_split_lines(text, is_list_file=suffix == ".txt"), encoding=encoding)]
        return _tabulate_records((row for record in records for row in _flatten_record(record)), encoding)
    except NINError:
        raise
    except PARSE_ERRORS as error:
        raise UnreadableTable(f"Cannot read {path} as a {suffix} file: {error}.") from error


def read_text(path: Path) -> tuple[str, str]:
    """Return the text of `path` and its encoding: by a byte-order mark, else UTF-8, else what Excel uses on Windows."""
    from bs4.dammit import UnicodeDammit  # statistical detectors misread the few words of a label file

    _check_size(path, path.stat().st_size)
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", locale.getencoding(), "windows-1252"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise UnreadableTable(f"{path} is over the limit of {MAX_TABLE_BYTES:,} bytes for a table of labels.")
    require_memory(MEMORY_PER_BYTE * byte_count, f"Reading {path}", "Remove the columns that are not needed.")


def _clean_rows(rows: Iterable[tuple[int, Iterable[Any]]]) -> list[Row]:
    """Return `rows` with each cell as text, and without the empty rows."""
    text_rows = ((line_number, list(map(_format_cell, cells))) for line_number, cells in rows)
    return [(line_number, cells) for line_number, cells in text_rows if any(cells)]


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip().strip("\0\x1a\ufeff\u200b")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():  # a workbook stores every number as a float
        return str(int(value))
    return "" if value is None else str(value)


def _split_lines(text: str, is_list_file: bool) -> list[Row]:
    """Split `text` into rows of cells.

    With `is_list_file`, the cells are separated by whitespace, unless more than half of the lines have a delimiter.
    """
    sampled_lines = [line for line in text.split("\n", SAMPLED_LINE_COUNT)[:SAMPLED_LINE_COUNT] if line.strip()]
    delimiter, delimited_line_count = _detect_delimiter(sampled_lines)
    if is_list_file and 2 * delimited_line_count <= len(sampled_lines):
        return _split_at_whitespace(text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return _clean_rows((reader.line_num, cells) for cells in reader)


def _detect_delimiter(lines: list[str]) -> tuple[str, int]:
    """Return the delimiter that is in the most `lines`, and in how many. The one after image names wins a tie."""
    unquoted_lines = [re.sub('"[^"]*"', "", line) for line in lines]
    line_counts = {delimiter: sum(delimiter in line for line in unquoted_lines) for delimiter in DELIMITERS}
    after_name_counts = Counter(match[1] for line in lines if (match := AFTER_IMAGE_NAME.search(line)))
    delimiter = max(DELIMITERS, key=lambda delimiter: (line_counts[delimiter], after_name_counts[delimiter]))
    return delimiter, line_counts[delimiter]


def _split_at_whitespace(text: str) -> list[Row]:
    """Split each line of `text` after its file name.

    The remainder is split into columns if it has the same number of words in every line. Otherwise it is one cell,
    which is a label or a list of labels.
    """
    parsed_lines = [
        (line_number, match[1], match[2] or "")
        for line_number, line in enumerate(text.splitlines(), start=1)
        if (match := LIST_LINE.fullmatch(line.strip()))
    ]
    has_columns = len({len(remainder.split()) for _, _, remainder in parsed_lines}) == 1
    return _clean_rows(
        (line_number, [file_name, *(remainder.split() if has_columns else [remainder])])
        for line_number, file_name, remainder in parsed_lines
    )


def _read_workbook(path: Path) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    _check_size(path, path.stat().st_size)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # a tenth of a sheet's XML is the text of its cells
            _check_size(path, sum(member.file_size for member in archive.infolist()) // 10)
    supports_merged_cells = path.suffix.lower() != ".ods"
    sheets = []
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            for name in workbook.sheet_names:
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merged_cells)
                grid = worksheet.to_python(skip_empty_area=False)
                # A label that is merged over several rows applies to all of them.
                merged_ranges = worksheet.merged_cell_ranges if supports_merged_cells else ()
                for (top, left), (bottom, _) in merged_ranges:
                    for row in grid[top + 1 : bottom + 1]:
                        row[left : left + 1] = grid[top][left : left + 1]
                sheets.append(Sheet(_clean_rows(enumerate(grid, start=1)), sheet_name=name))
    except CalamineError as error:
        raise ValueError(error) from error
    return sheets


def _read_cvat_xml(path: Path) -> list[Sheet]:
    """Read the image tags from `path`, if it is in the format "CVAT for images"."""
    _check_size(path, path.stat().st_size)
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotations":
        return []
    records = []
    for image in root.findall("image"):
        labels = [tag.get("label") for tag in image.findall("tag")]
        records.append({"name": image.get("name"), "subset": image.get("subset"), "labels": labels})
    return _tabulate_records(records)


def _flatten_record(record: Any) -> Iterator[Mapping[str, Any]]:
    """Yield `record` if it is a JSON object. For a Label Studio task, yield its annotations and no predictions."""
    match record:
        case {"data": dict(task_fields), "annotations": list(annotations)}:
            results = [
                annotation["result"]
                for annotation in annotations
                if "result" in annotation and not annotation.get("was_cancelled")
            ]
            for regions in results or [[]]:
                choices = [region for region in regions if "choices" in region.get("value", {})]
                yield task_fields | {region["from_name"]: region["value"] for region in choices}
        case dict():
            yield record


def _tabulate_records(records: Iterable[Mapping[str, Any]], encoding: str | None = None) -> list[Sheet]:
    records = list(records)
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = _clean_rows(enumerate((map(record.get, header) for record in records), start=1))
    return [Sheet(rows, header, encoding=encoding)] if rows else []
