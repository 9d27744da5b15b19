import shutil

import pytest

from nin_keras import NINError, evaluate, export, image_batches, inspect, train
from nin_keras.cli.main import main
from tests.data.listing_helpers import PETS, format_table, write_files
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, make_square_images, run_python, write_image_directory

X, Y = make_square_images(30)


def test_inspect_reports_columns_counts_and_skipped_files(tmp_path, capsys):
    rows = [(file, label, "train" if file < "6" else "test", "rig A") for file, label in PETS.items()]
    write_files(write_files(tmp_path, [*PETS, "extra.png"]), {"labels.csv": format_table("file,label,split,rig", rows)})
    summary = inspect(tmp_path)
    assert (summary["task"], summary["label_source"], summary["class_names"]) == ("multiclass", "table", ["cat", "dog"])
    assert summary["split_sizes"] == {"train": 6, "test": 2}
    assert summary["class_counts"] == {"train": [3, 3], "test": [1, 1]}
    assert summary["skipped_files"] == {"extra.png": "no table gives it a label"}
    assert main(["inspect", str(tmp_path)]) == 0
    assert "files 'file'; labels 'label'; split 'split'; unused 'rig'" in capsys.readouterr().out


def test_inspect_imports_no_keras_and_opens_no_image(tmp_path):
    write_files(tmp_path, [f"{label}/{file}" for file, label in PETS.items()] + ["cat/0.jpg"])
    script = f"""import sys, PIL.Image, nin_keras
PIL.Image.open = None
print(nin_keras.inspect({str(tmp_path)!r})["split_sizes"], "keras" in sys.modules)"""
    assert run_python("-c", script).stdout.strip() == "{'train': 9} False"


def test_inspect_does_not_read_predictions_as_labels(run, tmp_path):
    input_directory = write_image_directory(tmp_path / "input", X, Y)
    output_arguments = ["--csv", str(input_directory / "labels.csv"), "--sort-into", str(input_directory / "sorted")]
    assert main(["predict", str(run.path), str(input_directory), *output_arguments]) == 0
    sorted_image = next(input_directory.glob("sorted/*/*.png"))
    sorted_image.rename(sorted_image.with_name("renamed.png"))
    summary = inspect(input_directory)
    assert (summary["class_names"], summary["split_sizes"], summary["tables"]) == (CLASS_NAMES, {"train": 30}, [])
    for source in (input_directory / "labels.csv", input_directory / "sorted"):
        with pytest.raises(NINError, match="a model's predictions"):
            inspect(source)


def test_inspect_skips_sorted_copies_in_data_directory(run, tmp_path):
    data = write_image_directory(tmp_path / "data/train", X, Y).parent
    input_directory = write_image_directory(tmp_path / "input", *make_square_images(3, seed=1), ["a", "b", "c"])
    assert main(["predict", str(run.path), str(input_directory), "--sort-into", str(data / "train")]) == 0
    assert inspect(data)["split_sizes"] == {"train": 30}


def test_entry_points_accept_data_options_and_run_ignores_later_tables(tmp_path, capsys):
    data = write_image_directory(tmp_path / "data", X, Y, ["a/blue", "a/green", "b/red"])
    run = train(data, tmp_path / "run", label_depth=2, report=False, **{**FAST_SETTINGS, "epochs": 8, "verbose": True})
    assert run.record["data"]["summary"] == inspect(data, label_depth=2)
    assert capsys.readouterr().err.startswith(f"Data: {data}\nTask: multiclass")
    assert image_batches(data, label_depth=2)[0].class_names == CLASS_NAMES
    copied_directory = shutil.copytree(data, tmp_path / "other")
    assert list(evaluate(run, copied_directory, label_depth=-1)["per_class"]) == CLASS_NAMES
    (data / "test.txt").write_text("a/blue/0.png\n")
    assert evaluate(run)["count"] == run.scores["count"] == 6
    assert train(out=run.path, resume=True, verbose=False).finished


@pytest.mark.slow
def test_export_accepts_data_options(run, tmp_path):
    data = write_image_directory(tmp_path / "data", *make_square_images(30, seed=1), ["a/blue", "a/green", "b/red"])
    files = export(run, tmp_path / "export", "onnx", data=data, label_depth=2)
    assert files["model.onnx"]["accuracy"] == evaluate(run, data, label_depth=2)["accuracy"]
