"""File utilities: atomic writes, directory locks, JSON records, digests and the cache directory.

A crash, a full disk or a concurrent writer leaves the previous contents of a file intact.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nin_keras.errors import NINError

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a hidden temporary path next to `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. The block may create either a file or a directory.
        sync: Whether to flush a file to disk before the rename, so that a power failure cannot truncate it.
    """
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary_path
        if sync and temporary_path.is_file():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it, which the system releases if the process is killed.

    If another job holds the lock, block if `wait` is true, and otherwise raise `NINError`.
    """
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = FileLock(directory / ".nin.lock").acquire(blocking=wait)
    except Timeout as error:
        raise NINError(
            f"Another job is writing in {directory}. Wait for it to finish, stop it, or use another --out."
        ) from error
    with acquired_lock:
        yield


def clear_partial_files(directory: Path) -> None:
    """Remove the temporary files that a killed writer left in `directory`. The caller must be its only writer."""
    for path in directory.glob(f".partial-{'[0-9a-f]' * 8}*"):
        if not path.is_dir():
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def open_record(path: Path) -> Iterator[Any]:
    """Yield the parsed JSON file at `path`.

    If it is not valid JSON, or the block fails on a missing or invalid value, raise `NINError` to report it as corrupt.
    """
    try:
        yield read_json(path)
    except NINError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise NINError(
            f"{path} is corrupt, or was not written by nin ({error!r}). Restore it from a backup."
        ) from error


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_short_digest(path: Path) -> str:
    return compute_file_digest(path)[:16]


def get_cache_root() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("NIN_CACHE_DIR") or user_cache_path("nin_keras")).expanduser()


@contextmanager
def open_cache_directory(name: str) -> Iterator[Path]:
    """Yield the cache subdirectory `name`, and report any `OSError` in the block as a failure to write the cache.

    The subdirectory is private to the user, since it may contain their images.
    """
    directory = get_cache_root() / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield directory
    except OSError as error:
        raise NINError(
            f"Cannot write the cache in {directory}: {error.strerror or error}. Free some disk space, or set "
            "NIN_CACHE_DIR to a writable directory."
        ) from error
