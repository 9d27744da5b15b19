import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nin_keras import train
from nin_keras.cli.main import main
from tests.helpers import (
    CLASS_NAMES,
    are_weights_equal,
    load_weights,
    make_square_images,
    run_python,
    write_image_directory,
)

SUMMARY_END = " 2,000\n"  # `nin train` first prints the sample dataset's summary, ending in its test split size


def test_help_imports_neither_numpy_nor_keras():
    result = run_python("-X", "importtime", "-m", "nin_keras", "--help")
    assert "compare" in result.stdout and "numpy" not in result.stderr and " keras" not in result.stderr


@pytest.mark.slow
def test_train_resumes_with_same_weights_after_sigkill(image_directory, tmp_path):
    data_directory = shutil.copytree(image_directory, tmp_path / "images")
    (data_directory / "red" / "empty.jpg").touch()
    options = ["train", str(data_directory), "--width", "0.125", "--epochs", "2", "--pretrain-epochs", "2"]
    command = [sys.executable, "-m", "nin_keras", *options]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        lines = []
        for line in process.stderr:
            lines.append(line)
            if line.startswith("pre-train 3/4 block_3, epoch 1"):
                process.kill()
    assert lines[0] == f"Data: {data_directory}\n" and lines[8].startswith("Device: CPU")
    assert lines[9].startswith("Images: 96 train, 24 validation")
    assert lines[10] == "Skipped red/empty.jpg: it is empty.\n"
    assert all("val_accuracy" in line for line in lines if line.startswith("pre-train"))
    result = run_python("-m", "nin_keras", *options, "--resume", cwd=tmp_path)
    assert result.stdout.startswith("validation accuracy") and "block_2" not in result.stderr
    (run_directory,) = (tmp_path / "runs").iterdir()
    settings = {"width": 0.125, "epochs": 2, "pretrain_epochs": 2, "verbose": False}
    uninterrupted_run = train(data_directory, tmp_path / "uninterrupted", **settings)
    assert are_weights_equal(load_weights(run_directory), load_weights(uninterrupted_run))


@pytest.mark.slow
def test_train_and_explain_run_on_jax_without_tensorflow(image_directory, tmp_path):
    script = f"""import sys
sys.modules["tensorflow"] = None
from nin_keras.cli.main import main
options = ["--out", "run", "--width", "0.125", "--epochs", "1", "--pretrain-epochs", "0"]
assert main(["train", "{image_directory}", *options]) == 0
assert main(["explain", "run", "{image_directory}/red/2.png"]) == 0"""
    assert "(jax," in run_python("-c", script, cwd=tmp_path, KERAS_BACKEND="jax").stderr
    assert (tmp_path / "heatmaps" / "2.heatmap.png").is_file()


def test_evaluate_prints_held_out_scores_as_json_or_table(run, capsys):
    assert main(["evaluate", str(run.path), "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["accuracy"] == run.accuracy and list(json.loads(stdout)["per_class"]) == CLASS_NAMES
    assert "held-out validation split" in stderr
    assert main(["evaluate", str(run.path)]) == 0 and "precision" in capsys.readouterr().out


def test_predict_labels_readable_files_and_reports_unreadable_files(run, image_directory, tmp_path, capsys):
    data_directory = shutil.copytree(image_directory / "red", tmp_path / "images")
    (data_directory / "empty.jpg").touch()
    assert main(["predict", str(run.path), str(data_directory), "--json"]) == 1
    stdout, stderr = capsys.readouterr()
    predictions = json.loads(stdout)
    assert len(predictions) == 40
    assert predictions[0]["path"] == str(data_directory / "2.png") and predictions[0]["label"] == "red"
    assert sum(predictions[0]["scores"].values()) == pytest.approx(1) and "empty.jpg: it is empty" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train ./missing", "no file or directory"),
        ("train --preset huge", "Unknown preset 'huge'"),
        ("train --epochs 0", "at least 1"),
        ("train --processes 2", "together"),
        ("predict missing .", "no files"),
        ("evaluate missing", "No model at missing"),
        ("export missing", "No model at missing"),
        ("compare nothing", "Unknown study"),
    ],
)
def test_main_prints_one_error_line_and_writes_nothing_for_invalid_arguments(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    stdout, stderr = capsys.readouterr()
    error_line = stderr.rpartition(SUMMARY_END)[2]
    assert not stdout and error_line.count("\n") == 1 and message in error_line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", ["--image-size 2048", "--width 99", "--model alexnet --image-size 2048"])
@pytest.mark.slow
def test_train_rejects_network_that_exceeds_memory_limit(options, tmp_path):
    script = f"""import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
from nin_keras.cli.main import main
sys.exit(main("train {options}".split()))"""
    result = run_python("-c", script, cwd=tmp_path, check=False)
    error_line = result.stderr.rpartition(SUMMARY_END)[2]
    assert result.returncode == 1 and error_line.count("\n") == 1 and "GB of memory" in error_line


def test_commands_report_chance_accuracy_and_escape_control_characters(tmp_path, capsys):
    data_directory = write_image_directory(
        tmp_path / "images", make_square_images(60)[0], np.arange(60) // 50, ["a\nb", "\x1b[2Jc"]
    )
    (data_directory / "a\nb" / "\x1b]0;title\a.png").touch()
    options = ["--learning-rate", "0", "--epochs", "1", "--width", "0.125", "--pretrain-epochs", "0"]
    assert main(["train", str(data_directory), "--out", str(tmp_path / "run"), *options]) == 0
    stdout, stderr = capsys.readouterr()
    assert "chance" in stdout and "largest class gives 83.33%" in stdout
    assert "Skipped a\\nb/\\x1b]0;title\\x07.png" in stderr
    main(["predict", str(tmp_path / "run"), str(data_directory)])
    main(["evaluate", str(tmp_path / "run")])
    stdout, stderr = capsys.readouterr()
    assert stdout.count("\n") == 60 + 12 and "\x1b" not in stdout + stderr


@pytest.mark.parametrize(
    ("command", "output_file"),
    [
        ("export {run} --format onnx --out out", "model.onnx"),
        ("explain {run} {data}/red/2.png --all-classes --out out", "2.classes.png"),
        ("tune {data} --model cnn --depth 2 --trials 1 {options}", "best/model.keras"),
        ("compare dropout {data} --seeds 1 {options}", "results.png"),
    ],
)
def test_command_prints_result_and_writes_output_file(
    command, output_file, run, image_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    options = "--epochs 1 --width 0.125 --pretrain-epochs 0 --out out"
    assert main(command.format(run=run.path, data=image_directory, options=options).split()) == 0
    assert capsys.readouterr().out and (tmp_path / "out" / output_file).is_file()
