"""Writing CSV files that users may have open in a spreadsheet program, or may have edited."""

import csv
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nin_keras.errors import NINError
from nin_keras.utils.console import log_message
from nin_keras.utils.files import compute_file_digest, open_cache_directory, write_atomically, write_text

Rows = Iterable[Mapping[str, Any]]
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Rows, columns: Sequence[str]) -> None:
    """Write the `columns` of `rows` to `path` atomically.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A table with text outside ASCII gets a
    byte-order mark, without which Excel does not read it as UTF-8. Windows cannot replace a file that Excel has open,
    so the table then goes to `NAME.new.csv`.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as buffer:
        writer = csv.writer(buffer)
        writer.writerow(columns)
        writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
        buffer.seek(0)
        encoding = "utf-8" if all(line.isascii() for line in buffer) else "utf-8-sig"

        def copy_buffer(output_path: Path) -> None:
            buffer.seek(0)
            with (
                write_atomically(output_path) as temporary_path,
                temporary_path.open("w", encoding=encoding, newline="") as file,
            ):
                shutil.copyfileobj(buffer, file)

        try:
            copy_buffer(path)
        except PermissionError:
            alternative_path = path.with_suffix(f".new{path.suffix}")
            copy_buffer(alternative_path)
            log_message(f"Note: {path} is open in another program, so the table is in {alternative_path.name}.")


def write_editable_csv(path: Path, rows: Rows, columns: Sequence[str]) -> None:
    """Call `write_csv`, after backing up an existing file at `path` that the user may have edited.

    The cache records the digest of each written file. A file that still has that digest needs no backup. If the cache
    is unavailable, there is always a backup.
    """
    record_name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    recorded_digest = None
    with suppress(NINError), open_cache_directory("tables") as cache_directory:
        recorded_digest = (cache_directory / record_name).read_text()
    existing_digest = compute_file_digest(path) if path.is_file() else None
    if existing_digest not in (None, recorded_digest):
        candidate_paths = (path.with_suffix(f".backup-{number}{path.suffix}") for number in itertools.count(1))
        backup_path = next(candidate_path for candidate_path in candidate_paths if not candidate_path.exists())
        with write_atomically(backup_path) as temporary_path:
            shutil.copyfile(path, temporary_path)
        log_message(f"Note: {path} may have been edited, so it is kept as {backup_path.name}.")
    write_csv(path, rows, columns)
    with suppress(NINError), open_cache_directory("tables") as cache_directory:
        write_text(cache_directory / record_name, compute_file_digest(path))


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_csv` added."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_PREFIXES) else cell
