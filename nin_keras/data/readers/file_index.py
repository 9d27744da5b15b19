"""Finding the file that a table's cell names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from urllib.parse import unquote

# Label Studio gives an uploaded file a random prefix, and a local file a URL.
UPLOAD_PATH = re.compile(r"(?:^|/)upload/\d+/((?:[0-9a-f]{8}-)?([^/]+))$")
LOCAL_FILES_URL = re.compile(r"/data/local-files/\?d=(.+)")


def _casefold_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").casefold()


class FileIndex:
    """Finds the `files` under `directory` by the end of their path, in any letter case, with or without extension."""

    def __init__(self, files: Sequence[str], directory: str = "") -> None:
        self.files = files
        self.directory = directory
        # Lookup tables from the end of a path to its files, built on demand for each number of path components.
        self._lookup_tables: dict[int, dict[str, list[str]]] = {}

    def _find_by_ending(self, components: Sequence[str]) -> list[str]:
        component_count = len(components)
        if component_count not in self._lookup_tables:
            self._lookup_tables[component_count] = self._build_lookup_table(component_count)
        return self._lookup_tables[component_count].get("/".join(components), [])

    def _build_lookup_table(self, component_count: int) -> dict[str, list[str]]:
        files_by_ending = defaultdict(list)
        for file in self.files:
            components = _casefold_path(file[len(self.directory) :]).split("/")
            if len(components) >= component_count:
                ending = "/".join(components[-component_count:])
                files_by_ending[ending].append(file)
                if "." in components[-1]:
                    files_by_ending[ending.rpartition(".")[0]].append(file)
        return files_by_ending

    def _split_cell(self, cell: str) -> list[str]:
        """Return the case-folded components of the path in `cell`."""
        if "upload/" in cell and (match := UPLOAD_PATH.search(_casefold_path(unquote(cell)))):
            prefixed_name, original_name = match.groups()
            return [prefixed_name if self._find_by_ending([prefixed_name]) else original_name]
        if "?d=" in cell and (match := LOCAL_FILES_URL.search(cell)):
            cell = unquote(match[1])
        return [component for component in _casefold_path(cell).split("/") if component not in ("", ".")] or [""]

    def has_name(self, cell: str) -> bool:
        """Return whether some file has the name in `cell`, ignoring any directories in `cell`."""
        return bool(self._find_by_ending(self._split_cell(cell)[-1:]))

    def match_cells(self, cells: Collection[str]) -> dict[str, list[str]]:
        """Return the files that each of `cells` may name. The directories in a cell must match.

        Leading directories that are common to all the cells may be a previous location of the data. They are dropped
        if the remainder is the whole path of a file.
        """
        components_by_cell = {cell: self._split_cell(cell) for cell in cells if self.has_name(cell)}
        directory_lists = [components[:-1] for components in components_by_cell.values()]
        common_count = len(os.path.commonprefix(directory_lists))  # noqa: RUF071
        matches = {}
        for cell, components in components_by_cell.items():
            files = self._find_by_ending(components)
            for dropped_count in range(1, common_count + 1):
                if files:
                    break
                remainder = components[dropped_count:]
                depth = self.directory.count("/") + len(remainder) - 1
                files = [file for file in self._find_by_ending(remainder) if file.count("/") == depth]
            matches[cell] = files
        return matches
