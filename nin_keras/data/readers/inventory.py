"""The files of one source, sorted into images, tables and those that are skipped."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nin_keras.data.manifest import AuditEntry, AuditKind
from nin_keras.data.options import LabelOptions
from nin_keras.data.readers.annotations import find_box_annotations, find_masks
from nin_keras.data.readers.archives import extract_archive
from nin_keras.data.readers.layouts import Layout
from nin_keras.data.readers.table_formats import TABLE_SUFFIXES
from nin_keras.data.readers.traversal import find_files, is_image
from nin_keras.errors import NINError

# A file with any other suffix, or none, is decoded by its content.
NON_IMAGE_SUFFIXES = (
    *TABLE_SUFFIXES,
    *(".md", ".rst", ".pdf", ".docx", ".html", ".yaml", ".yml", ".toml", ".cfg", ".log", ".names", ".mat", ".npy"),
    *(".py", ".pyc", ".ipynb", ".sh", ".zip", ".gz", ".pt", ".pth", ".h5", ".keras", ".onnx", ".tflite", ".cache"),
)


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """The files of one source, each as a path relative to `root`, or an absolute path if an option names one elsewhere.

    Args:
        source: The directory, zip or label file that the user passed.
        named_table: The table that is `source`, or that the option `labels` names.
        annotation_kinds: The kinds of masks and boxes that were skipped, for messages.
        audit: The skipped files. Later steps add to it.
    """

    source: Path
    root: Path
    options: LabelOptions
    images: list[str]
    table_files: list[str]
    named_table: str | None
    class_names_file: str | None
    empty_directories: list[str]
    annotation_kinds: list[str]
    layout: Layout
    audit: list[AuditEntry]

    def skip_files(self, files: Iterable[str], kind: AuditKind, reason: str) -> None:
        self.audit.extend(AuditEntry(kind, file, reason) for file in files)


def build_inventory(source: Path, options: LabelOptions) -> Inventory:
    is_zip = source.suffix.lower() == ".zip" and source.is_file()
    root = source.parent if source.is_file() else source
    if is_zip:
        root = extract_archive(source)
    listing = find_files(root)
    exclusion = _compile_exclusion(options.exclude)
    audit = [AuditEntry("ignored", file, "hidden, or written by the system or by nin") for file in listing.hidden_files]
    audit += [AuditEntry("ignored", file, "excluded") for file in listing.files if exclusion.match(f"/{file}")]
    files = [file for file in listing.files if not exclusion.match(f"/{file}")]
    box_formats = find_box_annotations(files)
    masks = find_masks(root, list(filter(is_image, files)))
    class_names_file = _locate_file(options.class_names, root)
    images, table_files = [], []
    for file in files:
        if file in masks:
            audit.append(AuditEntry("mask", file, "it is the mask of an image of the same name"))
        elif not file.lower().endswith(NON_IMAGE_SUFFIXES):
            images.append(file)
        elif file in box_formats:
            audit.append(AuditEntry("ignored", file, f"it is a {box_formats[file]} annotation"))
        elif file == class_names_file:
            continue
        elif file.lower().endswith(TABLE_SUFFIXES):
            table_files.append(file)
        else:
            audit.append(AuditEntry("ignored", file, "it is not an image"))
    annotation_kinds = [f"{name} annotations" for name in sorted(set(box_formats.values()))]
    return Inventory(
        source=source,
        root=root,
        options=options,
        images=images,
        table_files=table_files,
        named_table=source.name if source.is_file() and not is_zip else _locate_file(options.labels, root),
        class_names_file=class_names_file,
        empty_directories=[name for name in listing.empty_directories if not exclusion.match(f"/{name}")],
        annotation_kinds=[*annotation_kinds, "masks"] if masks else annotation_kinds,
        layout=Layout(images, files),
        audit=audit,
    )


def _compile_exclusion(patterns: Sequence[str]) -> re.Pattern[str]:
    """Return a regular expression for the paths that `patterns` exclude.

    Each pattern, as a glob or as literal text, may match any consecutive components of a path.
    """
    expressions = []
    for pattern in patterns:
        stripped_pattern = pattern.strip("/")
        for variant in (stripped_pattern, glob.escape(stripped_pattern)):
            expressions += [fnmatch.translate(f"*/{variant}"), fnmatch.translate(f"*/{variant}/*")]
    return re.compile("|".join(expressions) or "(?!)")


def _locate_file(name: str | None, root: Path) -> str | None:
    """Find the file `name` in the working directory, or else in `root`. The result is relative if it is in `root`."""
    if name is None:
        return None
    path = next((path.resolve() for path in (Path(name), root / name) if path.is_file()), None)
    if path is None:
        raise NINError(f"There is no file {name} in the working directory or in {root}.")
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
