"""Multi-label classification in every workflow."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn import metrics

from nin_keras import NINError, StagewisePretraining, build_mpnin, evaluate, export, load, train, tune
from nin_keras.cli.main import main
from nin_keras.inference.runtimes.saved_model import GraphSession
from nin_keras.tasks import MULTILABEL
from tests.helpers import CLASS_NAMES, FAST_SETTINGS, TWO_BLOCKS, read_csv, run_python


def make_multilabel_images(sample_count, seed=0):
    """Return noise images and their multi-hot labels.

    Each label adds a square: blue at the top left, green at the top right, and red at the bottom.
    """
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 90, (sample_count, 16, 16, 3), dtype="uint8")
    y = rng.random((sample_count, 3)) < [0.5, 0.4, 0.2]
    for class_index, (top, left) in enumerate([(1, 1), (1, 9), (9, 5)]):
        x[y[:, class_index], top : top + 6, left : left + 6, 2 - class_index] = 240
    return x, y


@pytest.fixture(scope="module")
def multilabel_directory(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("multilabel"), ["file,labels"]
    for index, (image, multi_hot) in enumerate(zip(*make_multilabel_images(300), strict=True)):
        Image.fromarray(image).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{';'.join(np.array(CLASS_NAMES)[multi_hot])}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def multilabel_run(multilabel_directory, tmp_path_factory):
    settings = {**FAST_SETTINGS, "epochs": 6, "pretrain_epochs": 1}
    return train(multilabel_directory, tmp_path_factory.mktemp("runs") / "run", **settings)


def test_multilabel_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.random((80, 4)) < 0.3
    probabilities = np.round(0.3 * labels + 0.7 * rng.random(labels.shape), 1)  # rounding creates ties
    predicted_labels = MULTILABEL.decode_targets(probabilities)
    evaluator = MULTILABEL.create_evaluator(list("abcd"))
    evaluator.update(labels, probabilities)
    scores = evaluator.compute_scores()
    assert scores["mean_average_precision"] == pytest.approx(metrics.average_precision_score(labels, probabilities))
    jaccard_index = metrics.jaccard_score(labels, predicted_labels, average="samples", zero_division=1)
    assert scores["accuracy"] == pytest.approx(jaccard_index)
    assert np.mean(MULTILABEL.compute_sample_metric(labels, probabilities - 0.5)) == pytest.approx(jaccard_index)
    expected_precision = metrics.precision_score(labels[:, 1], predicted_labels[:, 1])
    assert scores["per_class"]["b"]["precision"] == pytest.approx(expected_precision)


@pytest.mark.core
def test_multilabel_run_predicts_each_class_independently(multilabel_run):
    (x, y), classifier = make_multilabel_images(40, seed=1), load(multilabel_run)
    assert multilabel_run.scores["mean_average_precision"] > 0.98 and len(classifier.facts["thresholds"]) == 3
    actual_labels, expected_labels = classifier.labels(x), [list(np.array(CLASS_NAMES)[multi_hot]) for multi_hot in y]
    assert np.mean([actual == expected for actual, expected in zip(actual_labels, expected_labels, strict=True)]) > 0.9
    assert [] in actual_labels
    assert_allclose(1 / (1 + np.exp(-classifier.class_maps(x).mean(axis=(1, 2)))), classifier.predict(x), atol=1e-5)
    reversed_data = {"x_train": x, "y_train": y[:, ::-1].astype(int), "class_names": CLASS_NAMES[::-1]}
    assert evaluate(multilabel_run, reversed_data)["mean_average_precision"] > 0.98
    assert "mean average precision" in (multilabel_run.path / "report.html").read_text(encoding="utf-8")


def test_explain_and_predict_write_heatmap_box_and_copy_per_label(
    multilabel_run, multilabel_directory, tmp_path, capsys
):
    has_all_labels = make_multilabel_images(300)[1].all(axis=1)
    image_paths = [multilabel_directory / f"{index}.png" for index in np.flatnonzero(has_all_labels)]
    image_path = image_paths[load(multilabel_run).unfamiliarity(image_paths).argmin()]
    arguments = [str(multilabel_run.path), str(image_path)]
    assert main(["explain", *arguments, "--out", str(tmp_path), "--json"]) == 0
    (prediction,) = json.loads(capsys.readouterr().out)
    assert prediction["labels"] == CLASS_NAMES and len(set(prediction["heat_maps"].values())) == 3
    for name, (x, y) in zip(CLASS_NAMES, [(4, 4), (12, 4), (8, 12)], strict=True):
        left, top, right, bottom = prediction["boxes"][name]
        assert left <= x <= right and top <= y <= bottom and (right - left) * (bottom - top) < 150
    main(["predict", *arguments, "--sort-into", str(tmp_path / "sorted"), "--csv", str(tmp_path / "predictions.csv")])
    assert sorted(path.parent.name for path in tmp_path.glob("sorted/*/*")) == CLASS_NAMES
    assert read_csv(tmp_path / "predictions.csv")[0]["label"] == "blue;green;red"


@pytest.mark.slow
def test_exports_predict_same_labels_as_keras(multilabel_run, multilabel_directory, tmp_path):
    exported_files, x = export(multilabel_run, tmp_path, int8=True), make_multilabel_images(12, seed=2)[0]
    expected = load(multilabel_run, runtime="keras").labels(x)
    assert all(load(tmp_path / name).labels(x) == expected for name in exported_files)
    (served_labels,) = GraphSession(tmp_path / "savedmodel/1").run_signature("serving_default", x, "labels")
    assert [[name.decode() for name in image_labels if name] for image_labels in served_labels] == expected
    image_path = multilabel_directory / f"{make_multilabel_images(300)[1].all(axis=1).argmax()}.png"
    lines = run_python(tmp_path / "onnx_client.py", tmp_path / "model.onnx", image_path).stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == CLASS_NAMES


@pytest.mark.slow
def test_search_distillation_and_backbone_learn_multilabel_data(multilabel_run, multilabel_directory, tmp_path):
    data, options = multilabel_directory, {**FAST_SETTINGS, "epochs": 4}
    runs = [
        tune(make_multilabel_images(300), tmp_path / "search", trials=1, **options),
        train(data, tmp_path / "student", teacher=multilabel_run, companion_loss="softmax", **options),
        train(data, tmp_path / "backbone", backbone="mobilenetv4", image_size=64, epochs=0, verbose=False),
    ]
    assert all(run.scores["mean_average_precision"] > 0.95 and run.accuracy > 0.8 for run in runs)


def test_multilabel_data_pretrains_sigmoid_model_and_is_rejected_for_softmax_model(run):
    x, y = make_multilabel_images(200)
    sigmoid_model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, classifier_activation="sigmoid")
    sigmoid_model.compile("adam", "binary_crossentropy")
    sigmoid_model.fit(x, y, callbacks=[pretraining := StagewisePretraining(x, y, epochs=8)], verbose=0)
    assert pretraining.histories["block_2"]["accuracy"][-1] > 0.85
    softmax_model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS)
    softmax_model.compile("adam", "categorical_crossentropy")
    with pytest.raises(NINError, match="classifier_activation='sigmoid'"):
        softmax_model.fit(x, y, callbacks=[StagewisePretraining(x, y)], verbose=0)
    with pytest.raises(NINError, match="gives one label per image"):
        evaluate(run, (x, y))
