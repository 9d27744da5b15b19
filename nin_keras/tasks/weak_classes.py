"""The opening of the report: which classes are weakest, and which need more images."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nin_keras.metrics.intervals import Z_95
from nin_keras.runs.records import ClassScores, Scores
from nin_keras.tasks.base import Evaluator

MAX_WEAK_CLASSES = 5
TARGET_INTERVAL_RADIUS = 0.1


class WeakClass(NamedTuple):
    """`confused_with` is the class that its missed images are most often predicted as."""

    name: str
    scores: ClassScores
    training_count: int
    confused_with: str | None


class ClassAnalysis(NamedTuple):
    """The findings about a model's classes.

    Args:
        weakest: The classes with the lowest recall, among those with a missed image.
        short_of_training: The names of those that have fewer training images than the median class, or as many.
        missing_held_out: For each class whose recall is uncertain, about how many more held-out images would bring
            its interval within `TARGET_INTERVAL_RADIUS`. The largest number comes first.
    """

    weakest: list[WeakClass]
    short_of_training: list[str]
    missing_held_out: dict[str, int]


def analyze_classes(evaluator: Evaluator, scores: Scores, training_counts: Sequence[int]) -> ClassAnalysis:
    class_names, class_scores = list(scores["per_class"]), list(scores["per_class"].values())
    recalls = {index: row["recall"] for index, row in enumerate(class_scores) if row["recall"] is not None}
    weakest_indices = [index for index in sorted(recalls, key=recalls.__getitem__) if recalls[index] < 1]
    confusions: dict[int, Counter[int]] = {index: Counter() for index in weakest_indices[:MAX_WEAK_CLASSES]}
    for true_classes, predicted_classes in evaluator.list_labels():
        for missed_class in confusions.keys() & set(true_classes) - set(predicted_classes):
            confusions[missed_class].update(set(predicted_classes) - set(true_classes))
    weakest = [
        WeakClass(
            class_names[index],
            class_scores[index],
            training_counts[index],
            class_names[max(counts, key=counts.__getitem__)] if counts else None,
        )
        for index, counts in confusions.items()
    ]
    median_count = np.median(training_counts)
    missing_counts = {name: _count_missing_images(row) for name, row in scores["per_class"].items()}
    return ClassAnalysis(
        weakest,
        [weak_class.name for weak_class in weakest if weak_class.training_count <= median_count],
        {name: count for name, count in Counter(missing_counts).most_common() if count},
    )


def _count_missing_images(class_scores: ClassScores) -> int:
    """An interval's width is inversely proportional to the square root of the sample count."""
    if not (interval := class_scores.get("recall_interval")):
        return math.ceil((Z_95 / 2 / TARGET_INTERVAL_RADIUS) ** 2)  # enough for any recall
    radius = (interval[1] - interval[0]) / 2
    return max(0, math.ceil(class_scores["count"] * ((radius / TARGET_INTERVAL_RADIUS) ** 2 - 1)))
