"""The header of a table, and the role of each column. Every cell stays text.

A role comes from an option, else from a recognized header, else from being the only column that could have it.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nin_keras.data.options import AmbiguousData, LabelOptions
from nin_keras.data.readers.file_index import FileIndex
from nin_keras.data.readers.layouts import parse_split
from nin_keras.data.readers.table_formats import Row, Sheet
from nin_keras.data.readers.traversal import is_image
from nin_keras.errors import NINError
from nin_keras.utils.names import format_names

# Headers are compared in lower case, with only their letters and digits.
FILE_HEADERS = re.compile("(file|image|img|photo|picture)(file)?(name|path|url)?s?|path|fname|url")
IDENTIFIER_HEADERS = re.compile("(file|image|img|photo|picture)?id(code)?|name")  # if no column has one of the above
LABEL_HEADERS = re.compile("(label|class|category)(name|id)?|labels|classes|target|choices?|annotations|noisylabels0")
SPLIT_HEADERS = re.compile("split|subset|set|partition")
GROUP_HEADERS = re.compile("group")
# A column of booleans under one of these gives the first split for false, and the second for true.
BOOLEAN_SPLIT_HEADERS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    "istest": ("train", "test"),
    "istrain": ("test", "train"),
}
# Row numbers, remarks, and what Label Studio adds to an export.
NON_LABEL_HEADERS = re.compile(
    "|unnamed0|index|id|(note|comment|remark|prediction)s?|annotator|annotationid|createdat|updatedat|leadtime"
)
ROW_NUMBER_HEADERS = ("", "unnamed0")  # as pandas writes and reads them
PREDICTION_HEADERS = {"unfamiliar", "unfamiliarity"}
BOOLEAN_WORDS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
MAX_SUGGESTED_COLUMNS = 6
MIN_FREE_TEXT_VALUES = 20  # with this many values, nearly all different, a column is free text and not labels


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())


@functools.lru_cache(1024)
def parse_boolean(cell: str) -> bool | None:
    """Return `cell` as a boolean, if it is 0, 1 or one of `BOOLEAN_WORDS`. Otherwise return None."""
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return BOOLEAN_WORDS.get(cell.casefold())


@dataclass(frozen=True)
class Table:
    """A table that names images.

    Args:
        title: The file's path and the sheet's name, for messages.
        headers: The column names, or the column numbers from 1 if `has_header` is false.
        rows: The rows that name an existing image, each with a cell for every header.
        other_rows: The other rows, such as totals and missing files. They are not used to infer the columns' roles.
    """

    title: str
    headers: list[str]
    has_header: bool
    rows: list[Row]
    other_rows: list[Row]
    file_column: int = 0

    @functools.cached_property
    def values(self) -> list[set[str]]:
        """The distinct cells of each column."""
        return [{cells[column] for _, cells in self.rows} for column in range(len(self.headers))]

    @functools.cached_property
    def normalized_headers(self) -> list[str]:
        return list(map(_normalize_header, self.headers))

    def find_columns(self, pattern: re.Pattern[str]) -> list[int]:
        """Return the columns that are not empty, and whose normalized header matches `pattern`."""
        return [
            column
            for column, header in enumerate(self.normalized_headers)
            if pattern.fullmatch(header) and any(self.values[column])
        ]

    def find_column(self, name: str | None) -> int | None:
        """Return the index of the column `name`, which is a header or a column number from 1."""
        if name is None:
            return None
        columns = [column for column, header in enumerate(self.headers) if header.casefold() == name.casefold()]
        if len(columns) > 1:
            raise NINError(f"{self.title} has {len(columns)} columns {name!r}. Pass the column's number, from 1.")
        if columns:
            return columns[0]
        is_column_number = name.isdecimal() and 0 < int(name) <= len(self.headers)
        return int(name) - 1 if is_column_number else None

    def choose_column(self, columns: Sequence[int], option: str) -> int | None:
        """Return the only one of `columns`, or None. If there are several, raise with a value of `option` for each."""
        if len(columns) > 1:
            raise self.build_column_error(columns, option)
        return columns[0] if columns else None

    def build_column_error(self, columns: Sequence[int], option: str, column_set: Sequence[int] = ()) -> AmbiguousData:
        """Return an error that offers each of `columns` as the value of `option`, and all of `column_set` together."""

        def format_column(column: int) -> str:
            header = self.headers[column]
            is_unambiguous = header and "," not in header and self.headers.count(header) == 1
            return header if is_unambiguous else str(column + 1)

        values = list(map(format_column, columns[:MAX_SUGGESTED_COLUMNS]))
        if column_set:
            values.append(",".join(map(format_column, column_set)))
        message = f"The {option.replace('_', ' ')} of {self.title} may be any of {format_names(values)}."
        return AmbiguousData(message, [{option: value} for value in values])

    def is_binary(self, column: int) -> bool:
        """Return whether `column` contains booleans.

        One other value is allowed here, such as -1 for "uncertain". It raises an error when the labels are read.
        """
        booleans = [parse_boolean(cell) for cell in self.values[column] if cell]
        invalid_count = booleans.count(None)
        return invalid_count <= 1 and invalid_count < len(booleans)

    def are_equivalent(self, columns: Collection[int]) -> bool:
        """Return whether each of `columns` determines the others, as a class's name and its number do."""
        combinations = {tuple(cells[column] for column in columns) for _, cells in self.rows}
        return all(len(self.values[column]) == len(combinations) for column in columns)


def build_table(sheet: Sheet, title: str, index: FileIndex, options: LabelOptions, is_expected: bool) -> Table | None:
    """Find the header and the file column of `sheet`. Return None if it names no image of `index`.

    `is_expected` means that the user named the file, or that it is named after a split.
    """
    header, rows = (sheet.header, sheet.rows) if sheet.header else _split_header(sheet.rows, index, options)
    if not rows:
        return None
    headers = header or [str(number) for number in range(1, len(rows[0][1]) + 1)]
    width = len(headers)
    padded_rows = [(line_number, (cells + [""] * width)[:width]) for line_number, cells in rows if cells != header]
    table = Table(title, headers, bool(header), padded_rows, [])
    file_column = _find_file_column(table, index, options, is_expected)
    if file_column is None:
        return None
    for line_number, cells in rows:
        if any(cells[width:]) and index.has_name(cells[file_column]):
            raise NINError(
                f"Line {line_number} of {title} has more cells than its first. Put quotes around text with separators."
            )
        later_lines = [cell.partition("\n")[2] for cell in cells if "\n" in cell]
        words = (word for text in later_lines for word in re.split(r"\s*[,;|\t\n]\s*", text))
        if not sheet.header and any(index.has_name(word) and not word.isdecimal() for word in words):
            raise NINError(f"A quote in the row of {cells[0][:80]!r} in {title} is not closed, and hides later rows.")
    existing_names = set(filter(index.has_name, table.values[file_column]))
    return replace(
        table,
        file_column=file_column,
        rows=[row for row in table.rows if row[1][file_column] in existing_names],
        other_rows=[row for row in table.rows if row[1][file_column] not in existing_names],
    )


def _split_header(rows: list[Row], index: FileIndex, options: LabelOptions) -> tuple[list[str] | None, list[Row]]:
    """Return the header among `rows`, if there is one, and the rows below it.

    There may be title rows above the header, and a row of units below it.
    """

    def is_recognized_header(cells: list[str]) -> bool:
        patterns = FILE_HEADERS, IDENTIFIER_HEADERS, LABEL_HEADERS
        is_recognized = [any(pattern.fullmatch(_normalize_header(cell)) for pattern in patterns) for cell in cells]
        # A class may be called `photo`, but then its row starts with a file's name.
        starts_with_file = not (is_recognized[0] or cells[0].isdecimal()) and index.has_name(cells[0])
        is_title = sum(map(bool, cells)) == 1 and bool(cells[0]) and any(rows[-1][1][1:])
        return (any(is_recognized) or options.file_column in cells) and not (starts_with_file or is_title)

    def find_first_row(names_image: Callable[[list[str]], bool]) -> int | None:
        return next((row_index for row_index, (_, cells) in enumerate(rows) if names_image(cells)), None)

    data_start = find_first_row(lambda cells: any(is_image(cell) and index.has_name(cell) for cell in cells))
    if data_start is None:
        data_start = find_first_row(lambda cells: any(map(index.has_name, cells)) and not is_recognized_header(cells))
    if data_start is None:
        return None, []
    # The rows above the data that could be the header, nearest first.
    candidate_indices = [
        row_index for row_index in reversed(range(data_start)) if not any(map(is_image, rows[row_index][1]))
    ]
    header_indices = [row_index for row_index in candidate_indices if is_recognized_header(rows[row_index][1])]
    if candidate_indices and not header_indices:
        # A header has several values that are not in their columns' data. A row whose file is missing has only one,
        # since its label is also in other rows.
        data_cells = {(column, cell) for _, cells in rows[data_start:] for column, cell in enumerate(cells) if cell}
        for row_index in candidate_indices:
            filled_cells = [(column, cell) for column, cell in enumerate(rows[row_index][1]) if cell]
            row_values = {cell for _, cell in filled_cells}
            repeated_values = {cell for _, cell in data_cells.intersection(filled_cells)}
            if len(row_values - repeated_values) > 1:
                header_indices.append(row_index)
    if not header_indices:
        width = len(rows[data_start][1])
        return None, [row for row in rows[:data_start] if len(row[1]) == width] + rows[data_start:]
    header_index = header_indices[0]
    return rows[header_index][1], rows[header_index + 1 :]


def _find_file_column(table: Table, index: FileIndex, options: LabelOptions, is_expected: bool) -> int | None:
    if (column := table.find_column(options.file_column)) is not None:
        return column if any(map(index.has_name, table.values[column])) else None
    matched_names = [set(filter(index.has_name, cells)) for cells in table.values]
    # Unlike a table of class names, a table of images repeats its labels.
    is_expected |= any(len(table.values[column]) < len(table.rows) for column in table.find_columns(LABEL_HEADERS))

    def could_name_files(column: int, has_recognized_header: bool) -> bool:
        names, cells = matched_names[column], table.values[column]
        covers_images = 2 * len(names) >= len(index.files)
        if not all(map(str.isdecimal, names)):
            plausible_count = sum(is_image(cell) or cell in names for cell in cells)
            return has_recognized_header or covers_images or 2 * plausible_count >= len(cells)
        # Any column of numbers matches some of 1.jpg, 2.jpg and so on.
        if not names or (table.has_header and table.normalized_headers[column] in ROW_NUMBER_HEADERS):
            return False
        return (covers_images or is_expected) and (has_recognized_header or 2 * len(cells) > len(table.rows))

    all_columns = range(len(table.headers))
    # Under other headers, names without an extension count only if no column has names with one.
    columns_with_extension = [
        column
        for column in all_columns
        if any(map(is_image, matched_names[column])) and could_name_files(column, False)
    ]
    identifier_columns = [column for column in table.find_columns(IDENTIFIER_HEADERS) if could_name_files(column, True)]
    columns = (
        [column for column in table.find_columns(FILE_HEADERS) if could_name_files(column, True)]
        or [column for column in identifier_columns if column in columns_with_extension]
        or columns_with_extension
        or identifier_columns
        or [column for column in all_columns if could_name_files(column, False)]
    )
    if len(columns) > 1:  # a column of names and a column of their paths identify the same files
        longest_column = max(columns, key=lambda column: len(table.rows[0][1][column]))
        if all(cells[column] in cells[longest_column] for _, cells in table.rows for column in columns):
            return longest_column
    return table.choose_column(columns, "file_column")


def _find_unassigned_columns(table: Table, options: LabelOptions) -> list[int]:
    """Return the columns that do not name the files, and that no option gives a role."""
    assigned_columns = map(table.find_column, (options.label_column, options.split_column, options.group_column))
    return sorted(set(range(len(table.headers))) - {table.file_column, *assigned_columns})


def find_split_column(table: Table, options: LabelOptions) -> tuple[int | None, dict[str, str]]:
    """Return the column of splits, if there is one, and the split that each of its values stands for."""

    def parse_values(column: int) -> dict[str, str | None]:
        if split_pair := BOOLEAN_SPLIT_HEADERS.get(table.normalized_headers[column]):
            booleans = {cell: parse_boolean(cell) for cell in table.values[column]}
            return {cell: None if value is None else split_pair[value] for cell, value in booleans.items()}
        return {cell: parse_split(cell, allow_other_words=True) for cell in table.values[column]}

    def has_split_header(column: int) -> bool:
        header = table.normalized_headers[column]
        if not (SPLIT_HEADERS.fullmatch(header) or header in BOOLEAN_SPLIT_HEADERS) or not any(table.values[column]):
            return False
        # `set` may be a trading card's set, so a header other than `split` also needs a value that names a split.
        return header == "split" or any(parse_values(column).values())

    def has_only_splits(column: int) -> bool:
        if len(table.values[column]) >= 10:
            return False
        splits = set(parse_values(column).values())
        return all(splits) and {"train"} < splits

    if (column := table.find_column(options.split_column)) is None:
        unassigned_columns = _find_unassigned_columns(table, options)
        columns = list(filter(has_split_header, unassigned_columns)) or [
            column
            for column in unassigned_columns
            if not LABEL_HEADERS.fullmatch(table.normalized_headers[column]) and has_only_splits(column)
        ]
        column = table.choose_column(columns, "split_column")
    if column is None:
        return None, {}
    splits = parse_values(column)
    for line_number, cells in table.rows:
        if splits[cells[column]] is None:
            raise NINError(
                f"Line {line_number} of {table.title} has the split {cells[column]!r}. Use train, validation or test, "
                f"or rename the column {table.headers[column]!r} if it is not the split."
            )
    return column, {cell: split for cell, split in splits.items() if split}


def find_group_column(table: Table, options: LabelOptions) -> int | None:
    if options.group_column:
        return table.find_column(options.group_column)
    columns = [
        column for column in table.find_columns(GROUP_HEADERS) if column in _find_unassigned_columns(table, options)
    ]
    return table.choose_column(columns, "group_column")


def find_named_label_columns(table: Table, options: LabelOptions) -> list[int]:
    """Return the comma-separated columns of `options.label_column`, or else the one with a recognized header."""
    if options.label_column:
        is_one_name = table.find_column(options.label_column) is not None
        names = [options.label_column] if is_one_name else options.label_column.split(",")
        named_columns = [column for name in names if (column := table.find_column(name.strip())) is not None]
        return named_columns if len(named_columns) == len(names) else []
    unassigned_columns = _find_unassigned_columns(table, options)
    columns = [column for column in table.find_columns(LABEL_HEADERS) if column in unassigned_columns]
    if len(columns) > 1 and table.are_equivalent(columns):  # names are preferred to numbers
        return [min(columns, key=lambda column: all(map(str.isdecimal, table.values[column])))]
    if len(columns) > 1:
        raise table.build_column_error(columns, "label_column")
    binary_columns = list(filter(table.is_binary, unassigned_columns))
    if len(binary_columns) > 2 and columns and columns[0] in binary_columns:  # a class may be called `target`
        label_counts = {sum(bool(parse_boolean(cells[column])) for column in binary_columns) for _, cells in table.rows}
        if label_counts == {1}:
            raise table.build_column_error(columns, "label_column", binary_columns)
    return columns


def infer_label_columns(table: Table, columns: Sequence[int], options: LabelOptions) -> list[int]:
    """Return the only one of the unassigned `columns` that could hold labels, or all of them if they are 0 and 1."""
    has_label_header = any(map(LABEL_HEADERS.fullmatch, table.normalized_headers))
    if has_label_header and not table.find_columns(LABEL_HEADERS):  # the label column is empty
        return []
    columns = [
        column
        for column in columns
        if len(table.values[column]) <= max(MIN_FREE_TEXT_VALUES, 0.9 * len(table.rows))
        and not (table.has_header and NON_LABEL_HEADERS.fullmatch(table.normalized_headers[column]))
    ]
    binary_columns = list(filter(table.is_binary, columns))
    if len(columns) < 2 or binary_columns == columns:
        return columns
    if len(binary_columns) < 2:
        raise table.build_column_error(columns, "label_column")
    if options.multi_label:
        return binary_columns
    raise table.build_column_error(sorted(set(columns) - set(binary_columns)), "label_column", binary_columns)
