"""Listing the files under a directory, without hidden ones and those that this package wrote.

A file is a string: its path inside the root, with forward slashes. `Path` objects would take most of the time.
"""

import os
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nin_keras.data.cache import CACHE_ENTRY_NAME
from nin_keras.utils.files import get_cache_root, read_json

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".avif", ".pgm", ".ppm"),
)
SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin"}
HIDDEN_PREFIXES = (".", "~$")  # Excel locks an open workbook with the latter
# The suffixes of the images that `nin explain` writes.
HEATMAP_SUFFIX = ".heatmap.png"
ALL_CLASSES_SUFFIX = ".classes.png"
# `nin predict --sort-into` lists its copies in this file, each followed by a null byte.
SORTED_COPIES_FILE = ".nin-sorted"
WHOLE_DIRECTORY = "."  # an entry of that list, if the directory started empty
# A job's directory starts empty, so `nin` wrote all of it. The keys distinguish its record from another program's file.
JOB_RECORD_KEYS = {
    "run.json": {"format_version", "settings", "data"},
    "search.json": {"algorithm", "data", "space"},
    "study.json": {"study", "data", "epochs"},
}
CACHE_DIRECTORIES = {"jax", "tables", "tfds", "zips"}
DIGITS = re.compile(r"(\d+)")


@dataclass
class FileListing:
    """The result of `find_files`. Each list is in natural sort order."""

    files: list[str] = field(default_factory=list)
    hidden_files: list[str] = field(default_factory=list)
    empty_directories: list[str] = field(default_factory=list)


def is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def get_directory(file: str) -> str:
    """Return the directory of `file` with its trailing slash, or an empty string if `file` is in the root."""
    return file[: file.rfind("/") + 1]


def get_file_name(file: str) -> str:
    """Return the last component of `file` in Unicode NFC form, since macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", file.rpartition("/")[2])


def get_stem(file: str) -> str:
    name = get_file_name(file)
    return name.rpartition(".")[0] or name


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a case-insensitive sort key that compares the numbers in `name` by value."""
    tokens = DIGITS.split(unicodedata.normalize("NFC", name).casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def find_files(root: Path) -> FileListing:
    """List the files under `root`, at any depth. Symbolic links are followed, except to an ancestor directory."""
    listing = FileListing()
    sorted_copies: set[str] = set()

    def visit_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        if (real_path := directory.resolve()) in ancestors:
            return
        with os.scandir(directory) as entries:
            is_directory = {entry.name: entry.is_dir() for entry in entries}
        if not is_directory:
            listing.empty_directories.append(prefix.rstrip("/"))
        if prefix and SORTED_COPIES_FILE in is_directory:
            sorted_copies.update(prefix + file for file in _read_sorted_copies(directory))
        generated_names: Collection[str] = is_directory.keys()
        if f"{prefix}{WHOLE_DIRECTORY}" not in sorted_copies:
            generated_names = _find_generated_names(directory, is_directory.keys())
        for name in sorted(is_directory, key=get_natural_sort_key):
            is_system_file = name.startswith(HIDDEN_PREFIXES) or name.casefold() in SYSTEM_NAMES
            if is_system_file or name in generated_names or prefix + name in sorted_copies:
                listing.hidden_files.append(prefix + name)
            elif is_directory[name]:
                visit_directory(directory / name, f"{prefix}{name}/", ancestors | {real_path})
            else:
                listing.files.append(prefix + name)

    visit_directory(root, "", frozenset())
    return listing


def _read_sorted_copies(directory: Path) -> list[str]:
    return os.fsdecode((directory / SORTED_COPIES_FILE).read_bytes()).split("\0")[:-1]


def _find_generated_names(directory: Path, names: Collection[str]) -> Collection[str]:
    """Return those of `names`, the contents of `directory`, that `nin` wrote."""
    generated_names = {name for name in names if name.endswith((HEATMAP_SUFFIX, ALL_CLASSES_SUFFIX))}
    for record_name, keys in JOB_RECORD_KEYS.items():
        with suppress(OSError, ValueError, TypeError):
            if record_name in names and keys <= set(read_json(directory / record_name)):
                return names
    if "export.json" in names:  # an export may be written among the user's files
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if "format_version" in (record := read_json(directory / "export.json")):
                generated_names |= {"export.json", *(name.split("/")[0] for name in record["files"])}
    if ".nin-locks" in names:
        generated_names |= set(filter(CACHE_ENTRY_NAME.fullmatch, names))
    if not CACHE_DIRECTORIES.isdisjoint(names) and directory.resolve() == get_cache_root().resolve():
        generated_names |= CACHE_DIRECTORIES
    return generated_names
