"""Repeated exports into one directory, which may contain the user's files."""

import shutil

import pytest

from nin_keras import NINError, export
from nin_keras.cli.main import main
from nin_keras.exporters.publishing import check_overwrites
from nin_keras.runs.directory import read_export_record


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert main(["export", str(run.path), "--format", "savedmodel", "--format", "tflite", "--out", str(directory)]) == 0
    return directory


def test_export_command_writes_each_format_when_option_is_repeated(export_directory):
    assert set(read_export_record(export_directory)["files"]) == {"savedmodel/1", "model.tflite", "model_maps.tflite"}


def test_model_card_lists_earlier_files_by_model_after_repeated_export(run, export_directory, tmp_path, capsys):
    directory = shutil.copytree(export_directory, tmp_path / "export")
    export(run, directory, "onnx")
    card = (directory / "MODEL_CARD.md").read_text()
    assert all(f"`{name}`" in card for name in ("savedmodel/1", "model.tflite", "model.onnx"))
    assert "tflite_client.py model_maps.tflite" in card and "docker run" in card and "other models" not in card
    assert "another model" not in capsys.readouterr().err

    export("tiny-cifar10", directory, "onnx")
    current_model_section, other_models_section = (
        (directory / "MODEL_CARD.md").read_text().split("## Files of other models")
    )
    assert (
        "airplane" in current_model_section
        and "savedmodel" not in current_model_section
        and "docker run" not in other_models_section
    )
    assert (
        f"| `savedmodel/1` | {run.record['weights']} |" in other_models_section
        and "`model.tflite`" in other_models_section
    )
    assert "savedmodel/1, model.tflite, model_maps.tflite in" in capsys.readouterr().err


def test_export_rejects_overwriting_users_model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"from another tool")
    with pytest.raises(NINError, match=r"model\.onnx is not from `nin export`"):
        export("tiny-cifar10", tmp_path, "onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.onnx": b"from another tool"}


def test_check_overwrites_rejects_exported_file_that_changed_in_place(export_directory, tmp_path):
    directory = shutil.copytree(export_directory, tmp_path / "export")
    check_overwrites(directory, ["model.tflite"])
    (directory / "model.tflite").write_bytes((directory / "model.tflite").read_bytes()[::-1])
    with pytest.raises(NINError, match="has changed since"):
        check_overwrites(directory, ["model.tflite"])
