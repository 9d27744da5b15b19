"""Directory trees and tables for the tests of the data readers."""

import json
import shlex

import pytest

from nin_keras import NINError, inspect
from nin_keras.cli.main import main
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest

PETS = {f"{index}.png": ("cat", "dog")[index % 2] for index in range(8)}


def write_files(root, files):
    """Write `files` under `root`: a dict of contents by name, or names, each of which is also its file's content.

    Building a manifest decodes no image, so an image file may contain any bytes.
    """
    contents = files if isinstance(files, dict) else {name: name for name in files}
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def format_table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def read_labels(source, **options):
    """Return the class name of each sample by file name, or the list of its class names for multi-label data."""
    manifest = build_manifest(source, LabelOptions(**options))
    labels_by_file = {}
    for file, label in zip(manifest.names, manifest.labels, strict=True):
        class_names = [manifest.class_names[index] for index in manifest.task.list_classes(label)]
        labels_by_file[file] = class_names if manifest.task.multi_label else class_names[0]
    return labels_by_file


def inspect_suggested_commands(source, capsys, **options):
    """Return the error message for `source`, and the `nin inspect` summary of each command that it suggests."""
    with pytest.raises(NINError) as error:
        inspect(source, **options)
    summaries = []
    for command in str(error.value).split("`")[1::2]:
        assert main(["inspect", *shlex.split(command)[2:], "--json"]) == 0, capsys.readouterr().err
        summaries.append(json.loads(capsys.readouterr().out))
    return str(error.value), summaries
