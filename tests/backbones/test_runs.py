"""Training, resuming, exporting, tuning and distillation, mostly on a backbone."""

import shutil

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageEnhance

from nin_keras import NINError, compare, evaluate, export, load, train, tune
from nin_keras.backbones import weights
from nin_keras.data.sources import load_data
from tests.helpers import (
    CLASS_NAMES,
    FAST_SETTINGS,
    are_weights_equal,
    load_weights,
    make_square_images,
    read_csv,
    run_python,
    write_image_directory,
)

SMALL_RUN_SETTINGS = {"image_size": (64, 96), "epochs": 2, "flip": True, "verbose": False}


def build_custom_backbone():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(16, 3, 2, activation="relu")]
    layers += [keras.layers.BatchNormalization(), keras.layers.Conv2D(16, 3, activation="relu")]
    return keras.Sequential([keras.Input((16, 16, 3)), *layers])


@pytest.fixture(scope="module")
def mobilenet_run(image_directory, tmp_path_factory):
    return train(image_directory, tmp_path_factory.mktemp("runs") / "run", backbone="mobilenetv4", **SMALL_RUN_SETTINGS)


@pytest.mark.slow
def test_backbone_run_resumes_initializes_and_exports_without_download(
    mobilenet_run, image_directory, tmp_path, monkeypatch, capsys
):
    run = mobilenet_run
    assert [row["stage"] for row in read_csv(run.path / "history.csv")] == ["head", *["fine-tune"] * 2, "head again"]
    assert run.accuracy > 0.9 and "on mobilenetv4" in (run.path / "report.html").read_text(encoding="utf-8")
    train(image_directory, tmp_path / "paused", backbone="mobilenetv4", until_epoch=1, **SMALL_RUN_SETTINGS)
    monkeypatch.setattr(weights, "_fetch_weights_file", None)
    resumed = train(out=tmp_path / "paused", resume=True, verbose=False)
    assert are_weights_equal(load_weights(resumed), load_weights(run))

    x, y = make_square_images(30, seed=3)
    two_class_directory = write_image_directory(tmp_path / "two_classes", x[y > 0], y[y > 0])
    fine_tuned = train(two_class_directory, tmp_path / "fine_tuned", init=run, epochs=1)
    assert fine_tuned.settings.flip and "dropped: 'blue'" in capsys.readouterr().err
    assert evaluate(fine_tuned)["accuracy"] == 1

    files = export(run, formats="onnx,tflite", int8=True)
    assert len(files) == 6 and max(files[f"model_int8.{extension}"]["bytes"] for extension in ("onnx", "tflite")) < 2e6
    expected_maps = load(run, runtime="keras").class_maps(x[:2])
    assert_allclose(load(run.path / "export/model_maps.tflite").class_maps(x[:2]), expected_maps, atol=0.01)


@pytest.mark.slow
def test_dinov2_run_fits_only_linear_probe_and_exports_for_grayscale_images(tmp_path):
    x, y = make_square_images(30, 28)
    grayscale = x[..., :1] // 2 + x[..., 1:2] // 4
    run = train((grayscale, y), tmp_path / "run", backbone="dinov2", image_size=(42, 56), verbose=False)
    assert [row["stage"] for row in read_csv(run.path / "history.csv")] == ["head"] and run.accuracy > 0.8
    keras.backend.clear_session()  # so that generated layer names restart, as in a new process
    for runtime in ("keras", "onnx"):
        assert evaluate(run, (grayscale, y), runtime=runtime)["accuracy"] == run.accuracy
    export(run, formats="onnx")
    assert load(run.path / "export/model.onnx").class_maps(grayscale[:1]).shape == (1, 3, 4, 3)


@pytest.mark.core
@pytest.mark.slow
def test_train_leaves_custom_backbone_unmodified(image_directory, tmp_path):
    backbone = build_custom_backbone()
    initial_weights = backbone.get_weights()
    train(image_directory, tmp_path, backbone=backbone, epochs=2, until_epoch=1, verbose=False)
    run = train(out=tmp_path, resume=True, verbose=False)
    assert run.accuracy > 0.9 and run.settings.backbone == "own"
    assert are_weights_equal(backbone.get_weights(), initial_weights)
    is_unchanged = [np.array_equal(*pair) for pair in zip(initial_weights, load_weights(run), strict=False)]
    assert is_unchanged == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_train_accepts_keras_application_as_backbone(image_directory, tmp_path):
    backbone = keras.applications.MobileNetV3Small((64, 64, 3), include_top=False, weights=None)
    run = train(image_directory, tmp_path, backbone=backbone, epochs=1, report=False, verbose=False)
    classifier = load(run, runtime="keras")
    assert classifier.facts["map_grid"]["step"] == [32, 32]
    assert classifier.class_maps(make_square_images(1)[0]).shape == (1, 2, 2, 3)


@pytest.mark.slow
def test_tune_and_compare_accept_custom_backbone(image_directory, tmp_path):
    options = {"backbone": build_custom_backbone(), "epochs": 1, "verbose": False}
    assert tune(image_directory, tmp_path / "search", trials=2, **options).accuracy > 0.9
    assert read_csv(tmp_path / "search/trials.csv")[0]["tuned_share"] == "0.3"
    rows = compare("transfer", image_directory, tmp_path / "study", seeds=1, **options)
    assert [row["note"] for row in rows] == [None] * 4 and rows[1]["accuracy"] > 0.9


TWO_DEVICES_SCRIPT = """
import sys, keras, nin_keras
from nin_keras.training import devices
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical_devices)
    devices.list_accelerators = lambda: ["fake"] * 2
run = nin_keras.train(sys.argv[1], "run", backbone="mobilenetv4", image_size=64, epochs=1, tuned_share=0.05)
print(run.record["device"], run.accuracy > 0.9)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_train_fine_tunes_backbone_on_two_devices(image_directory, tmp_path, backend):
    stdout = run_python(
        "-c", TWO_DEVICES_SCRIPT, image_directory, cwd=tmp_path, KERAS_BACKEND=backend, JAX_NUM_CPU_DEVICES="2"
    ).stdout
    assert "2 replicas) True" in stdout


def read_trained_hashes(run):
    """Return the source hashes of the run's training split and of the images that `split.json` lists as inherited."""
    split_hashes = run.read_split_hashes()
    return {*split_hashes["train"], *split_hashes.get("inherited", [])}


def test_teacher_pseudo_labels_unlabeled_images_except_near_duplicates_of_held_out_ones(run, tmp_path):
    x, y = make_square_images(72, 32, seed=5)
    write_image_directory(tmp_path / "data/train", x[:3], y[:3])
    write_image_directory(tmp_path / "data/test", x[3:12], y[3:12])
    unlabeled_directory = write_image_directory(tmp_path / "unlabeled", x[12:], 0 * y[12:], ["mixed"])
    eligible_hashes = set(load_data(unlabeled_directory).images.source_hashes.tolist())
    for index, image in enumerate(map(Image.fromarray, x[3:6])):
        image.save(unlabeled_directory / f"same {index}.png")
        darker_image = ImageEnhance.Brightness(image).enhance(0.6).resize((64, 64))
        darker_image.save(unlabeled_directory / f"darker {index}.jpg", quality=90)
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(unlabeled_directory / f"flipped {index}.png")
    teacher = shutil.copytree(run.path, tmp_path / "teacher")
    options = {**FAST_SETTINGS, "epochs": 8, "teacher": teacher, "unlabelled": unlabeled_directory, "report": False}
    train(tmp_path / "data", tmp_path / "student", until_epoch=1, **options)
    shutil.rmtree(teacher)
    student = train(out=tmp_path / "student", resume=True, verbose=False)
    labeled_hashes = set(student.read_split_hashes()["train"])
    pseudo_labeled_hashes = read_trained_hashes(student) - read_trained_hashes(run) - labeled_hashes
    assert pseudo_labeled_hashes <= eligible_hashes and len(pseudo_labeled_hashes) > 30
    assert int(read_csv(student.path / "history.csv")[0]["images"]) > 32
    assert student.accuracy == 1 and str(tmp_path) not in (student.path / "report.html").read_text(encoding="utf-8")

    with pytest.raises(NINError, match="`unlabelled` needs a `teacher`"):
        train(tmp_path / "data", tmp_path / "a", unlabelled=unlabeled_directory)
    unknown_class_directory = write_image_directory(tmp_path / "other", x, y, [*CLASS_NAMES[:2], "pink"])
    with pytest.raises(NINError, match="missing from the teacher: 'pink'"):
        train(unknown_class_directory, tmp_path / "b", teacher=run, **FAST_SETTINGS)


def test_linear_probe_cross_validates_by_group_for_near_duplicates_with_random_labels(tmp_path):
    generator = np.random.default_rng(0)
    scenes = generator.integers(0, 255, (24, 4, 4, 3), "uint8").repeat(4, 1).repeat(4, 2) * 0.8
    images = (scenes.repeat(6, 0) + generator.integers(0, 4, (144, 16, 16, 3))).astype("uint8")
    run = train((images, np.arange(144) // 6 % 2), tmp_path, backbone=build_custom_backbone(), epochs=0, report=False)
    assert float(read_csv(run.path / "history.csv")[0]["accuracy"]) < 0.7


def test_backbone_run_calibrates_on_validation_split_and_logs_its_score(tmp_path, capsys):
    """Validation and test images have stripes, as those of another camera may."""
    arrays = {}
    for seed, split in enumerate(("train", "val", "test")):
        images, labels = make_square_images(120, seed=seed)
        images[:, ::2] //= 1 if split == "train" else 8
        arrays |= {f"x_{split}": images, f"y_{split}": labels}
    run = train(arrays, tmp_path / "run", backbone=build_custom_backbone(), epochs=0, report=False)
    assert f"head: validation accuracy {run.record['scores']['validation']['accuracy']:.4f}" in capsys.readouterr().err
    training_calibrated_run = train(
        arrays, tmp_path / "other", backbone=build_custom_backbone(), epochs=0, calibration_fraction=0.3
    )
    assert run.scores["unfamiliar"] < 0.1 and training_calibrated_run.scores["unfamiliar"] > 0.3
