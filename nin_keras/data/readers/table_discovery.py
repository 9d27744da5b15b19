"""Finding the tables that name a source's images, and which of them give labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nin_keras.data.readers import tables
from nin_keras.data.readers.file_index import FileIndex
from nin_keras.data.readers.inventory import Inventory
from nin_keras.data.readers.layouts import parse_sibling_splits, parse_split
from nin_keras.data.readers.table_formats import Sheet, UnreadableTable, read_sheets
from nin_keras.data.readers.tables import Table
from nin_keras.data.readers.traversal import get_directory, get_stem, is_image
from nin_keras.errors import NINError
from nin_keras.runs.records import TableRecord
from nin_keras.utils.names import format_names

LABEL_FILE_NAME = re.compile("label|class|metadata|annot|truth|^data$", re.IGNORECASE)
# The labels of Kaggle's sample submission are placeholders, and a license may credit each image.
NON_LABEL_FILE_NAME = re.compile("submission|licen[sc]e|readme", re.IGNORECASE)


@dataclass
class LocatedTable:
    """A table, with the file that it is in and the images that it may name. Its columns' roles are set later."""

    table: Table
    file: str
    sheet_name: str | None
    encoding: str | None
    directory: str  # of the images that it may name
    matches: dict[str, list[str]]  # the candidate files for each cell of the file column
    split: str | None = None  # by the name of its sheet or file
    split_column: int | None = None
    split_values: dict[str, str] = field(default_factory=dict)
    group_column: int | None = None
    label_columns: list[int] = field(default_factory=list)

    @property
    def unused_columns(self) -> list[int]:
        used_columns = {self.table.file_column, self.split_column, self.group_column, *self.label_columns}
        return [column for column, values in enumerate(self.table.values) if column not in used_columns and any(values)]

    @property
    def is_metadata_file(self) -> bool:
        """Whether this is a Hugging Face metadata file, which by that format's convention overrides the directories."""
        has_headers = "file_name" in self.table.headers and bool(self.table.find_columns(tables.LABEL_HEADERS))
        return get_stem(self.file) == "metadata" and has_headers

    def build_record(self) -> TableRecord:
        headers = self.table.headers
        return TableRecord(
            file=self.file,
            sheet_name=self.sheet_name,
            encoding=self.encoding,
            file_column=headers[self.table.file_column],
            label_columns=[headers[column] for column in self.label_columns],
            split_column=None if self.split_column is None else headers[self.split_column],
            group_column=None if self.group_column is None else headers[self.group_column],
            unused_columns=[headers[column] for column in self.unused_columns],
        )


class TableFinder:
    """Finds the tables that name a source's images, and the role of each column. The result is in `tables`."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.layout = inventory.layout
        self.options = inventory.options
        self.tables: list[LocatedTable] = []
        self._file_indexes = {"": FileIndex(inventory.images)}
        files = inventory.table_files
        label_files = set(files)
        if named_table := inventory.named_table:
            self._add_file(named_table, is_named_by_user=True)
            files = [file for file in files if self._is_other_split(file, named_table)]
            label_files = {named_table, *(files if self._get_file_split(named_table) else ())}
        if self.options.known_tables is not None:
            known_tables = set(self.options.known_tables)
            files = [file for file in files if file in known_tables]
        unselected_files = set(inventory.table_files) - {*files, named_table}
        inventory.skip_files(sorted(unselected_files), "ignored", "it was not chosen")
        for file in files:
            self._add_file(file)
        has_other_label_source = self.options.label_depth or self.options.label_pattern
        self._assign_roles(() if has_other_label_source else label_files)

    def _get_file_split(self, table_file: str) -> str | None:
        return parse_split(get_stem(table_file), allow_other_words=True) or self.layout.get_split(table_file)

    def _is_other_split(self, file: str, named_table: str) -> bool:
        """Return whether `file` is the table of another split that accompanies `named_table`.

        For example, a `test.csv` is still read if the user names the `train.csv` or `labels.csv` beside it.
        """
        named_split = self._get_file_split(named_table)
        is_sibling = file.rpartition("/")[0] == named_table.rpartition("/")[0]
        is_related = is_sibling or self.layout.get_split(file) is not None
        return is_related and named_split in (None, "train") and self._get_file_split(file) not in (None, named_split)

    def _get_file_index(self, table_file: str) -> FileIndex:
        """Return the index of the images under the directory of `table_file`, or of all images if it has none."""
        directory = get_directory(table_file)
        if not (self.layout.subdirectories.get(directory) or directory in self.layout.direct_image_counts):
            directory = ""
        if directory not in self._file_indexes:
            # Index all directories of this depth at once, so that many tables need only one pass over the images.
            images_by_directory = defaultdict(list)
            for image in self.inventory.images:
                *directories, _ = image.split("/", directory.count("/"))
                images_by_directory["".join(f"{name}/" for name in directories)].append(image)
            new_indexes = {name: FileIndex(files, name) for name, files in images_by_directory.items()}
            self._file_indexes = new_indexes | self._file_indexes
        return self._file_indexes[directory]

    def _add_file(self, file: str, is_named_by_user: bool = False) -> None:
        """Add the tables in `file` that name images, or else skip it."""
        path = self.inventory.root / file
        index = self._get_file_index(file)
        stem = get_stem(file)
        if NON_LABEL_FILE_NAME.search(stem) and not is_named_by_user:
            self.inventory.skip_files([file], "ignored", "it is a submission, license or README")
            return
        is_expected = is_named_by_user or bool(parse_split(stem, allow_other_words=True))
        reason = "it names none of the images"
        added_tables = []
        try:
            sheets = read_sheets(path)
        except UnreadableTable as error:
            if is_expected or LABEL_FILE_NAME.search(stem):
                raise
            sheets, reason = [], f"it cannot be read ({error.__cause__ or error})"
        for sheet in sheets:
            if sheet.sheet_name and self.options.sheet_name not in (None, sheet.sheet_name):
                continue
            title = f"{path}, sheet {sheet.sheet_name!r}" if len(sheets) > 1 else str(path)
            if not (table := tables.build_table(sheet, title, index, self.options, is_expected)):
                continue
            matches = index.match_cells(table.values[table.file_column])
            if set(table.normalized_headers) >= tables.PREDICTION_HEADERS:
                reason = "it holds a model's predictions. After you have checked them, delete its `unfamiliar` column"
            elif not is_named_by_user and self._is_outside_splits(matches.values()):
                reason = "it names no image of the split directories"
            else:
                added_tables.append(
                    LocatedTable(table, file, sheet.sheet_name, sheet.encoding, index.directory, matches)
                )
        if not (added_tables or is_named_by_user) and (is_expected or LABEL_FILE_NAME.search(stem)):
            self._check_extensions(file, sheets)
        if is_named_by_user and not added_tables:
            raise NINError(f"{path} gives no labels: {reason}.")
        self.tables += added_tables
        if not added_tables:
            self.inventory.skip_files([file], "ignored", reason)

    def _check_extensions(self, file: str, sheets: Sequence[Sheet]) -> None:
        """Raise if `sheets`, which name no image, would name one with another extension."""
        index = self._get_file_index(file)
        image_cells = (cell for sheet in sheets for _, cells in sheet.rows for cell in cells if is_image(cell))
        for cell in image_cells:
            if not index.has_name(cell) and index.has_name(cell.rpartition(".")[0]):
                raise NINError(
                    f"{self.inventory.root / file} names {cell}, but that image has another extension. Correct the "
                    "extensions or remove them, or --exclude the table."
                )

    def _is_outside_splits(self, matches: Collection[list[str]]) -> bool:
        """Return whether the source has split directories, and `matches` are all of images elsewhere."""
        is_inside = any(self.layout.get_split(file) for files in matches for file in files)
        return len(set(self.layout.splits.values())) > 1 and not is_inside

    def _assign_roles(self, label_files: Collection[str]) -> None:
        """Find each table's split and columns. Only the tables in `label_files` give labels."""
        file_splits = parse_sibling_splits({get_stem(located_table.file) for located_table in self.tables})
        for located_table in self.tables:
            table = located_table.table
            located_table.split = parse_split(located_table.sheet_name or "") or file_splits.get(
                get_stem(located_table.file)
            )
            located_table.split_column, located_table.split_values = tables.find_split_column(table, self.options)
            located_table.group_column = tables.find_group_column(table, self.options)
            if located_table.file in label_files:
                located_table.label_columns = tables.find_named_label_columns(table, self.options)
        if not self.options.label_column:
            self._infer_label_columns(
                [located_table for located_table in self.tables if located_table.file in label_files]
            )
        self._check_options_apply()

    def _infer_label_columns(self, candidates: list[LocatedTable]) -> None:
        """Infer the label columns of the `candidates` that have no recognized label header, training tables first."""
        has_named_labels = any(located_table.label_columns for located_table in candidates)
        # The label headers and class names of the tables processed so far.
        label_headers: set[str] = set()
        class_names: set[str] = set()
        sorted_candidates = sorted(
            candidates, key=lambda candidate: (not candidate.label_columns, self._get_table_split(candidate) != "train")
        )
        for located_table in sorted_candidates:
            table, columns = located_table.table, located_table.unused_columns
            # Another table may describe the images, and a competition's test table has other columns but no labels.
            if self._get_table_split(located_table) == "train":
                is_secondary = has_named_labels and "label" not in get_stem(located_table.file).casefold()
            else:
                is_secondary = bool(label_headers) and label_headers.isdisjoint(table.normalized_headers)
            if is_secondary and table.has_header:
                columns = [column for column in columns if not class_names.isdisjoint(table.values[column])]
            located_table.label_columns = located_table.label_columns or tables.infer_label_columns(
                table, columns, self.options
            )
            for column in located_table.label_columns:
                label_headers.add(table.normalized_headers[column])
                text_cells = (cell for cell in table.values[column] if not cell.isdecimal())
                class_names.update(cell for cell in text_cells if tables.parse_boolean(cell) is None)

    def _get_table_split(self, located_table: LocatedTable) -> str:
        return located_table.split or self.layout.get_split(located_table.file) or "train"

    def _check_options_apply(self) -> None:
        """Raise if an option names a column or a sheet that no table has."""
        for option in ("file_column", "label_column", "split_column", "group_column"):
            name = getattr(self.options, option)
            is_used = option == "label_column" and any(located_table.label_columns for located_table in self.tables)
            if (
                name
                and not is_used
                and all(located_table.table.find_column(name) is None for located_table in self.tables)
            ):
                headers = list(
                    dict.fromkeys(header for located_table in self.tables for header in located_table.table.headers)
                )
                hint = f"The columns are {format_names(headers)}" if headers else "Name the table with --labels"
                raise NINError(f"No table of {self.inventory.root} has the column {name!r} for `{option}`. {hint}.")
        if self.options.sheet_name and all(located_table.sheet_name is None for located_table in self.tables):
            raise NINError(
                f"No workbook of {self.inventory.root} has a sheet {self.options.sheet_name!r} that names the images."
            )
