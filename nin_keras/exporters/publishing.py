"""Moving verified files into an export directory, all or none, without overwriting the user's files."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from nin_keras.errors import NINError
from nin_keras.exporters.formats import EXPORT_FORMATS
from nin_keras.exporters.model_card import format_model_card
from nin_keras.runs.directory import Run, read_export_record
from nin_keras.runs.records import FORMAT_VERSION, ExportedFile, ExportRecord, ModelMetadata, is_same_model
from nin_keras.utils.console import log_message
from nin_keras.utils.files import compute_short_digest, write_atomically, write_json, write_text

FileEntries = dict[str, ExportedFile]  # entries of `export.json`, by file name
AUXILIARY_DIRECTORY_NAME = "auxiliary"  # in the staging directory; holds the clients, configs and model card
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def check_overwrites(output_directory: Path, file_names: Iterable[str]) -> None:
    """Raise if one of `file_names` exists in `output_directory` and is not what an earlier export wrote there."""
    entries = _read_record(output_directory)["files"]
    for name in file_names:
        path = output_directory / name
        if path.is_file() and not _is_unchanged(path, entries.get(name)):
            raise NINError(
                f"{path} is not from `nin export`, or has changed since, and would be overwritten. "
                "Move it, or choose another --out. Nothing was written."
            )


def publish_files(
    staging_directory: Path, output_directory: Path, entries: FileEntries, metadata: ModelMetadata, run: Run | None
) -> FileEntries:
    """Copy the verified files and their auxiliary files to `output_directory`, and return the published entries.

    All files are copied to hidden temporary names before any is renamed, so TF Serving never sees a partial version.

    Args:
        staging_directory: Contains the verified files.
        output_directory: The export directory.
        entries: The entry of each verified file, by its name in `staging_directory`.
        metadata: The exported model's metadata, for the model card.
        run: The run that trained the model, if it is known, for the model card.
    """
    check_overwrites(output_directory, entries)
    previous_record = _read_record(output_directory)

    target_names = {}  # maps a path in `staging_directory` to its path in `output_directory`
    published_entries: FileEntries = {}
    for name, entry in entries.items():
        if (staging_directory / name).is_dir():  # a directory is added as a new version
            target_names[name] = f"{name}/{_find_next_version(output_directory / name)}"
            published_entries[target_names[name]] = entry
        else:
            target_names[name] = name
            published_entries[name] = {**entry, "digest": compute_short_digest(staging_directory / name)}
    retained_entries = {
        name: entry
        for name, entry in previous_record["files"].items()
        if name not in published_entries and (output_directory / name).exists()
    }
    all_entries = retained_entries | published_entries

    auxiliary_directory = staging_directory / AUXILIARY_DIRECTORY_NAME
    _stage_auxiliary_files(auxiliary_directory, all_entries, metadata, run)
    previous_digests = previous_record["companions"]
    auxiliary_digests = _select_auxiliary_files(auxiliary_directory, output_directory, previous_digests)
    target_names |= {f"{AUXILIARY_DIRECTORY_NAME}/{name}": name for name in auxiliary_digests}

    record = ExportRecord(
        format_version=FORMAT_VERSION, files=all_entries, companions=previous_digests | auxiliary_digests
    )
    with ExitStack() as pending_renames:
        output_directory.mkdir(parents=True, exist_ok=True)
        temporary_record_path = pending_renames.enter_context(write_atomically(output_directory / "export.json"))
        write_json(temporary_record_path, record)
        for staged_name, target_name in target_names.items():
            target_path = output_directory / target_name
            target_path.parent.mkdir(exist_ok=True)
            temporary_path = pending_renames.enter_context(write_atomically(target_path))
            _copy_recursively(staging_directory / staged_name, temporary_path)
    _log_stale_files(output_directory, all_entries, metadata)
    return published_entries


def _read_record(output_directory: Path) -> ExportRecord:
    return read_export_record(output_directory) or ExportRecord(format_version=FORMAT_VERSION, files={}, companions={})


def _is_unchanged(path: Path, entry: ExportedFile | None) -> bool:
    return entry is not None and entry.get("digest") == compute_short_digest(path)


def _find_next_version(model_directory: Path) -> int:
    versions = [int(path.name) for path in model_directory.glob("*") if path.name.isdecimal()]
    return max(versions, default=0) + 1


def _log_stale_files(output_directory: Path, entries: FileEntries, metadata: ModelMetadata) -> None:
    """Log the names in `entries` that are not the model of `metadata`."""
    # TF Serving loads the newest version of a directory, so its earlier versions are not reported.
    newest_entries = {name.split("/")[0]: (name, entry) for name, entry in entries.items()}
    stale_names = [name for name, entry in newest_entries.values() if not is_same_model(entry, metadata)]
    if stale_names:
        log_message(
            f"Note: {', '.join(stale_names)} in {output_directory} came from another model, and were left unchanged."
        )


def _stage_auxiliary_files(directory: Path, entries: FileEntries, metadata: ModelMetadata, run: Run | None) -> None:
    """Write to `directory` the clients and configs of every format in `entries`, and the model card."""
    suffixes = {Path(name).suffix or None for name in entries}
    file_names = {
        name
        for export_format in EXPORT_FORMATS.values()
        if export_format.suffix in suffixes
        for name in export_format.auxiliary_files
    }
    directory.mkdir(exist_ok=True)
    for name in file_names:
        shutil.copyfile(_find_auxiliary_file(name), directory / name)
    write_text(directory / "MODEL_CARD.md", format_model_card(metadata, entries, run))


def _find_auxiliary_file(name: str) -> Path:
    """Return the path of the auxiliary file called `name`.

    `image_rule.py` is the package's module. The others are in the repository's `export` directory, which a wheel
    contains as `templates`.
    """
    directories = (PACKAGE_DIRECTORY / "images", PACKAGE_DIRECTORY / "templates", PACKAGE_DIRECTORY.parent / "export")
    return next(directory / name for directory in directories if (directory / name).is_file())


def _select_auxiliary_files(
    auxiliary_directory: Path, output_directory: Path, previous_digests: dict[str, str]
) -> dict[str, str]:
    """Return the digest of each file in `auxiliary_directory` that may be written to `output_directory`, by name.

    A file that the user created or edited there, such as a Dockerfile or a client, is never overwritten. Such a file
    matches neither the new digest nor its entry in `previous_digests`.
    """
    digests = {path.name: compute_short_digest(path) for path in sorted(auxiliary_directory.glob("*"))}
    user_file_names = [
        name
        for name, digest in digests.items()
        if (output_directory / name).exists()
        and compute_short_digest(output_directory / name) not in (digest, previous_digests.get(name))
    ]
    if user_file_names:
        log_message(
            f"Note: {', '.join(user_file_names)} in {output_directory} are not from `nin export` or were edited, "
            "and were left unchanged."
        )
    return {name: digest for name, digest in digests.items() if name not in user_file_names}


def _copy_recursively(source_path: Path, target_path: Path) -> None:
    """Copy a file or directory. Unlike `shutil.copytree`, this stops at the first error and raises it."""
    if source_path.is_dir():
        target_path.mkdir()
        for child_path in source_path.iterdir():
            _copy_recursively(child_path, target_path / child_path.name)
    else:
        shutil.copyfile(source_path, target_path)
