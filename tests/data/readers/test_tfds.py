import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from nin_keras import NINError, evaluate, train
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest, load_data
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, make_square_images


@pytest.fixture(autouse=True)
def disable_gcs_access(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def prepare_tfds_dataset(name, splits, shape=(16, 16, 3), label_feature=None, **options):
    features = {
        "image": tfds.features.Image(shape=shape),
        "label": label_feature or tfds.features.ClassLabel(names=CLASS_NAMES),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        version="3.0.2",
        features=tfds.features.FeaturesDict(features),
        split_datasets={
            split: tf.data.Dataset.from_tensor_slices({"image": x, "label": y}) for split, (x, y) in splits.items()
        },
        data_dir=os.environ["TFDS_DATA_DIR"],
        **options,
    )


def collect_samples(images, labels):
    return {(image.tobytes(), label) for image, label in zip(images, labels, strict=True)}


def count_training_classes(manifest):
    return manifest.targets.count_classes(manifest.splits["train"]).tolist()


def test_train_accepts_tfds_name(tmp_path):
    prepare_tfds_dataset("cifar10", {"train": make_square_images(48), "test": make_square_images(9, seed=1)})
    run = train("cifar10", tmp_path / "run", **FAST_SETTINGS)
    assert run.record["class_names"] == CLASS_NAMES
    assert run.record["settings"]["flip"]
    assert evaluate(run)["count"] == 9


def test_load_data_trains_on_extra_split_and_skips_unlabeled_split():
    (x, y), (extra_x, extra_y) = make_square_images(6), make_square_images(9, seed=1)
    splits = {"train": (x[..., :1], y), "extra": (extra_x[..., :1], extra_y), "test": (x[..., 1:2], 0 * y - 1)}
    prepare_tfds_dataset("svhn_cropped", splits, (16, 16, 1))
    dataset = load_data("svhn_cropped")
    assert list(dataset.splits) == ["train"]
    assert dataset.images.shape == (16, 16, 1)
    actual = collect_samples(dataset.images.read(dataset.splits["train"]), dataset.labels)
    assert actual == collect_samples(np.concatenate([x, extra_x])[..., :1], np.concatenate([y, extra_y]))


def test_load_data_rejects_dataset_without_class_label():
    prepare_tfds_dataset("ages", {"train": make_square_images(3)}, label_feature=tfds.features.Scalar(np.int64))
    with pytest.raises(NINError, match="not an image-classification dataset"):
        load_data("ages")


def test_load_data_reports_remedy_when_download_fails(monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route to the mirror")

    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", raise_connection_error)
    with pytest.raises(NINError, match=r"(?s)'mnist'.*no route to the mirror.*download_and_prepare\(\).*TFDS_DATA_DIR"):
        load_data("mnist")


def test_load_data_rejects_unknown_name():
    with pytest.raises(NINError, match="no file, directory or TFDS dataset 'photos'"):
        load_data("photos")


def test_load_data_accepts_version_pattern_and_third_supervised_key(monkeypatch):
    prepare_tfds_dataset("weighted", {"train": make_square_images(6)})
    monkeypatch.setattr(tfds.core.DatasetInfo, "supervised_keys", ("image", "label", "weight"))
    assert count_training_classes(load_data("weighted:3.*.*")) == [2, 2, 2]


def test_label_column_selects_feature_in_training_and_evaluation(tmp_path):
    images, labels = make_square_images(48)
    class_names = {"label": CLASS_NAMES, "coarse_label": ["cool", "warm"]}
    features = {name: tfds.features.ClassLabel(names=names) for name, names in class_names.items()}
    records = tf.data.Dataset.from_tensor_slices({"image": images, "label": labels, "coarse_label": labels // 2})
    tfds.dataset_builders.store_as_tfds_dataset(
        name="cifar100",
        version="3.0.2",
        features=tfds.features.FeaturesDict({"image": tfds.features.Image(shape=(16, 16, 3)), **features}),
        split_datasets={"train": records},
        data_dir=os.environ["TFDS_DATA_DIR"],
    )
    assert build_manifest("cifar100").class_names == CLASS_NAMES
    assert count_training_classes(build_manifest("cifar100", LabelOptions(label_column="coarse_label"))) == [32, 16]
    run = train("cifar100", tmp_path / "run", label_column="coarse_label", report=False, **FAST_SETTINGS)
    assert list(evaluate(run)["per_class"]) == ["cool", "warm"]
    with pytest.raises(NINError, match=r"no class label 'fine'\. It has: .*'coarse_label'"):
        build_manifest("cifar100", LabelOptions(label_column="fine"))


@pytest.mark.parametrize("option", ["labels", "label_pattern", "group_column", "group_pattern", "exclude"])
def test_build_manifest_rejects_file_options_for_tfds_name(option):
    with pytest.raises(NINError, match=f"`{option}` cannot apply to a TFDS dataset"):
        build_manifest("cifar10", LabelOptions(**{option: "x"}))


def test_load_data_reads_array_record_default_config_and_warns_for_unknown_split():
    images, labels = make_square_images(6, 32)
    splits = {"train": (images, labels), "train_large": make_square_images(9, 32)}
    prepare_tfds_dataset("shapes", splits, (None, None, 3), config="small", file_format="array_record")
    config_directory = Path(os.environ["TFDS_DATA_DIR"], "shapes/.config")
    config_directory.mkdir(exist_ok=True)
    (config_directory / "metadata.json").write_text(json.dumps({"default_config_name": "small"}))
    dataset = load_data("shapes")
    assert collect_samples(dataset.images.read(np.arange(6)), dataset.labels) == collect_samples(images, labels)
    assert "'train_large'" in dataset.warnings[0]
