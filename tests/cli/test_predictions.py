"""`nin predict --csv` and `--sort-into`."""

import hashlib
import json
import ntpath
import shutil
import sys
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from nin_keras import Run, build_mpnin, evaluate, load
from nin_keras.cli.main import main
from nin_keras.runs.directory import BUNDLED_WEIGHTS_DIRECTORY
from nin_keras.utils.console import quote_argument
from nin_keras.workflows.predict import write_predictions_csv
from nin_keras.workflows.sorting import NO_LABEL_DIRECTORY, OOD_DIRECTORY, ImageSorter, build_directory_names
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, make_square_images, read_csv, run_python


@settings(derandomize=True, max_examples=150, database=None)
@given(st.lists(st.text("aA./\\_% :\0é", max_size=4), min_size=1, unique=True))
@example(["..", "/etc", "C:", "con", "NUL.txt", OOD_DIRECTORY, "é" * 200, "é" * 201, "a/b", "a%2Fb"])
def test_build_directory_names_returns_unique_safe_path_components(class_names):
    directory_names = [*build_directory_names(class_names).values(), OOD_DIRECTORY, NO_LABEL_DIRECTORY]
    assert len({name.casefold() for name in directory_names}) == len(directory_names)
    for path in map(PureWindowsPath, directory_names):
        assert path.parts == (path.name,) and path.name.strip(". \0") == path.name
        assert not ntpath.isreserved(path) and len(path.name.encode()) < 256


def test_predict_sorts_copies_without_overwriting_files(run, image_directory, tmp_path, capsys):
    red_paths = sorted(image_directory.glob("red/*"))
    red_paths = [red_paths[index] for index in np.argsort(load(run).unfamiliarity(red_paths))[:3]]
    for directory_name, image_path in zip(("in/a", "in/b", "out/red"), red_paths, strict=True):
        (tmp_path / directory_name).mkdir(parents=True)
        shutil.copy(image_path, tmp_path / directory_name / "x.png")
    Image.new("RGB", (40, 30), "white").save(tmp_path / "in/white.jpg")
    command = ["predict", str(run.path), str(tmp_path / "in"), "--sort-into", str(tmp_path / "out"), "--json"]
    for _ in range(2):
        assert main([*command, "--csv", str(tmp_path / "predictions.csv")]) == 0
        assert [prediction["unfamiliar"] for prediction in json.loads(capsys.readouterr().out)] == [False, False, True]
    copies = {path.relative_to(tmp_path / "out").as_posix(): path.read_bytes() for path in tmp_path.glob("out/*/*")}
    source_paths = [red_paths[2], red_paths[0], red_paths[1], tmp_path / "in/white.jpg"]
    hashed_names = [f"red/x-{hashlib.sha256(path.read_bytes()).hexdigest()[:6]}.png" for path in red_paths[:2]]
    expected_names = ["red/x.png", *hashed_names, "_unfamiliar/white.jpg"]
    assert copies == dict(zip(expected_names, map(Path.read_bytes, source_paths), strict=True))
    assert [row["unfamiliar"] for row in read_csv(tmp_path / "predictions.csv")] == ["False", "False", "True"]

    (tmp_path / "labels.csv").write_text("file,label\n")
    assert main([*command, "--csv", str(tmp_path / "labels.csv")]) == 1
    assert "would be overwritten" in capsys.readouterr().err
    assert (tmp_path / "labels.csv").read_text() == "file,label\n"


def test_write_predictions_csv_escapes_spreadsheet_formulas(tmp_path):
    prediction = {"path": "@x.png", "label": "=1+1", "scores": {"=1+1": 0.75, "path": 0.25}}
    prediction |= {"unfamiliar": None, "unfamiliarity": None}
    write_predictions_csv(tmp_path / "a.csv", [prediction], ["=1+1", "path"])
    (row,) = read_csv(tmp_path / "a.csv")
    assert list(row.values()) == ["'@x.png", "'=1+1", "0.75", "", "", "0.75", "0.25"] and "p(=1+1)" in row


def test_predict_logs_note_for_model_without_ood_score(image_directory, tmp_path, capsys):
    build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, class_names=CLASS_NAMES).save(tmp_path / "custom.keras")
    assert main(["predict", str(tmp_path / "custom.keras"), str(image_directory / "red/2.png"), "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)[0]["unfamiliar"] is None and "no unfamiliarity score" in stderr


def test_bundled_weights_have_calibration_ood_score_and_training_record(tmp_path, capsys):
    Image.new("RGB", (32, 32)).save(tmp_path / "blank.png")
    assert main(["predict", "tiny-cifar10", str(tmp_path / "blank.png"), "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)[0]["unfamiliar"] and "Note" not in stderr
    data = {"x_test": make_square_images(9)[0], "y_test": [0] * 9, "class_names": ["cat"]}
    assert evaluate("tiny-cifar10", data)["held_out"]
    run = Run.open(BUNDLED_WEIGHTS_DIRECTORY / "tiny-cifar10")
    assert run.record["weights"] == load("tiny-cifar10").facts["weights"] and run.scores["calibration_error"] < 0.02


def test_predict_keeps_edited_table_as_backup(run, image_directory, tmp_path):
    arguments = ["predict", str(run.path), str(image_directory / "red/2.png"), "--csv", str(tmp_path / "out.csv")]
    assert main(arguments) == 0
    edited_text = (tmp_path / "out.csv").read_text().replace(",", ";").replace("\n", ";checked\n")
    (tmp_path / "out.csv").write_text(edited_text, encoding="utf-8-sig")
    assert main(arguments) == 0 and (tmp_path / "out.backup-1.csv").read_text(encoding="utf-8-sig") == edited_text


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_sort_image_leaves_no_truncated_file_after_sigkill(image_directory, tmp_path):
    script = """import os, shutil, sys
from pathlib import Path
from nin_keras.workflows.sorting import ImageSorter
def copy_prefix_and_kill_process(source, target):
    target.write_bytes(source.read_bytes()[:50])
    os.kill(os.getpid(), 9)
shutil.copy2 = copy_prefix_and_kill_process
ImageSorter(Path(sys.argv[1]), ["red"]).sort_image({"path": sys.argv[2], "label": "red", "unfamiliar": False})"""
    image_path = image_directory / "red/2.png"
    assert run_python("-c", script, tmp_path, image_path, check=False).returncode == -9
    assert not (tmp_path / "red/2.png").exists()
    ImageSorter(tmp_path, ["red"]).sort_image({"path": str(image_path), "label": "red", "unfamiliar": False})
    assert {path.name: path.read_bytes() for path in (tmp_path / "red").iterdir()} == {"2.png": image_path.read_bytes()}


def test_predict_expands_glob_pattern(run, image_directory, tmp_path, capsys):
    directory = shutil.copytree(image_directory / "red", tmp_path / "images [1]")
    assert main(["predict", str(run.path), str(directory / "1?.png"), "--json"]) == 0
    predictions = json.loads(capsys.readouterr().out)
    assert [Path(prediction["path"]).name for prediction in predictions] == ["11.png", "14.png", "17.png"]


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("linux", ["'my images'", "'C:\\data'", "'a&b'"]), ("win32", ['"my images"', "C:\\data", '"a&b"'])],
)
def test_quote_argument_uses_shell_syntax_of_platform(platform, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert [quote_argument(argument) for argument in ("my images", "C:\\data", "a&b")] == expected
