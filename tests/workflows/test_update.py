import shutil
from unittest.mock import ANY

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from nin_keras import NINError, Run, evaluate, load, train, update
from nin_keras.cli.main import main
from nin_keras.data.corrections import apply_corrections
from nin_keras.data.feature_set import FeatureSet
from nin_keras.utils.csv_files import write_csv
from tests.helpers import CLASS_NAMES, make_square_images, read_csv, write_image_directory

X, Y = make_square_images(150)
GRAY_IMAGES = X[Y == 2][..., [0, 0, 0]]


def train_on_backbone(data, run_directory, **settings):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Conv2D(32, 1, activation="relu")]
    backbone = keras.Sequential([keras.Input((16, 16, 3)), *layers])
    return train(data, run_directory, backbone=backbone, verbose=False, **{"epochs": 0, "report": False, **settings})


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run whose images are deleted. Six blue images were labeled green."""
    directory = tmp_path_factory.mktemp("parent")
    labels = np.where((Y == 0) & (np.arange(150) < 18), 1, Y)
    write_image_directory(directory / "photos", X, labels)
    run = train_on_backbone(directory / "photos", directory / "run", epochs=1, flip=True, report=True)
    (directory / "photos").rename(directory / "moved")
    return run


def read_labels(feature_set):
    return dict(zip(feature_set.names, np.array(feature_set.class_names)[feature_set.labels], strict=True))


def test_run_stores_embedding_and_label_of_each_image(parent):
    feature_set = FeatureSet.open(parent)
    images = np.stack([Image.open(parent.path.parent / "moved" / name) for name in feature_set.names])
    assert_allclose(feature_set.features[:, 0], load(parent).embed(images), rtol=0.02, atol=0.02)
    assert all(name.startswith(label) for name, label in read_labels(feature_set).items())
    assert feature_set.splits.sizes == parent.record["data"]["split"]


def test_update_adds_class_without_old_images_and_keeps_split_and_class_order(parent, tmp_path, capsys):
    parent_files = {path: path.read_bytes() for path in parent.path.rglob("*.*")}
    write_image_directory(tmp_path / "new", GRAY_IMAGES[:5], [0] * 5, ["ash"])
    assert main(["update", str(parent.path), str(tmp_path / "new"), "--out", str(tmp_path / "v2")]) == 0
    assert "ash: none -> 3" in capsys.readouterr().out
    assert parent_files == {path: path.read_bytes() for path in parent.path.rglob("*.*")}
    run = Run.open(tmp_path / "v2")
    classifier, (x, y) = load(run), make_square_images(60, seed=1)
    assert classifier.class_names == [*CLASS_NAMES, "ash"]
    assert set(classifier.labels(GRAY_IMAGES[5:])) == {"ash"} and np.mean(classifier.unfamiliarity(x) > 1) < 0.2
    assert classifier.labels(x) == np.array(CLASS_NAMES)[y].tolist()
    assert run.read_split_hashes()["validation"] == parent.read_split_hashes()["validation"]

    evaluation = evaluate(run, parent.path.parent / "moved", compare_to=parent)
    expected = {**run.record["updates"][-1]["comparison"], "interval": ANY}
    assert evaluation["comparison"] == expected and evaluation["accuracy"] == run.accuracy
    assert evaluate(run, tmp_path / "new")["held_out"] is False


def test_update_applies_edited_suspects_and_later_directory_keeps_them(parent, tmp_path):
    suspects = read_csv(parent.path / "suspects.csv")
    assert suspects and all((row["label"], row["likelier"]) == ("green", "blue") for row in suspects)
    write_csv(tmp_path / "fixed.csv", [{**row, "label": "blue"} for row in suspects], list(suspects[0]))
    second = update(parent, out=tmp_path / "v2", corrections=tmp_path / "fixed.csv", verbose=False)
    assert second.record["updates"][-1]["corrected_labels"] == len(suspects)
    assert load(second).predict(X[:1])[0, 0] > load(parent).predict(X[:1])[0, 0]

    # The whole directory again, with 20 new images, one moved file, and a re-saved copy of a held-out image.
    directory = shutil.copytree(parent.path.parent / "moved", tmp_path / "photos")
    write_image_directory(directory, GRAY_IMAGES[:20], [0] * 20, ["ash"])
    (directory / "red/2.png").rename(directory / "blue/2.png")
    feature_set = FeatureSet.open(second)
    held_out_name = feature_set.names[feature_set.splits["validation"][-1]]
    Image.open(directory / held_out_name).save(directory / held_out_name.replace(".png", ".bmp"))
    third = update(second, directory, tmp_path / "v3", verbose=False)
    changes, labels = third.record["updates"][-1], read_labels(FeatureSet.open(third))
    assert (changes["added_images"], changes["corrected_labels"], labels["red/2.png"]) == (20, 1, "blue")
    assert all(labels[row["name"]] == "blue" for row in suspects)
    assert third.scores["per_class"]["ash"]["count"] == 4 and len(third.record["updates"]) == 2


@pytest.mark.parametrize(
    "content",
    [
        b"name,label\nred/2.png,blue\n",
        "\ufeffName;Label;likelier\r\nred\\2.png; Blue ;green\r\n;;\r\n".encode(),
        "path\tlabel\nphotos/red/2.png\tblue\n".encode("utf-16"),
        b"sep=,\nChecked labels,\nname,label\nred/2.png,blue",
        b"name,likelier,doubt\n2.png,blue,0.9",
    ],
)
def test_apply_corrections_reads_table_as_spreadsheets_save_it(content, parent, tmp_path):
    (tmp_path / "fixed.csv").write_bytes(content)
    feature_set = FeatureSet.open(parent)
    corrected = apply_corrections(feature_set, tmp_path / "fixed.csv")
    assert read_labels(corrected) == {**read_labels(feature_set), "red/2.png": "blue"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label,likelier\nred/2.png,red,blue", "changes no label"),
        ("name,label\nred/2.png,bleu", "Line 2 .*'bleu'"),
        ("name,label\nblue/2.png,blue", "matches 0 images"),
        ("name,label\nred/2.png,", "has 0 labels"),
        ("name,label\nred/2.png,red;blue", "has 2 labels"),
        ("name,label\nred/2.png,blue\nred/2.png,green", "Line 3 .* second label"),
        ("name,class\nred/2.png,blue", "no column `label`"),
        ("name,label\n", "no corrections"),
    ],
)
def test_apply_corrections_rejects_ambiguous_table(text, message, parent, tmp_path):
    (tmp_path / "fixed.csv").write_text(text)
    with pytest.raises(NINError, match=message):
        apply_corrections(FeatureSet.open(parent), tmp_path / "fixed.csv")


def test_update_raises_and_writes_nothing_if_it_cannot_apply(parent, run, tmp_path):
    moved_directory = parent.path.parent / "moved"
    for arguments, message in [
        ((parent, None, tmp_path / "out"), "nothing to update"),
        ((parent, moved_directory, tmp_path / "out"), "has all these images"),
        ((parent, {"x_train": X[18:], "y_train": Y[18:]}, tmp_path / "out"), "has all these images"),
        ((run, moved_directory, tmp_path / "out"), "on a backbone"),
        ((parent, moved_directory, parent.path), "not an empty directory"),
    ]:
        with pytest.raises(NINError, match=message):
            update(*arguments, verbose=False)
    assert not (tmp_path / "out").exists()


def test_update_adds_label_to_stored_images_and_keeps_their_other_labels(image_directory, tmp_path):
    first = train_on_backbone(image_directory, tmp_path / "v1", multi_label=True)
    shutil.copytree(image_directory / "red", tmp_path / "tags/warm")
    feature_set = FeatureSet.open(update(first, tmp_path / "tags", tmp_path / "v2", verbose=False))
    assert feature_set.labels.sum(axis=0).tolist() == [40] * 4
    assert np.array_equal(feature_set.labels[:, 2], feature_set.labels[:, 3])


def test_update_keeps_named_groups_in_one_split(tmp_path):
    def write_patients(directory, sample_indices):
        for index in sample_indices:
            (directory / CLASS_NAMES[Y[index]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(X[index]).save(
                directory / CLASS_NAMES[Y[index]] / f"p{index % (15 if index < 90 else 30)}_{index}.png"
            )
        return directory

    first = train_on_backbone(write_patients(tmp_path / "old", range(90)), tmp_path / "v1", group_pattern=r"p\d+")
    second = update(first, write_patients(tmp_path / "new", range(90, 150)), tmp_path / "v2", verbose=False)
    feature_set = FeatureSet.open(second)
    training_patients, validation_patients = (
        {feature_set.names[index].split("_")[0] for index in feature_set.splits[split]}
        for split in ("train", "validation")
    )
    assert training_patients.isdisjoint(validation_patients) and second.record["updates"][-1]["added_images"] == 54
    with pytest.raises(NINError, match="named groups"):
        update(first, (X[90:], Y[90:]), tmp_path / "v3", verbose=False)


def test_update_skips_copies_of_few_test_images_scores_new_class_and_refits_target_recall(tmp_path):
    for index in range(72):
        directory = tmp_path / "old" / ("test" if index < 8 else "train") / CLASS_NAMES[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        texture = np.random.default_rng(index).integers(0, 256, (16, 16, 3), "uint8")
        Image.fromarray(texture).resize((200, 160)).save(directory / f"{index}.jpg", quality=95)
    first = train_on_backbone(tmp_path / "old", tmp_path / "v1", target_recall={"blue": 0.8})
    write_image_directory(tmp_path / "new", GRAY_IMAGES[:20], [0] * 20, ["ash"])
    for path in (tmp_path / "old/test").glob("*/*"):
        (tmp_path / "new" / path.parent.name).mkdir(exist_ok=True)
        Image.open(path).save(tmp_path / "new" / path.parent.name / path.name, quality=80)
    second = update(first, tmp_path / "new", tmp_path / "v2", target_recall={"ash": 0.9}, verbose=False)
    assert second.record["updates"][-1]["added_images"] == 20 and second.scores["per_class"]["ash"]["count"] == 4
    assert load(second).facts["operating_point"]["target_recall"] == {"ash": 0.9}
