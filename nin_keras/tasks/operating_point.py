"""Fitting decision thresholds that give a requested recall on new images."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nin_keras.config.model_spec import ModelSpec, OperatingPoint, get_default_thresholds
from nin_keras.errors import NINError
from nin_keras.tasks import get_task
from nin_keras.tasks.base import Task
from nin_keras.tasks.classification import ClassificationTask
from nin_keras.utils.names import match_classes

CONFIDENCE = 0.8  # the probability that the recall on new images reaches the target
MIN_THRESHOLD = 1e-20
# Runtimes differ slightly, so a threshold keeps this relative distance from the images that it is fitted to.
THRESHOLD_MARGIN = 0.01
MAX_FITTING_ROUNDS = 20
THRESHOLD_SAMPLES_FILE = "threshold_samples.npz"


class ThresholdSamples(NamedTuple):
    """A model's probabilities for images that gave it no gradient and give no score, with their labels and groups."""

    probabilities: np.ndarray
    labels: np.ndarray
    group_ids: np.ndarray

    def serialize(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, probabilities=self.probabilities, labels=self.labels, group_ids=self.group_ids)
        return buffer.getvalue()

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**arrays)


def count_required_samples(recall: float) -> int:
    """Return the fewest images of a class with which a threshold reaches `recall` with probability `CONFIDENCE`."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(recall))


def count_allowed_misses(sample_count: int, recall: float) -> int:
    """Return how many of `sample_count` independent images a threshold may miss.

    With the threshold at the lowest score but `k`, the recall is below the target only if at most `k` of the images
    fall in the lowest `1 - recall` of all scores. That is a binomial probability, whatever the scores' distribution.
    """
    from scipy import special

    miss_counts = np.arange(sample_count)
    return max(0, int((special.bdtr(miss_counts, sample_count, 1 - recall) <= 1 - CONFIDENCE).sum()) - 1)


def get_target_indices(target_recall: Mapping[str, float], class_names: Sequence[str], task: Task) -> dict[int, float]:
    """Return `target_recall` by class index. Raise `NINError` for an unknown class, or a task without classes."""
    if not isinstance(task, ClassificationTask):
        raise NINError(f"`target_recall` does not apply to the task {task.name!r}. Remove it.")
    class_indices = match_classes(list(target_recall), class_names, "`target_recall`", "the model")
    return dict(zip(class_indices.tolist(), target_recall.values(), strict=True))


def check_sample_count(class_name: str, recall: float, sample_count: int, remedy: str) -> None:
    if sample_count < (required_count := count_required_samples(recall)):
        raise NINError(
            f"A recall of {recall:g} for {class_name!r} needs at least {required_count} images of that class that the "
            f"model is neither trained nor scored on, and there are {sample_count}. {remedy}"
        )


def fit_operating_point(
    spec: ModelSpec, task_name: str, samples: ThresholdSamples, target_recall: Mapping[str, float], remedy: str
) -> ModelSpec:
    """Return `spec` with thresholds for `target_recall`, which replaces any earlier target.

    Args:
        spec: The model's spec.
        task_name: The model's task.
        samples: The images to fit to.
        target_recall: The recall to reach, by class name.
        remedy: How the caller's user can provide more images, for the error message.
    """
    default_thresholds = get_default_thresholds(spec.thresholds, spec.operating_point)
    task = get_task(task_name, default_thresholds)
    recalls = get_target_indices(target_recall, spec.class_names, task)
    assert isinstance(task, ClassificationTask)
    for class_index, recall in recalls.items():
        sample_count = int(task.has_class(samples.labels, class_index).sum())
        check_sample_count(spec.class_names[class_index], recall, sample_count, remedy)

    # With one label per image, lowering one class's threshold takes images from the others, so theirs must follow.
    thresholds = task.get_thresholds(len(spec.class_names))
    for round_index in itertools.count():
        previous_thresholds = list(thresholds)
        for class_index, recall in recalls.items():
            threshold = _fit_threshold(replace(task, thresholds=tuple(thresholds)), samples, class_index, recall)
            thresholds[class_index] = min(threshold, thresholds[class_index]) if round_index else threshold
        if thresholds == previous_thresholds:
            break
        if round_index == MAX_FITTING_ROUNDS or min(thresholds) < MIN_THRESHOLD:
            raise NINError(f"No thresholds give this model the recall {dict(target_recall)}. Lower or remove a target.")
    operating_point = OperatingPoint(
        target_recall={spec.class_names[class_index]: recall for class_index, recall in recalls.items()},
        default_thresholds=list(default_thresholds) if default_thresholds else None,
    )
    return replace(spec, thresholds=tuple(thresholds), operating_point=operating_point)


def _fit_threshold(task: ClassificationTask, samples: ThresholdSamples, class_index: int, recall: float) -> float:
    """Return the class's threshold. It rises above the one in `task` only as far as that removes false positives."""
    critical_thresholds = task.compute_critical_thresholds(samples.probabilities.astype("float64"), class_index)
    is_positive = task.has_class(samples.labels, class_index)
    # The images of a group are not independent, so the fraction that may be missed follows from the group count.
    group_count = len(np.unique(samples.group_ids[is_positive]))
    miss_count = count_allowed_misses(group_count, recall) * is_positive.sum() // group_count
    upper_bound = (1 - THRESHOLD_MARGIN) * np.sort(critical_thresholds[is_positive])[miss_count]
    rejected_negatives = critical_thresholds[~is_positive & (critical_thresholds < upper_bound)]
    current_threshold = task.get_thresholds(samples.probabilities.shape[1])[class_index]
    return float(min(upper_bound, max(current_threshold, (1 + THRESHOLD_MARGIN) * rejected_negatives.max(initial=0))))
