"""The evaluator of both classification tasks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nin_keras.metrics.classification import ReliabilityBins, compute_calibration_error, compute_reliability_bins
from nin_keras.metrics.intervals import compute_effective_sample_count, compute_wilson_interval, estimate_proportion
from nin_keras.runs.records import ClassScores, Scores, ThresholdCurve
from nin_keras.tasks.base import ALL_SAMPLES, Evaluator, Misclassification

if TYPE_CHECKING:
    from nin_keras.tasks.classification import ClassificationTask

LOWER_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
CURVE_THRESHOLDS = (*LOWER_THRESHOLDS, 0.5, *(round(1 - threshold, 3) for threshold in reversed(LOWER_THRESHOLDS)))


class SampleResults(NamedTuple):
    """Arrays with an entry per sample."""

    labels: np.ndarray
    predicted_labels: np.ndarray
    confidence: np.ndarray
    label_error_margin: np.ndarray
    accuracy: np.ndarray


class ClassificationEvaluator(Evaluator):
    """It keeps a histogram in place of the probabilities, so a multiclass task's memory is linear in the samples."""

    def __init__(self, task: "ClassificationTask", class_names: Sequence[str]) -> None:
        self.task = task
        self.class_names = class_names
        self._batches: list[SampleResults] = []
        self._rank_counts = np.zeros(len(class_names), "int64")  # how many samples have their class at each rank
        # Indexed by whether the sample has the class, the class, and how many thresholds its probability reaches.
        self._score_histogram = np.zeros((2, len(class_names), len(CURVE_THRESHOLDS) + 1), "int64")

    def update(self, labels: np.ndarray, outputs: np.ndarray) -> None:
        task, class_count = self.task, len(self.class_names)
        predicted_labels = task.decode_targets(outputs)
        margin = task.compute_label_error_margin(labels, outputs)
        accuracy = task.compute_sample_accuracy(labels, predicted_labels)
        self._batches.append(
            SampleResults(labels, predicted_labels, task.compute_confidence(outputs), margin, accuracy)
        )
        if (ranks := task.rank_labels(labels, outputs)) is not None:
            self._rank_counts += np.bincount(ranks, minlength=class_count)
        is_positive = task.encode_targets(labels, class_count).astype(int)
        bin_indices = np.searchsorted(np.array(CURVE_THRESHOLDS, "float32"), outputs, side="right")
        np.add.at(self._score_histogram, (is_positive, np.arange(class_count), bin_indices), 1)

    @property
    def samples(self) -> SampleResults:
        if len(self._batches) > 1:
            self._batches = [SampleResults(*map(np.concatenate, zip(*self._batches, strict=True)))]
        return self._batches[0]

    def compute_primary_metric(self, positions: np.ndarray | slice = ALL_SAMPLES) -> float:
        return float(self.samples.accuracy[positions].mean())

    def compute_scores(self, group_ids: np.ndarray | None = None) -> Scores:
        task, samples = self.task, self.samples
        group_ids = np.arange(len(samples.labels)) if group_ids is None else group_ids
        outcomes = task.compute_outcomes(samples.labels, samples.predicted_labels)
        per_class = self._compute_class_scores(outcomes, group_ids)
        recalls = [scores["recall"] for scores in per_class.values() if scores["recall"] is not None]
        accuracy = float(samples.accuracy.mean())
        scores = Scores(
            accuracy=accuracy,
            balanced_accuracy=float(np.mean(recalls or [0.0])),
            count=len(samples.labels),
            groups=len(np.unique(group_ids)),
            interval=compute_wilson_interval(accuracy, compute_effective_sample_count(samples.accuracy, group_ids)),
            baseline=task.compute_baseline_accuracy(samples.labels),
            calibration_error=compute_calibration_error(samples.confidence, outcomes),
            per_class=per_class,
        )
        task.extend_scores(scores, samples.labels, samples.confidence)
        return scores

    def _compute_class_scores(self, outcomes: np.ndarray, group_ids: np.ndarray) -> dict[str, ClassScores]:
        task, samples, per_class = self.task, self.samples, {}
        for index, name in enumerate(self.class_names):
            is_true, is_predicted = (
                task.has_class(samples.labels, index),
                task.has_class(samples.predicted_labels, index),
            )
            precision, precision_interval = estimate_proportion(is_true[is_predicted], group_ids[is_predicted])
            recall, recall_interval = estimate_proportion(is_predicted[is_true], group_ids[is_true])
            class_confidence = task.select_class(samples.confidence, samples.predicted_labels, index)
            class_outcomes = task.select_class(outcomes, samples.predicted_labels, index)
            per_class[name] = ClassScores(
                count=int(is_true.sum()),
                precision=precision,
                recall=recall,
                precision_interval=precision_interval,
                recall_interval=recall_interval,
                calibration_error=compute_calibration_error(class_confidence, class_outcomes)
                if len(class_confidence)
                else None,
            )
        return per_class

    def compute_top_k_accuracy(self, k: int) -> float:
        if not self._rank_counts.any():
            return super().compute_top_k_accuracy(k)
        return float(self._rank_counts[:k].sum() / self._rank_counts.sum())

    def list_labels(self) -> list[tuple[list[int], list[int]]]:
        pairs = zip(self.samples.labels, self.samples.predicted_labels, strict=True)
        return [(self.task.list_classes(label), self.task.list_classes(predicted)) for label, predicted in pairs]

    def compute_reliability_bins(self) -> ReliabilityBins:
        samples = self.samples
        return compute_reliability_bins(
            samples.confidence, self.task.compute_outcomes(samples.labels, samples.predicted_labels)
        )

    def compute_details(self) -> dict[str, Any]:
        negatives_below, positives_below = self._score_histogram.cumsum(axis=2)
        false_negatives = positives_below[:, :-1]
        false_positives = negatives_below[:, -1:] - negatives_below[:, :-1]
        curve = ThresholdCurve(
            thresholds=list(CURVE_THRESHOLDS),
            missed=dict(zip(self.class_names, false_negatives.tolist(), strict=True)),
            falsely_caught=dict(zip(self.class_names, false_positives.tolist(), strict=True)),
        )
        return {"tradeoff": curve}

    def find_misclassifications(self, sample_indices: np.ndarray, min_margin: float = 0.0) -> list[Misclassification]:
        samples, margins = self.samples, self.samples.label_error_margin
        positions = np.flatnonzero((samples.accuracy < 1) & (margins >= min_margin))
        return [
            Misclassification(
                int(sample_indices[position]),
                self.task.list_classes(samples.labels[position]),
                self.task.list_classes(samples.predicted_labels[position]),
                float(margins[position]),
            )
            for position in positions[np.argsort(-margins[positions], kind="stable")]
        ]
