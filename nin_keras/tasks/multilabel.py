"""Multi-label classification: any number of labels per image, or none. Labels are multi-hot rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nin_keras.config.resolution import TaskSettings
from nin_keras.metrics.classification import compute_average_precision
from nin_keras.runs.records import Scores
from nin_keras.tasks.base import LabelSet, Postprocessing, Task
from nin_keras.tasks.class_labels import encode_multi_hot
from nin_keras.tasks.classification import ClassificationTask, format_accuracy, format_warnings
from nin_keras.uncertainty.calibration import Calibration, fit_calibration
from nin_keras.utils.arrays import Tensor

DEFAULT_THRESHOLD, MIN_THRESHOLD = 0.5, 0.15


@dataclass(frozen=True)
class MultilabelTask(ClassificationTask):
    """A sample's accuracy is the Jaccard index of its true and predicted labels: their intersection over their union.

    Near-duplicates are searched for among all samples, since two frames may differ in one label and share the others.
    """

    name = "multilabel"
    description = "any number of labels per image"
    activation = "sigmoid"
    multi_label = True
    # `class_relu` would keep every probability above 0.5. Several objects in one image are small, so they need pixels.
    settings = TaskSettings(unsupported=frozenset({"class_relu"}), backbone_image_size=384)

    def get_thresholds(self, class_count: int) -> list[float]:
        return list(self.thresholds or [DEFAULT_THRESHOLD] * class_count)

    def convert_labels(self, label_set: LabelSet, source: str) -> LabelSet:
        return label_set._replace(task=self, labels=encode_multi_hot(label_set.labels, len(label_set.class_names)) > 0)

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """A sample's stratum is its rarest class. Samples without a label have the stratum after the last class."""
        rarest_first = np.argsort(labels.sum(axis=0), kind="stable")
        return np.where(labels.any(axis=1), rarest_first[labels[:, rarest_first].argmax(axis=1)], labels.shape[1])

    def count_classes(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return labels.sum(axis=0)

    def remap_labels(self, labels: np.ndarray, class_indices: np.ndarray, class_count: int) -> np.ndarray:
        return super().remap_labels(encode_multi_hot(labels, len(class_indices)) > 0, class_indices, class_count)

    def remove_classes(self, labels: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return labels & is_kept, np.ones(len(labels), bool)

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets >= np.array(self.get_thresholds(targets.shape[-1]), "float32")

    def compute_loss(self, labels: Tensor, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
        import keras

        # Keras's own smoothing would give every absent class half of `label_smoothing`, which dominates a rare label.
        class_count = logits.shape[-1]
        hard_targets = self.encode_tensor_targets(labels, class_count)
        targets = (1 - label_smoothing) * hard_targets + label_smoothing / max(2, class_count)
        return keras.losses.binary_crossentropy(targets, keras.ops.cast(logits, "float32"), from_logits=True)

    def compute_sample_metric(self, labels: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        is_true, is_predicted = self.encode_tensor_targets(labels, logits.shape[-1]) >= 0.5, logits >= 0
        intersection = ops.sum(ops.cast(ops.logical_and(is_true, is_predicted), "float32"), -1)
        union = ops.sum(ops.cast(ops.logical_or(is_true, is_predicted), "float32"), -1)
        return ops.where(union > 0, intersection / ops.maximum(union, 1), 1.0)

    def get_compile_arguments(self) -> dict[str, Any]:
        return {"loss": "binary_crossentropy", "metrics": ["accuracy"]}

    def fit_calibration(
        self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> Calibration:
        return fit_calibration(self, logits, targets, weights, expected_offsets=np.zeros(logits.shape[1]))

    def fit_postprocessing(
        self, logits: np.ndarray, labels: np.ndarray, balance_offsets: np.ndarray | None
    ) -> Postprocessing:
        if not len(logits):
            return Postprocessing()
        calibration = self.fit_calibration(logits, self.encode_targets(labels, logits.shape[1]))
        return Postprocessing(calibration, _fit_f1_thresholds(self.apply_activation(calibration(logits))))

    def compute_cross_entropy(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return (np.logaddexp(0, logits) - targets * logits).sum(axis=-1)

    def compute_soft_targets(
        self, probabilities: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return probabilities[:, class_indices], np.ones(len(probabilities), bool)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def build_label_outputs(self, outputs: Tensor, class_names: Sequence[bytes]) -> dict[str, Tensor]:
        """`labels` has an entry per class, since request batching needs a fixed shape with the batch first."""
        import tensorflow as tf

        return {
            **super().build_label_outputs(outputs, class_names),
            "confidence": tf.reduce_max(outputs, axis=1),
            "labels": tf.where(outputs >= self.get_thresholds(len(class_names)), class_names, b""),
        }

    def decode_labels(self, outputs: np.ndarray, class_names: Sequence[str]) -> list[list[str]]:
        return [[class_names[index] for index in self.list_classes(label)] for label in self.decode_targets(outputs)]

    def decode_prediction(self, outputs: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
        (labels,) = self.decode_labels(outputs[None], class_names)
        return {**super().decode_prediction(outputs, class_names), "labels": labels}

    def list_classes(self, label: np.ndarray) -> list[int]:
        return np.flatnonzero(label).tolist()

    def compute_sample_accuracy(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        intersection, union = (labels & predicted_labels).sum(axis=1), (labels | predicted_labels).sum(axis=1)
        return np.where(union > 0, intersection / np.maximum(union, 1), 1.0)

    def compute_label_error_margin(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return np.maximum(2 * np.abs(labels - probabilities).max(axis=1) - 1, 0)

    def compute_baseline_accuracy(self, labels: np.ndarray) -> float:
        return float(self.compute_sample_accuracy(labels, labels.mean(axis=0) > 0.5).mean())

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def compute_outcomes(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        return labels

    def select_class(self, values: np.ndarray, predicted_labels: np.ndarray, class_index: int) -> np.ndarray:
        return values[:, class_index]

    def has_class(self, labels: np.ndarray, class_index: int) -> np.ndarray:
        return labels[:, class_index]

    def compute_critical_thresholds(self, probabilities: np.ndarray, class_index: int) -> np.ndarray:
        return probabilities[:, class_index]

    def select_scoring_task(self, data_task: Task, source: str) -> Task:
        """A sigmoid model without fitted thresholds may have been trained on one label per image."""
        return self if self.thresholds else data_task

    def extend_scores(self, scores: Scores, labels: np.ndarray, confidence: np.ndarray) -> None:
        average_precisions = list(map(compute_average_precision, labels.T, confidence.T))
        thresholds = self.get_thresholds(labels.shape[1])
        for index, class_scores in enumerate(scores["per_class"].values()):
            class_scores["average_precision"], class_scores["threshold"] = average_precisions[index], thresholds[index]
        defined_values = [value for value in average_precisions if value is not None]
        scores["mean_average_precision"] = float(np.mean(defined_values or [0.0]))

    def is_at_chance(self, scores: Scores) -> bool:
        chance = _compute_chance_precision(scores)
        standard_error = math.sqrt(chance * (1 - chance) / scores["count"])
        return chance < 1 and scores["mean_average_precision"] <= chance + min(2 * standard_error, (1 - chance) / 4)

    def format_title(self, scores: Scores, split: str) -> str:
        return f"{scores['mean_average_precision']:.3f} {split} mean average precision"

    def format_summary(self, scores: Scores) -> str:
        return (
            f"mean average precision {scores['mean_average_precision']:.3f}, and {format_accuracy(scores)} as the "
            f"overlap of true and predicted labels. Guessing gives {_compute_chance_precision(scores):.3f} and "
            f"{scores['baseline']:.2%}{format_warnings(scores, self.is_at_chance(scores))}"
        )

    def describe_decision_rule(self, class_count: int) -> tuple[str, dict[str, list[str]]]:
        thresholds = [f"{threshold:.3g}" for threshold in self.get_thresholds(class_count)]
        return "An image has each label whose probability reaches its threshold.", {"Threshold": thresholds}


def _fit_f1_thresholds(probabilities: np.ndarray) -> list[float]:
    """Return the threshold that maximizes each class's F1 score, which is half of that maximum.

    The score is estimated from calibrated probabilities, which are less noisy than the labels.
    """
    expected_true_positives = np.cumsum(-np.sort(-probabilities, axis=0), axis=0)
    predicted_positives = np.arange(1, len(probabilities) + 1)[:, None]
    half_f1 = expected_true_positives / (predicted_positives + expected_true_positives[-1])
    return [round(max(threshold, MIN_THRESHOLD), 2) for threshold in half_f1.max(axis=0).tolist()]


def _compute_chance_precision(scores: Scores) -> float:
    """Return the mean average precision of random scores, which is the mean frequency of the classes."""
    counts = [class_scores["count"] for class_scores in scores["per_class"].values() if class_scores["count"]]
    return float(np.mean(counts or [0])) / scores["count"]
