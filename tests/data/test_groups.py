import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import stats

from nin_keras import evaluate, train
from nin_keras.data import clustering
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest, load_data
from nin_keras.data.splits import prepare_splits
from nin_keras.data.summary import summarize_audit
from nin_keras.metrics.intervals import compute_effective_sample_count, compute_wilson_interval
from nin_keras.tasks import MULTICLASS
from tests.helpers import FAST_SETTINGS


def write_near_duplicates(directory, scenes, variants):
    """Write an image for each scene and variant. Variants differ in exposure, size and JPEG quality."""
    for scene in scenes:
        pixels = np.random.default_rng(scene).integers(20, 200, (16, 16, 3), "uint8")
        class_directory = directory / "ab"[scene % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        for variant in variants:
            image = Image.fromarray(pixels).resize((64 + 4 * (variant % 5),) * 2)
            image = ImageEnhance.Brightness(image).enhance(1.2 - variant % 7 / 10)
            image.save(class_directory / f"s{scene}_{variant}.jpg", quality=95 - variant)
    return directory


def get_scene_names(dataset, split):
    return {dataset.names[index].split("_")[0] for index in dataset.splits[split]}


def compute_grouped_interval(is_correct, group_ids):
    return compute_wilson_interval(is_correct.mean(), compute_effective_sample_count(is_correct, group_ids))


def compute_binary_scores(labels, predicted_labels):
    evaluator = MULTICLASS.create_evaluator(["a", "b"])
    evaluator.update(labels, np.eye(2)[predicted_labels])
    return evaluator.compute_scores()


@pytest.mark.parametrize("max_block_size", [1000, 40])
def test_prepare_splits_keeps_near_duplicates_in_one_split(max_block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_BLOCK_SIZE", max_block_size)
    dataset = prepare_splits(load_data(write_near_duplicates(tmp_path, range(40), range(4))), 0.2)
    assert len(get_scene_names(dataset, "validation")) == 8
    assert not get_scene_names(dataset, "validation") & get_scene_names(dataset, "train")
    assert summarize_audit(dataset) == ["160 images are in 40 groups of near-duplicates. The largest has 4."]


def test_prepare_splits_keeps_large_group_in_training_and_splits_single_group_class(tmp_path):
    write_near_duplicates(tmp_path, [0, 1], range(40))
    write_near_duplicates(tmp_path, range(2, 40, 2), [0])
    dataset = prepare_splits(load_data(tmp_path), 0.2)
    assert dataset.targets.count_classes(dataset.splits["validation"]).tolist() == [12, 8]
    assert "a/s0" not in get_scene_names(dataset, "validation")
    assert "Of the validation images, 8 shared a group with training images." in summarize_audit(dataset)


def test_prepare_splits_keeps_user_group_together_across_classes(tmp_path):
    write_near_duplicates(tmp_path, range(20), range(5))
    dataset = load_data(build_manifest(tmp_path, LabelOptions(group_pattern=r"_(\d)")))
    validation_indices = prepare_splits(dataset, 0.2).splits["validation"]
    assert len(validation_indices) == 20 and len({dataset.names[index][-5] for index in validation_indices}) == 1


def test_scores_include_result_without_near_duplicates_for_provided_splits(tmp_path):
    write_near_duplicates(tmp_path / "data/train", range(20), [0])
    write_near_duplicates(tmp_path / "data/test", range(16, 30), [1, 2])
    run = train(tmp_path / "data", tmp_path / "run", image_size=16, **FAST_SETTINGS)
    for scores in (run.scores, evaluate(run)):
        assert (scores["count"], scores["groups"], scores["without_look_alikes"]["count"]) == (28, 14, 20)
    assert "Without the 8 that resembled training images" in (run.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("max_block_size", [1000, 60])
def test_find_groups_joins_flipped_rotated_and_brightened_copies_across_classes(max_block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_BLOCK_SIZE", max_block_size)
    generator = np.random.default_rng(0)
    for scene in range(40):
        image = Image.fromarray(generator.integers(0, 255, (12, 12, 3), "uint8")).resize((96, 64))
        for transposition in generator.choice(7, 4, replace=False):
            copy = ImageEnhance.Brightness(image.transpose(transposition)).enhance(generator.uniform(0.7, 1.3))
            (directory := tmp_path / generator.choice(["a", "b"])).mkdir(exist_ok=True)
            copy.save(directory / f"{scene}_{transposition}.jpg", quality=80)
    dataset = prepare_splits(load_data(tmp_path), 0.2)
    scenes = [name[2:].split("_")[0] for name in dataset.names]
    assert len(set(zip(scenes, dataset.splits.group_ids, strict=True))) == len(set(dataset.splits.group_ids)) == 40


def test_find_groups_joins_roboflow_copies_by_name(tmp_path):
    write_near_duplicates(tmp_path, range(24), [0])
    for index, path in enumerate(sorted(tmp_path.glob("*/*.jpg"))):
        path.rename(path.with_name(f"image{index % 4}_jpg.rf.{index:032x}.jpg"))
    assert np.bincount(prepare_splits(load_data(tmp_path), 0.2).splits.group_ids).tolist() == [3] * 8


def test_wilson_interval_counts_groups_as_samples():
    is_correct = np.arange(50) < 41
    expected = stats.binomtest(41, 50).proportion_ci(method="wilson")
    assert compute_grouped_interval(is_correct, np.arange(50)) == pytest.approx(expected)
    assert compute_grouped_interval(is_correct.repeat(6), np.arange(50).repeat(6)) == pytest.approx(expected)
    assert compute_grouped_interval(np.ones(60, bool), np.arange(60) // 6) == pytest.approx(
        stats.binomtest(10, 10).proportion_ci(method="wilson")
    )


def test_is_at_chance_counts_groups_as_samples():
    labels, is_correct = np.arange(200) // 4 % 2, np.arange(200) < 120
    scores = compute_binary_scores(labels, np.where(is_correct, labels, 1 - labels))
    assert not MULTICLASS.is_at_chance(scores) and MULTICLASS.is_at_chance({**scores, "groups": 50})


def test_format_summary_reports_interval_balanced_accuracy_and_baseline():
    scores = compute_binary_scores(np.arange(100) // 90, np.arange(100) // 95)
    assert MULTICLASS.format_summary(scores) == (
        "accuracy 95.00% on 100 images (95% interval 88.8% to 97.8%), 75.00% balanced. "
        "Always guessing the largest class gives 90.00%."
    )
