"""Images that a model or one of its ancestors was trained on are never reported as held out."""

import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from nin_keras import build_mpnin, evaluate, train
from nin_keras.config.settings import normalize_overrides
from nin_keras.data.sources import build_manifest, load_data
from nin_keras.data.training_record import ImageHashes, TrainingRecord
from nin_keras.workflows.plan import create_plan
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, make_square_images, randomize_weights, write_image_directory

SETTINGS = {"epochs": 1, "report": False, "verbose": False}


def get_validation_names(directory, **settings):
    overrides = normalize_overrides({"validation_fraction": 0.5, **settings})
    dataset = create_plan(build_manifest(directory), overrides).dataset
    return {dataset.names[index] for index in dataset.splits["validation"]}


@pytest.fixture
def edited_directory(image_directory, tmp_path):
    """The run's images, each with a caption added."""
    directory, caption = shutil.copytree(image_directory, tmp_path / "edited"), PngImagePlugin.PngInfo()
    caption.add_text("Description", "checked")
    for path in directory.rglob("*.png"):
        Image.open(path).copy().save(path, pnginfo=caption)
    return directory


@pytest.mark.parametrize(("role", "image_size"), [("init", None), ("init", 24), ("teacher", None)])
def test_create_plan_excludes_training_images_of_copied_model_from_validation(
    run, image_directory, edited_directory, tmp_path, role, image_size
):
    options = {role: shutil.copy(run.path / "model.keras", tmp_path / "best.keras"), "image_size": image_size}
    expected = get_validation_names(image_directory, validation_fraction=0.2)
    assert get_validation_names(image_directory, **options) == expected
    assert get_validation_names(edited_directory, **options) == expected


def test_record_includes_ancestors_after_they_are_deleted(run, image_directory, edited_directory, tmp_path):
    parent = shutil.copy(run.path / "model.keras", tmp_path / "parent.keras")
    new_directory = write_image_directory(tmp_path / "new", *make_square_images(30, 24, seed=3))
    train(new_directory, tmp_path / "child", init=parent, image_size=24, until_epoch=1, **SETTINGS)
    parent.unlink()
    child = train(new_directory, tmp_path / "child", resume=True, **SETTINGS)
    model = shutil.copy(child.path / "model.keras", tmp_path / "child.keras")
    expected = get_validation_names(image_directory, validation_fraction=0.2)
    assert get_validation_names(edited_directory, init=model) == expected
    assert evaluate(model, edited_directory)["held_out"] is False
    assert evaluate(model, make_square_images(9, seed=8))["held_out"] is True


def test_held_out_is_unknown_after_init_without_record(image_directory, tmp_path, capsys):
    model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, class_names=CLASS_NAMES)
    randomize_weights(model).save(tmp_path / "custom.keras")
    run = train(image_directory, tmp_path / "run", init=tmp_path / "custom.keras", **SETTINGS)
    assert "custom.keras does not record all the images" in capsys.readouterr().err
    assert evaluate(run)["held_out"] is None


@pytest.mark.parametrize("max_compared_pairs", [10**9, 0], ids=["all pairs", "blocks"])
def test_record_matches_edited_copies_of_absent_training_images(max_compared_pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("nin_keras.data.copies.MAX_COMPARED_PAIRS", max_compared_pairs)
    generator = np.random.default_rng(0)
    for index in range(60):
        image = Image.fromarray(generator.integers(0, 255, (16, 16, 3), "uint8")).resize((96, 96))
        for directory in ("original", "edited"):
            (tmp_path / directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        if index < 40:
            image.save(tmp_path / "original" / "ab"[index % 2] / f"{index}.png")
        image.transpose(index % 7).resize((80, 80)).save(tmp_path / "edited" / "ab"[index % 2] / f"{index}.jpg")
    original, edited = load_data(tmp_path / "original"), load_data(tmp_path / "edited")
    record = TrainingRecord((ImageHashes.from_dataset(original, original.splits["train"]),))
    is_match = TrainingRecord.deserialize(record.serialize()).match_samples(edited)
    assert is_match.tolist() == [int(name[2:-4]) < 40 for name in edited.names]
