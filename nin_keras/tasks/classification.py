"""What the multiclass and multi-label tasks share."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.config.resolution import TaskSettings
from nin_keras.runs.records import Evaluation, Scores
from nin_keras.tasks.base import Evaluator, LabelSet, MetricSpec, ReportSection, Task
from nin_keras.tasks.class_labels import concatenate_labels, convert_to_labels, encode_multi_hot
from nin_keras.tasks.classification_evaluator import ClassificationEvaluator
from nin_keras.tasks.weak_classes import analyze_classes
from nin_keras.uncertainty.calibration import Calibration
from nin_keras.utils.arrays import Tensor
from nin_keras.utils.console import format_percent, format_table

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
PROBE_LOGIT_SCALE = 10.0  # roughly converts a ridge regression's outputs, from 0 to 1, to logits
CLASS_METRICS = ("precision", "recall")
PRINTED_THRESHOLDS = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)


@dataclass(frozen=True)
class ClassificationTask(Task):
    """Labels and predicted labels have the same form: a class index per image, or a multi-hot row."""

    primary_metric = MetricSpec("accuracy", higher_is_better=True, quantization_tolerance=0.005, format_spec=".2%")
    output_name = "probabilities"
    min_class_count = 2
    settings = TaskSettings()
    label_error_margin = 0.8

    def parse_label_arrays(self, arrays: Mapping[str, tuple[Any, int]], class_names: list[str]) -> LabelSet:
        """The result has the task that the arrays' shape implies."""
        from nin_keras.tasks import infer_task_from_labels

        parts = [
            convert_to_labels(labels, image_count, name, len(class_names) or None)
            for name, (labels, image_count) in arrays.items()
        ]
        labels = concatenate_labels(parts, " and ".join(arrays))
        task = infer_task_from_labels(labels)
        if class_names:
            return LabelSet(task, labels, class_names, has_class_names=True)
        if labels.ndim == 2:
            class_numbers = np.arange(labels.shape[1])
        else:  # the numbers that occur become the names, so labels may start at 1
            class_numbers, labels = np.unique(labels, return_inverse=True)
        return LabelSet(task, labels, list(map(str, class_numbers)), has_class_names=False)

    def encode_targets(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return encode_multi_hot(labels, class_count)

    def encode_tensor_targets(self, labels: Tensor, class_count: int) -> Tensor:
        """`encode_targets`, using `keras.ops`."""
        from keras import ops

        if class_count == 1:
            return ops.cast(ops.reshape(labels, (-1, 1)), "float32")
        if len(labels.shape) == 1 or labels.shape[-1] == 1:
            return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), class_count, dtype="float32")
        return ops.cast(labels, "float32")

    def calibrate_probe(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        fitted = self.fit_calibration(PROBE_LOGIT_SCALE * (outputs - 0.5), targets, weights)
        scale = fitted.scale * PROBE_LOGIT_SCALE
        return Calibration(scale, fitted.offsets - 0.5 * scale, fitted.loss)

    @abstractmethod
    def fit_calibration(
        self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> Calibration:
        """Fit temperature scaling, with an offset per class if the task needs one."""

    @abstractmethod
    def compute_cross_entropy(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return each sample's cross-entropy, in NumPy."""

    @abstractmethod
    def compute_soft_targets(
        self, probabilities: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a teacher's targets for the classes at `class_indices`, and whether each image belongs to those."""

    @abstractmethod
    def list_classes(self, label: np.ndarray) -> list[int]:
        """Return the class indices in one sample's label."""

    @abstractmethod
    def compute_sample_accuracy(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        """Return each sample's accuracy, from 0 to 1."""

    @abstractmethod
    def compute_label_error_margin(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return how strongly the model contradicts each sample's label, from 0 to 1."""

    @abstractmethod
    def compute_baseline_accuracy(self, labels: np.ndarray) -> float:
        """Return the accuracy of the best constant prediction."""

    @abstractmethod
    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probabilities whose calibration is measured, in the shape of the labels."""

    @abstractmethod
    def compute_outcomes(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        """Return whether the event behind each value of `compute_confidence` occurred."""

    @abstractmethod
    def select_class(self, values: np.ndarray, predicted_labels: np.ndarray, class_index: int) -> np.ndarray:
        """Return those of `values`, in the shape of `compute_confidence`, that are about one class."""

    @abstractmethod
    def has_class(self, labels: np.ndarray, class_index: int) -> np.ndarray:
        """Return whether each label includes the class."""

    @abstractmethod
    def get_thresholds(self, class_count: int) -> list[float]:
        """Return `thresholds`, or else the values that the decision rule has by default."""

    @abstractmethod
    def compute_critical_thresholds(self, probabilities: np.ndarray, class_index: int) -> np.ndarray:
        """Return, for each sample, the class's threshold below which that class is predicted."""

    def rank_labels(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
        """Return the position of each sample's class in the ranking, from 0, or None if it has no single class."""
        return None

    def extend_scores(self, scores: Scores, labels: np.ndarray, confidence: np.ndarray) -> None:
        """Add the metrics that only this task has."""

    def create_evaluator(self, class_names: Sequence[str]) -> Evaluator:
        return ClassificationEvaluator(self, class_names)

    def format_evaluation(self, evaluation: Evaluation) -> list[str]:
        class_rows = [
            {"class": name, **scores, **{metric: format_class_metric(scores, metric) for metric in CLASS_METRICS}}
            for name, scores in evaluation["per_class"].items()
        ]
        class_formats = {"class": "", "precision": "s", "recall": "s", "count": ",", "average_precision": ".3f"}
        class_formats |= {"threshold": ".2f", "calibration_error": ".1%"}
        calibration_line = f"The calibration error is {100 * evaluation['calibration_error']:.1f} points."
        if "unfamiliar" in evaluation:
            calibration_line += f" {evaluation['unfamiliar']:.1%} of the images are unfamiliar."
        threshold_rows = [_format_threshold_row(evaluation, name) for name in evaluation["per_class"]]
        return [
            *format_table(class_rows, class_formats),
            "The ranges are 95% intervals.",
            "",
            calibration_line,
            "",
            "False negative rate / false positive rate, in %, at each threshold (--json has more):",
            *format_table(threshold_rows, {"class": "", **dict.fromkeys(map(str, PRINTED_THRESHOLDS), "s")}),
        ]

    def describe_outputs(self, class_names: Sequence[str], scores: Scores | None) -> tuple[str, dict[str, list[str]]]:
        decision_rule, columns = self.describe_decision_rule(len(class_names))
        if scores:
            class_scores = [scores["per_class"][name] for name in class_names]
            columns["Precision"] = [format_class_metric(row, "precision") for row in class_scores]
            columns["Recall"] = [format_class_metric(row, "recall") for row in class_scores]
            columns["Images scored"] = [f"{row['count']:,}" for row in class_scores]
        return decision_rule, columns

    @abstractmethod
    def describe_decision_rule(self, class_count: int) -> tuple[str, dict[str, list[str]]]:
        """Return the rule as a sentence, and a `Threshold` column if it uses thresholds."""

    def build_report_sections(self, evaluator: Evaluator) -> list[ReportSection]:
        assert isinstance(evaluator, ClassificationEvaluator)
        formatters = {"format_class_metric": format_class_metric}
        weak_classes = {"analyze_classes": functools.partial(analyze_classes, evaluator), **formatters}
        reliability = {"bins": evaluator.compute_reliability_bins()}
        return [
            ReportSection("Weakest classes", TEMPLATE_DIRECTORY / "weak_classes.html", weak_classes, is_summary=True),
            ReportSection("Classes", TEMPLATE_DIRECTORY / "classes.html", formatters),
            ReportSection("Confidence", TEMPLATE_DIRECTORY / "confidence.html", reliability),
            ReportSection("Choosing a threshold", TEMPLATE_DIRECTORY / "thresholds.html", evaluator.compute_details()),
            ReportSection("Most confident errors", TEMPLATE_DIRECTORY / "misclassifications.html"),
            ReportSection("Training labels to check", TEMPLATE_DIRECTORY / "label_issues.html"),
        ]


def format_accuracy(scores: Scores) -> str:
    low, high = scores["interval"]
    groups = f" in {scores['groups']:,} groups" if scores["groups"] < scores["count"] else ""
    interval = f"95% interval {low:.1%} to {high:.1%}"
    return f"accuracy {scores['accuracy']:.2%} on {scores['count']:,} images{groups} ({interval})"


def format_class_metric(class_scores: Mapping[str, Any], metric_name: str) -> str:
    """Return a class's precision or recall, with its interval if it has one."""
    value, interval = class_scores[metric_name], class_scores.get(f"{metric_name}_interval")
    return format_percent(value) + (f" ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})" if interval else "")


def format_warnings(scores: Scores, is_at_chance: bool) -> str:
    """Return the end of a summary, which follows the baseline's score."""
    text = ", so this is no better than chance" if is_at_chance else ""
    if independent := scores.get("without_look_alikes"):
        duplicate_count = scores["count"] - independent["count"]
        result = "none is left" if independent["accuracy"] is None else f"it is {independent['accuracy']:.2%}"
        text += f". Without the {duplicate_count:,} that resembled training images, {result}"
    return f"{text}."


def _format_threshold_row(evaluation: Evaluation, class_name: str) -> dict[str, str]:
    def format_rate(count: int, total: int) -> str:
        return f"{100 * count / total:.1f}" if total else "-"

    curve, positive_count = evaluation["tradeoff"], evaluation["per_class"][class_name]["count"]
    negative_count, row = evaluation["count"] - positive_count, {"class": class_name}
    for threshold, false_negatives, false_positives in zip(
        curve["thresholds"], curve["missed"][class_name], curve["falsely_caught"][class_name], strict=True
    ):
        row[str(threshold)] = (
            f"{format_rate(false_negatives, positive_count)}/{format_rate(false_positives, negative_count)}"
        )
    return row
