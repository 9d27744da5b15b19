import shutil
import zipfile

import pytest
from PIL import Image

from nin_keras import NINError, evaluate, inspect, train
from nin_keras.data.options import LabelOptions
from nin_keras.data.readers import archives
from nin_keras.data.sources import build_manifest, load_data
from nin_keras.data.summary import format_summary
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, make_square_images, write_image_directory

X, Y = make_square_images(30)
SORTED_ARRAYS = {"x_train": X[Y.argsort(kind="stable")], "y_train": sorted(Y), "class_names": CLASS_NAMES}
EXPECTED_FINGERPRINT = load_data(SORTED_ARRAYS).compute_fingerprint()


@pytest.mark.parametrize("wrapper_path", ["wrapper", "my_test_shots", "a/b/train", "train/train"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_load_data_ignores_wrapper_directories(wrapper_path, is_zipped, tmp_path):
    write_image_directory(tmp_path / "data" / wrapper_path, X, Y)
    (tmp_path / "data/README.txt").touch()
    source = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data") if is_zipped else tmp_path / "data"
    assert load_data(source).compute_fingerprint() == EXPECTED_FINGERPRINT


@pytest.mark.parametrize("unlabeled_directory", ["test", "test/test", "test/unknown"])
def test_load_data_skips_test_directory_without_labels(unlabeled_directory, tmp_path):
    write_image_directory(tmp_path / "train", X, Y)
    write_image_directory(tmp_path, make_square_images(99, seed=1)[0], [0] * 99, [unlabeled_directory])
    dataset = load_data(tmp_path)
    assert dataset.compute_fingerprint() == EXPECTED_FINGERPRINT
    assert "and 97 more" in format_summary(inspect(tmp_path))[-1]


def test_build_manifest_ignores_figures_in_code_repository(tmp_path):
    write_image_directory(tmp_path / "dataset", *make_square_images(60))
    write_image_directory(tmp_path, X[:1], [0], ["figures"])
    assert build_manifest(tmp_path).class_names == ["dataset", "figures"]
    (tmp_path / "train.py").touch()
    assert build_manifest(tmp_path).class_names == CLASS_NAMES


@pytest.mark.parametrize("mask_pattern", ["{label}/{index}.bmp", "{label}/{index}_mask.png", "masks/{index}.png"])
def test_load_data_skips_masks_and_keeps_copies(mask_pattern, tmp_path):
    write_image_directory(tmp_path, X, Y)
    paths = [tmp_path / mask_pattern.format(label=CLASS_NAMES[label], index=index) for index, label in enumerate(Y)]
    for path, image in zip(paths, X, strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image.max(axis=2) > 200).save(path)
    for original_path in tmp_path.glob("[bgr]*/*[0-9].png"):
        Image.open(original_path).resize((64, 64)).save(original_path.with_suffix(".jpg"))
        original_path.unlink()
    dataset = load_data(tmp_path)
    assert len(dataset.names) == 30
    assert dataset.class_names == CLASS_NAMES
    assert [entry.kind for entry in dataset.audit] == ["mask"] * 30
    for path, image in zip(paths, X, strict=True):
        Image.fromarray(image).resize((64, 64)).save(path)
    assert len(build_manifest(tmp_path).names) == 60


def test_build_manifest_suggests_label_pattern_for_labels_in_file_names(tmp_path):
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        Image.fromarray(image).save(tmp_path / f"{CLASS_NAMES[label]}.{index}.png")
    with pytest.raises(NINError, match="--label-pattern") as error:
        build_manifest(tmp_path)
    suggested_pattern = str(error.value).split("'")[-2]
    manifest = build_manifest(tmp_path, LabelOptions(label_pattern=suggested_pattern))
    assert load_data(manifest).compute_fingerprint() == EXPECTED_FINGERPRINT


def test_train_merges_and_records_multiple_sources(tmp_path):
    sources = [
        write_image_directory(tmp_path / "old", X[Y < 2], Y[Y < 2]),
        write_image_directory(tmp_path / "new", X[Y == 2], Y[Y == 2]),
    ]
    write_image_directory(tmp_path / "new", make_square_images(3, seed=1)[0], [0, 1, 1], ["BLUE", "drafts"])
    run = train(sources, tmp_path / "run", exclude="drafts", report=False, **FAST_SETTINGS)
    assert run.record["class_names"] == CLASS_NAMES
    assert sum(run.record["data"]["split"].values()) == 31
    assert evaluate(run)["accuracy"] == run.accuracy
    assert train(out=run.path, resume=True, verbose=False).finished


def test_extract_archive_confines_paths_to_cache_and_enforces_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE_DIR", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("../../../../out.png", str(tmp_path / "absolute.png"), "..\\..\\..\\..\\back.png"):
            archive.writestr(name, bytes(10**6))
    extracted_directory = archives.extract_archive(tmp_path / "a.zip")
    assert [extracted_directory in path.parents for path in tmp_path.rglob("*.png")] == [True] * 3
    shutil.rmtree(extracted_directory)
    monkeypatch.setattr(archives, "RATIO_EXEMPT_BYTES", 0)
    with pytest.raises(NINError, match="extracts to 3,000,000 bytes"):
        archives.extract_archive(tmp_path / "a.zip")
