"""Console output: log messages and progress bars on standard error, and text formatting."""

import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: object) -> str:
    """Return `text` with control characters escaped, so a class or file name cannot move the cursor or add a line."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def quote_argument(argument: object) -> str:
    """Return `argument` quoted for a command that the user will paste into this system's shell."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w./:\\-]+", text) else '"' + text.replace('"', '""') + '"'


def log_message(message: str | Iterable[str], verbose: bool = True) -> None:
    """Write `message`, which is one line or an iterable of lines, to standard error if `verbose` is true."""
    if verbose:
        lines = [message] if isinstance(message, str) else message
        for line in lines:
            tqdm.write(escape_control_characters(line), file=sys.stderr)


def create_progress_bar(description: str, total: int | None, verbose: bool = True, **options: Any) -> tqdm:
    """Return a progress bar that is erased when it closes. It is shown only in a terminal or notebook, not in a log."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=description, total=total, leave=False, disable=not (verbose and is_interactive), **options)


def format_table(rows: Sequence[Mapping[str, Any]], formats: Mapping[str, str]) -> list[str]:
    """Return the lines of an aligned table, with each column of `formats` that has a value in some row.

    Args:
        rows: The values of each row, by column name.
        formats: A format specification for each numeric column, or "" for a text column.
    """
    columns = []
    for name, format_spec in formats.items():
        values = [row.get(name) for row in rows]
        if all(value is None for value in values):
            continue
        cells = ["-" if value is None else escape_control_characters(format(value, format_spec)) for value in values]
        cells.insert(0, name.replace("_", " "))
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if format_spec else cell.ljust(width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"
