import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from nin_keras import NINError, load
from nin_keras.data import cache
from nin_keras.data.sources import load_data
from nin_keras.data.splits import prepare_splits
from nin_keras.data.summary import summarize_audit
from nin_keras.workflows.explain import explain_files
from tests.helpers import CLASS_NAMES, make_smooth_image, make_square_images, write_image_directory

X, Y = make_square_images(30)


def get_labeled_images(dataset, split):
    """Return the set of `(pixel bytes, class name)` in `split`."""
    sample_indices = dataset.splits[split]
    images, labels = dataset.images.read(sample_indices), dataset.labels[sample_indices]
    return {(image.tobytes(), dataset.class_names[label]) for image, label in zip(images, labels, strict=True)}


def count_classes(dataset, split):
    return dataset.targets.count_classes(dataset.splits[split]).tolist()


def test_load_data_defaults_to_fashion_mnist_sample():
    dataset = load_data()
    assert dataset.images.shape == (28, 28, 1) and dataset.class_names[9] == "Ankle boot"
    assert count_classes(dataset, "train") == [600] * 10 and count_classes(dataset, "test") == [200] * 10


def test_load_data_uses_or_audits_every_file(tmp_path):
    write_image_directory(tmp_path, X, Y)
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", "red/notes.txt", "loose.png", "__MACOSX/red/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "red" / "loop").symlink_to(tmp_path / "red")
    (tmp_path / "red" / "dangling.jpg").symlink_to(tmp_path / "nothing")
    dataset = load_data(tmp_path)
    expected = {(image.tobytes(), CLASS_NAMES[label]) for image, label in zip(X, Y, strict=True)}
    assert get_labeled_images(dataset, "train") == expected
    unreadable = {entry.name for entry in dataset.audit if entry.kind == "unreadable"}
    assert unreadable == {"red/dangling.jpg", "loose.png"} and len(dataset.audit) == 7
    assert len(summarize_audit(dataset)) == 1 and summarize_audit(dataset)[0].startswith("Skipped red/dangling.jpg")


def test_load_data_matches_classes_by_name_across_splits(tmp_path):
    write_image_directory(tmp_path / "Train", X, Y, ["10", "2", "Café"])
    x, y = make_square_images(6, seed=1)
    write_image_directory(tmp_path / "VAL", x[y > 0], y[y > 0], ["10", "2", unicodedata.normalize("NFD", "café")])
    dataset = load_data(tmp_path)
    assert dataset.class_names == ["2", "10", "Café"]
    expected = {(x[index].tobytes(), ["", "2", "Café"][y[index]]) for index in np.flatnonzero(y)}
    assert get_labeled_images(dataset, "validation") == expected
    write_image_directory(tmp_path / "test", x, y)
    with pytest.raises(NINError, match="class 'blue' has no readable training image"):
        prepare_splits(load_data(tmp_path), 0)


def test_load_data_accepts_class_named_train(tmp_path):
    class_names = ["bus", "test", "train"]
    assert load_data(write_image_directory(tmp_path, X, Y, class_names)).class_names == class_names


def test_load_data_chooses_default_size_and_channel_count(tmp_path):
    for index, size in enumerate([(640, 480), (300, 500)]):
        (tmp_path / str(index)).mkdir()
        make_smooth_image(*size).convert("L").convert("RGB").save(tmp_path / str(index) / "a.png")
    assert load_data(tmp_path).images.shape == (128, 128, 1)
    make_smooth_image(640, 480).save(tmp_path / "0" / "b.png")
    assert load_data(tmp_path).images.shape == (128, 128, 3)


def test_prepare_splits_is_stratified_deterministic_and_keeps_duplicates_together(tmp_path):
    write_image_directory(tmp_path / "a", np.concatenate([X, X]), np.concatenate([Y, Y]))
    write_image_directory(tmp_path / "b", X[::-1], Y[::-1])
    duplicated, renamed = (prepare_splits(load_data(tmp_path / name), 0.2) for name in "ab")
    assert count_classes(duplicated, "validation") == [4, 4, 4]
    assert not get_labeled_images(duplicated, "train") & get_labeled_images(duplicated, "validation")
    assert get_labeled_images(duplicated, "validation") == get_labeled_images(renamed, "validation")


def test_prepare_splits_is_independent_of_image_size(image_directory):
    small, large = (prepare_splits(load_data(image_directory, (length, length)), 0.2) for length in (8, 24))
    assert small.splits["validation"].tolist() == large.splits["validation"].tolist()


def test_load_data_recognizes_split_names_with_affixes(tmp_path):
    write_image_directory(tmp_path / "seg_train", X, Y)
    write_image_directory(tmp_path / "Test set", *make_square_images(6, seed=1))
    dataset = load_data(tmp_path)
    assert dataset.class_names == CLASS_NAMES and list(dataset.splits.sizes.values()) == [30, 6]


@pytest.mark.parametrize(
    "names", [("trainset", "testset"), ("TrainingSet", "TestSet"), ("train_images", "eval_images"), ("TRAIN", "dev")]
)
def test_load_data_does_not_treat_split_directories_as_classes(tmp_path, names):
    write_image_directory(tmp_path / "nested" / names[0], X, Y)
    write_image_directory(tmp_path / "nested" / names[1], *make_square_images(6, seed=1))
    dataset = load_data(tmp_path / "nested")
    assert dataset.class_names == CLASS_NAMES and list(dataset.splits.sizes.values()) == [30, 6]
    write_image_directory(tmp_path / "flat", X, Y % 2, names)
    (tmp_path / "flat" / "src").mkdir()
    with pytest.raises(NINError, match="look like splits, but have no class directories"):
        load_data(tmp_path / "flat")


def test_load_data_ignores_nin_output_inside_data_directory(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE_DIR", str(tmp_path))
    before = load_data(write_image_directory(tmp_path, X, Y))
    for output_name in ("maps", "red", "blue/deeper"):
        list(explain_files(load(run), [tmp_path / "blue/0.png"], tmp_path / output_name, draw_all_classes=True))
    for name in ("runs/photos-1", "copied_run", "green/run"):
        shutil.copy(tmp_path / "blue/0.png", shutil.copytree(run.path, tmp_path / name))
    (tmp_path / "red/export.json").write_text('{"format_version": 1, "files": {"model.onnx": {}}}')
    (tmp_path / "red/model.onnx").touch()
    (tmp_path / "blue/run.json").write_text('{"of": "another program"}')
    after = load_data(tmp_path)
    assert after.compute_fingerprint() == before.compute_fingerprint()
    assert [entry.name for entry in after.audit if "by nin" not in entry.reason] == ["blue/run.json"]


def test_prepare_splits_removes_validation_duplicates_of_test_images():
    arrays = {"x_train": X[9:], "y_train": Y[9:], "x_valid": X[:9], "y_valid": Y[:9], "x_test": X[:3], "y_test": Y[:3]}
    assert list(prepare_splits(load_data(arrays), 0).splits.sizes.values()) == [21, 6, 3]


def test_prepare_splits_removes_training_duplicates_of_held_out_images():
    dataset = prepare_splits(load_data(((X, Y), (X[:3], np.array([0, 1, 1])))), 0)
    assert dataset.splits["train"].tolist() == list(range(3, 30)) and len(dataset.splits["test"]) == 3
    assert [entry.kind for entry in dataset.audit] == ["duplicate", "duplicate", "conflict"]


def test_load_data_uses_cache_until_files_change(tmp_path, monkeypatch):
    write_image_directory(tmp_path, X, Y)
    first = load_data(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "open_image_source", None)
        assert load_data(tmp_path).compute_fingerprint() == first.compute_fingerprint()
    Image.fromarray(255 - X[0]).save(tmp_path / "blue" / "0.png")
    assert np.array_equal(load_data(tmp_path).images.read(np.array([0]))[0], 255 - X[0])
    assert np.array_equal(first.images.read(np.array([0]))[0], X[0])
    shutil.rmtree(tmp_path / "red")
    assert load_data(tmp_path).class_names == ["blue", "green"]


@pytest.mark.parametrize(
    "changes",
    [
        {"x_train": X.astype("float64")},
        {"x_train": X.astype("int64"), "y_train": Y.astype("float32")},
        {"y_train": Y[:, None]},
        {"y_train": np.eye(3)[Y]},
        {"class_names": np.array(CLASS_NAMES, "S")},
        {"class_names": np.array(CLASS_NAMES, object), "y_train": Y.tolist()},
    ],
)
def test_load_data_accepts_npz_variants_except_object_arrays(tmp_path, changes):
    arrays = {"x_train": X, "y_train": Y, "class_names": CLASS_NAMES}
    np.savez(tmp_path / "data.npz", **{**arrays, **changes})
    if getattr(changes.get("class_names"), "dtype", None) == "O":
        with pytest.raises(NINError, match="numeric or string arrays"):
            load_data(tmp_path / "data.npz")
    else:
        assert load_data(tmp_path / "data.npz").compute_fingerprint() == load_data(arrays).compute_fingerprint()


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        ((X / 255, Y), "scaled to 0-1"),
        (((X - 127.5) / 64, Y), "pass pixels as 0-255"),
        (((X / 255 - 0.13) / 0.31, Y), "looks standardized"),
        ((X / 40, Y), "looks standardized"),
        ((X - 30.0, Y), "looks standardized"),
        ((0 * X, Y), "decodes to the same pixels"),
        ((np.moveaxis(X, 3, 1), Y), "channels last"),
        ((X.reshape(30, -1), Y), "must have shape"),
        ((X, Y[1:]), "each of 30 images"),
        ((X, Y - 1), "label -1, out of range"),
        ({"x_train": X, "y_train": Y + 1, "class_names": CLASS_NAMES}, "label 3, out of range"),
        ((X, 0 * Y), "only one class"),
        ({"x_train": X, "labels": Y}, "is missing y_train"),
        (((X, Y), (X, Y)), "also held out"),
        ("./no/such/directory", "no file or directory"),
    ],
)
def test_load_data_and_prepare_splits_report_cause_for_invalid_data(data, expected_message):
    with pytest.raises(NINError, match=expected_message):
        prepare_splits(load_data(data), 0.2)
