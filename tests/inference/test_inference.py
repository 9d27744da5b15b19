import copy
import json
import shutil
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from nin_keras import NINError, build_cnn, build_mpnin, build_nin, evaluate, load
from nin_keras.data.options import LabelOptions
from nin_keras.inference.evaluation import load_evaluation_data
from nin_keras.inference.heatmaps import compute_bounding_box, select_top_activations, upsample_heatmap
from nin_keras.models.transfer import load_network
from nin_keras.runs.directory import BUNDLED_WEIGHTS_DIRECTORY, Run
from nin_keras.tasks import MULTICLASS
from nin_keras.workflows.explain import explain_files
from tests.helpers import (
    CLASS_NAMES,
    make_square_images,
    randomize_weights,
    save_with_orientation,
    write_image_directory,
)

pytestmark = pytest.mark.core


def test_predict_accepts_every_input_type(run, tmp_path):
    x, y = make_square_images(70, seed=3)
    model, expected = load(run, runtime="keras"), np.array(load_network(run)(x))
    Image.fromarray(x[0]).save(tmp_path / "a.png")
    assert_allclose(model.predict(x), expected, atol=1e-5)
    for single_input in (
        x[0],
        x[0].astype("float32"),
        Image.fromarray(x[0]),
        tmp_path / "a.png",
        [str(tmp_path / "a.png")],
    ):
        assert_allclose(model.predict(single_input), expected[:1], atol=1e-5)
    assert model.labels(x[:3].repeat(5, axis=1).repeat(3, axis=2)) == [CLASS_NAMES[label] for label in y[:3]]
    for invalid_input, message in (
        (x / 255, "scaled to 0-1"),
        (np.moveaxis(x, 3, 1), "channels last"),
        ([], "no images"),
    ):
        with pytest.raises(NINError, match=message):
            model.predict(invalid_input)


def test_multiclass_evaluator_computes_overall_and_per_class_scores():
    evaluator = MULTICLASS.create_evaluator(["a", "b", "c"])
    evaluator.update(np.array([0, 0, 0, 1]), np.array([[1, 0, 0], [1, 0, 0], [0.4, 0.6, 0], [0.4, 0.6, 0]]))
    scores = evaluator.compute_scores()
    assert scores["calibration_error"] == pytest.approx(0.1 / 2)
    assert scores["accuracy"] == 0.75 and scores["balanced_accuracy"] == pytest.approx(5 / 6)
    assert scores["per_class"]["b"] == {
        "count": 1,
        "precision": 0.5,
        "recall": 1.0,
        "precision_interval": pytest.approx([0.0945, 0.9055], abs=1e-4),
        "recall_interval": pytest.approx([0.2065, 1], abs=1e-4),
        "calibration_error": pytest.approx(0.1),
    }
    assert scores["per_class"]["c"] == dict.fromkeys(scores["per_class"]["b"]) | {"count": 0}


def test_evaluate_uses_held_out_split_for_training_data(run, image_directory, tmp_path):
    model_file = run.path / "model.keras"
    for model, data in (
        (run, None),
        (model_file, image_directory),
        (run, shutil.copytree(image_directory, tmp_path / "copy")),
    ):
        scores = evaluate(model, data)
        assert (scores["split"], scores["count"], scores["accuracy"]) == ("validation", 24, run.accuracy)


def test_load_evaluation_data_restores_held_out_split_after_directory_changes(run, image_directory, tmp_path):
    changed_directory = shutil.copytree(image_directory, tmp_path / "images")
    run_copy = Run(shutil.copytree(run.path, tmp_path / "run"), copy.deepcopy(run.record))
    run_copy.record["data"]["source"] = str(changed_directory)
    run_copy.save()
    for path in sorted((changed_directory / "red").iterdir())[:20]:
        path.rename(changed_directory / "blue" / path.name)
    write_image_directory(changed_directory / "green", *make_square_images(6, seed=8))
    dataset, _ = load_evaluation_data(run_copy, load(run), run_copy, None, LabelOptions(), verbose=False)
    held_out_names = {Path(dataset.names[index]).name for index in dataset.splits["validation"]}
    recorded_names = json.loads((run.path / "split.json").read_text())["validation"]["names"]
    assert held_out_names == {Path(name).name for name in recorded_names}


def test_load_rejects_corrupt_model_and_ignores_unrelated_export_json(run, tmp_path):
    content = bytearray((run.path / "model.keras").read_bytes())
    (tmp_path / "valid.keras").write_bytes(content)
    content[300] ^= 1
    for name in ("model.keras", "model.onnx", "model.tflite"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(NINError, match=name):
            load(tmp_path / name)
    (tmp_path / "export.json").write_text("[1]")
    assert evaluate(tmp_path / "valid.keras", make_square_images(6))["count"] == 6


def test_evaluate_scores_all_samples_by_class_name_for_new_data(run, tmp_path):
    x, y = make_square_images(30, seed=9)
    scores = evaluate(run, write_image_directory(tmp_path / "a", x[y == 2], y[y == 2], ["", "", "RED"]))
    assert (scores["split"], scores["count"], scores["per_class"]["red"]["recall"]) == ("all", 10, 1.0)
    assert evaluate(run, (x[y > 0], y[y > 0]))["accuracy"] > 0.9
    scores = evaluate(run, write_image_directory(tmp_path / "b", x, y, ["blue", "green", "pink"]))
    assert (scores["count"], scores["unknown_classes"]) == (20, {"pink": 10})
    with pytest.raises(NINError, match="missing from the model: 'pink'"):
        evaluate(run, write_image_directory(tmp_path / "c", x, 0 * y, ["pink"]))


@pytest.mark.parametrize("shape", [(64, 64, 1), (45, 96, 1)])
def test_upsample_heatmap_centers_cells_on_receptive_fields(shape):
    model = build_nin(shape, 2, "tiny", width=0.1, pool="average")
    model.set_weights([np.full(weight.shape, 0.1 * (len(weight.shape) > 1)) for weight in model.weights])
    image = np.full(shape, 128, "uint8")
    classifier = load(model)
    baseline_map = classifier.class_maps(image)[0, ..., 0]
    image[20:25, 30:35] = 255
    heatmap = upsample_heatmap(classifier.class_maps(image)[0, ..., 0] - baseline_map, classifier.facts, shape[:2]) ** 4
    centroid = [(heatmap * coordinates).sum() / heatmap.sum() for coordinates in np.indices(heatmap.shape)]
    assert_allclose(centroid, [22, 32], atol=1.5)


def test_compute_bounding_box_encloses_only_region_with_maximum():
    heatmap = np.zeros((20, 20))
    heatmap[2:5, 3:9], heatmap[12:18, 12:18] = 1.0, 0.8
    assert compute_bounding_box(heatmap, (200, 40)) == (6, 20, 18, 50)
    assert (select_top_activations(np.arange(400.0).reshape(10, 10, 4)) > 0).sum() == 40


def test_explain_files_locates_object_in_exif_oriented_image(run, tmp_path):
    image = Image.new("RGB", (600, 300), (45, 45, 45))
    image.paste((240, 45, 45), (360, 0, 600, 130))
    (tmp_path / "b").mkdir()
    image_paths = [
        save_with_orientation(image, tmp_path / "a.jpg", 6),
        save_with_orientation(image, tmp_path / "b" / "a.jpg", 3),
    ]
    results = list(explain_files(load(run), image_paths, tmp_path / "out", draw_all_classes=True))
    for result in results:
        left, top, right, bottom = result["box"]
        assert result["label"] == "red" and 360 < (left + right) / 2 < 600 and (top + bottom) / 2 < 130
        assert Image.open(result["heat_map"]).size == (600, 300)
    assert len(list((tmp_path / "out").iterdir())) == 4
    assert [Path(result["heat_map"]).name.startswith("a.") for result in results] == [True, False]


def test_class_maps_raises_for_dense_head():
    with pytest.raises(NINError, match="dense head"):
        load(build_cnn((16, 16, 3), 2)).class_maps(make_square_images(1)[0])


def test_load_opens_bundled_weights_by_name():
    x, _ = make_square_images(4, 32)
    classifier = load("tiny-cifar10", runtime="keras")
    assert classifier.class_names[:2] == ["airplane", "automobile"]
    assert_allclose(build_mpnin(weights="tiny-cifar10")(x), classifier.predict(x), atol=1e-4)
    # Recorded from the run's ONNX file. The model must reproduce these values in every Keras version.
    assert_allclose(
        classifier.predict(make_square_images(1, 32)[0])[0, [2, 3, 4, 6]], [0.6173, 0.0904, 0.0577, 0.1972], atol=1e-3
    )
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS_DIRECTORY.rglob("*")) < 11e6


def test_explain_files_overwrites_only_heatmap_of_same_image(run, image_directory, tmp_path):
    image_paths = [tmp_path / name / "p.png" for name in "xy"]
    for path, source in zip(image_paths, ("red/2.png", "blue/0.png"), strict=True):
        path.parent.mkdir()
        shutil.copy(image_directory / source, path)
    first_path, second_path, repeated_path = (
        Path(next(explain_files(load(run), [image_paths[index]], tmp_path))["heat_map"]) for index in (0, 1, 0)
    )
    assert first_path == repeated_path != second_path and first_path.read_bytes() != second_path.read_bytes()


def test_evaluate_repeats_split_or_uses_training_record_without_split_json(run, image_directory, tmp_path):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    (run_directory / "split.json").unlink()
    assert itemgetter("count", "held_out")(evaluate(run_directory)) == (24, True)
    (shutil.copytree(image_directory, tmp_path / "images") / "red/2.png").unlink()
    assert evaluate(run_directory, tmp_path / "images")["held_out"] is False
    assert evaluate(run, tmp_path / "images")["held_out"] is False


def test_evaluate_ignores_run_split_when_keras_model_is_replaced(run, image_directory, tmp_path):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    randomize_weights(load_network(run)).save(run_directory / "model.keras")
    assert itemgetter("count", "held_out")(evaluate(run_directory, image_directory)) == (120, False)
    # The new model may have been trained on these images.
    assert evaluate(run_directory, make_square_images(9, seed=9))["held_out"] is None


@pytest.mark.parametrize("name", ["run.json", "split.json"])
@pytest.mark.parametrize("content", ["", "[1]", '{"format_version": 2}', '{"format_version": "2", "train": 3}'])
def test_evaluate_names_corrupt_record_file(run, tmp_path, name, content):
    (shutil.copytree(run.path, tmp_path / "run") / name).write_text(content)
    with pytest.raises(NINError, match=f"{name} is corrupt"):
        evaluate(tmp_path / "run")
