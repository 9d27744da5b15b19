"""Zip files, extracted once into the cache."""

import os
import shutil
import time
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from nin_keras.data.cache import MAX_UNUSED_SECONDS
from nin_keras.data.image_store import compute_hash
from nin_keras.errors import NINError
from nin_keras.utils.console import create_progress_bar
from nin_keras.utils.files import lock_directory, open_cache_directory, write_atomically

MAX_EXTRACTED_BYTES = 200 * 10**9
MAX_MEMBER_COUNT = 2_000_000
MAX_COMPRESSION_RATIO = 200  # camera images hardly compress, and even bitmaps of simple drawings stay under this
RATIO_EXEMPT_BYTES = 10**9  # an archive that extracts to no more than this may have any compression ratio
UTF_8_FLAG = 0x800


def extract_archive(path: Path) -> Path:
    """Extract the zip file `path` into the cache, unless it is there already, and return the directory of its files."""
    try:
        with zipfile.ZipFile(path) as archive, open_cache_directory("zips") as cache_directory:
            signature = ascii([(member.filename, member.file_size, member.CRC) for member in archive.infolist()])
            entry_directory = cache_directory / f"nin-{compute_hash(signature.encode()):016x}"
            output_directory = entry_directory / "files"
            with lock_directory(entry_directory, wait=True):
                entry_directory.touch()
                if not output_directory.is_dir():
                    _remove_unused_entries(cache_directory)
                    _extract_members(archive, path, output_directory)
            return output_directory.resolve()
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError) as error:
        raise NINError(f"Cannot extract {path}: {error}. Extract it yourself, and pass the directory.") from error


def _remove_unused_entries(cache_directory: Path) -> None:
    for entry_directory in cache_directory.glob(f"nin-{'[0-9a-f]' * 16}"):
        with suppress(OSError, NINError):
            if not entry_directory.is_symlink() and time.time() - entry_directory.stat().st_mtime > MAX_UNUSED_SECONDS:
                with lock_directory(entry_directory):
                    # Renaming is atomic, so no job finds a partly deleted directory.
                    (entry_directory / "files").rename(entry_directory / "removed")
                shutil.rmtree(entry_directory)


def _decode_member_name(member: zipfile.ZipInfo, path: Path) -> str:
    """Return the file name of `member`, which is in the archive `path`.

    macOS and Linux write names in UTF-8 without setting `UTF_8_FLAG`. Windows does not record which code page it used.
    """
    name = member.filename
    if not member.flag_bits & UTF_8_FLAG and name == member.orig_filename.replace(os.sep, "/"):
        try:
            name = name.encode("cp437").decode("utf-8")
        except UnicodeDecodeError:
            raise NINError(
                f"{path} has file names in an unknown encoding, not UTF-8, such as {name!r}. Extract it on a computer "
                "that shows them correctly, and pass the directory."
            ) from None
    return name.replace("\\", "/")  # as old Windows tools write


def _extract_members(archive: zipfile.ZipFile, path: Path, output_directory: Path) -> None:
    members = archive.infolist()
    byte_count = sum(member.file_size for member in members)  # `zipfile` reads at most `file_size` bytes of a member
    max_bytes = min(MAX_EXTRACTED_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size))
    if byte_count > max_bytes or len(members) > MAX_MEMBER_COUNT:
        raise NINError(
            f"{path} extracts to {byte_count:,} bytes in {len(members):,} files, and the limits for it are "
            f"{max_bytes:,} and {MAX_MEMBER_COUNT:,}. If you trust it, extract it yourself and pass the directory."
        )
    if byte_count > shutil.disk_usage(output_directory.parent).free:
        raise OSError(f"{path.name} extracts to {byte_count / 1e6:,.0f} MB, which is more than is free")
    checksums: dict[int, int] = {}  # by inode, since a file system may treat two names as the same file
    with (
        write_atomically(output_directory) as temporary_path,
        create_progress_bar("Extracting", len(members), unit=" files") as progress_bar,
    ):
        temporary_path.mkdir(mode=0o700)
        for member in members:
            member.filename = _decode_member_name(member, path)
            # `extract` removes `..` and drive letters from the name, and creates no links.
            extracted_path = Path(archive.extract(member, temporary_path))
            if checksums.setdefault(extracted_path.stat().st_ino, member.CRC) != member.CRC:
                raise NINError(
                    f"{path} has two different files named {member.filename!r}. Rename one, and zip it again."
                )
            progress_bar.update()
