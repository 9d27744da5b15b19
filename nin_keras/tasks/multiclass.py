"""Multiclass classification: exactly one label per image. Labels are class indices."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nin_keras.errors import NINError
from nin_keras.runs.records import Scores
from nin_keras.tasks.base import Evaluator, LabelSet, Postprocessing, ReportSection, Task
from nin_keras.tasks.classification import TEMPLATE_DIRECTORY, ClassificationTask, format_accuracy, format_warnings
from nin_keras.tasks.classification_evaluator import ClassificationEvaluator
from nin_keras.uncertainty.calibration import Calibration, fit_calibration
from nin_keras.utils.arrays import Tensor

# The summary adds balanced accuracy if the largest class is more than this many times the smallest.
IMBALANCE_RATIO = 1.25


@dataclass(frozen=True)
class MulticlassTask(ClassificationTask):
    """The label is the class with the highest probability or, with `thresholds`, the highest ratio to its threshold."""

    name = "multiclass"
    description = "one label per image"
    activation = "softmax"
    multi_label = False
    ood_uses_logit_margin = True

    def convert_labels(self, label_set: LabelSet, source: str) -> LabelSet:
        raise NINError(f"Some images of {source} have several labels or none. Remove --no-multi-label or --task.")

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def get_duplicate_partitions(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def count_classes(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        return np.bincount(labels, minlength=class_count)

    def remap_labels(self, labels: np.ndarray, class_indices: np.ndarray, class_count: int) -> np.ndarray:
        return class_indices[labels]

    def remove_classes(self, labels: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return labels, is_kept[labels]

    def merge_labels(self, labels: np.ndarray, new_labels: np.ndarray, is_covered: np.ndarray) -> np.ndarray:
        return new_labels

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        return self.compute_decision_scores(targets).argmax(axis=-1)

    def compute_loss(self, labels: Tensor, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
        import keras

        targets, logits = self.encode_tensor_targets(labels, logits.shape[-1]), keras.ops.cast(logits, "float32")
        return keras.losses.categorical_crossentropy(targets, logits, from_logits=True, label_smoothing=label_smoothing)

    def compute_sample_metric(self, labels: Tensor, logits: Tensor) -> Tensor:
        from keras import ops

        true_labels = ops.argmax(self.encode_tensor_targets(labels, logits.shape[-1]), axis=-1)
        return ops.cast(ops.equal(true_labels, ops.argmax(logits, axis=-1)), "float32")

    def get_compile_arguments(self) -> dict[str, Any]:
        return {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}

    def compute_chance_level(self, labels: np.ndarray, is_balanced: bool) -> float:
        return self.compute_baseline_accuracy(np.unique(labels) if is_balanced else labels)

    def fit_calibration(
        self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
    ) -> Calibration:
        return fit_calibration(self, logits, targets, weights)

    def fit_postprocessing(
        self, logits: np.ndarray, labels: np.ndarray, balance_offsets: np.ndarray | None
    ) -> Postprocessing:
        if len(logits):
            targets = self.encode_targets(labels, logits.shape[1])
            calibration = fit_calibration(self, logits, targets, expected_offsets=balance_offsets)
        elif balance_offsets is not None:
            calibration = Calibration(1.0, balance_offsets)
        else:
            return Postprocessing()
        # The thresholds cancel the offsets in the decision rule, so that calibration changes no label.
        thresholds = self.apply_activation(calibration.offsets).tolist() if calibration.offsets.any() else None
        return Postprocessing(calibration, thresholds)

    def compute_cross_entropy(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return -(targets * _compute_log_softmax(logits)).sum(axis=-1)

    def compute_soft_targets(
        self, probabilities: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Decision scores lack a balanced teacher's class prior, which the student's calibration would add again.
        scores = self.compute_decision_scores(probabilities)[:, class_indices] + 1e-9
        return scores / scores.sum(axis=1, keepdims=True), np.isin(self.decode_targets(probabilities), class_indices)

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(_compute_log_softmax(logits))

    def compute_decision_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the normalized ratios of the probabilities `outputs` to the thresholds."""
        if not self.thresholds:
            return outputs
        ratios = outputs / np.array(self.thresholds, "float32")
        return ratios / np.maximum(ratios.sum(axis=-1, keepdims=True), 1e-30)  # int8 may round all to 0

    def compute_decision_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits - np.log(np.array(self.thresholds, "float32")) if self.thresholds else logits

    def compute_heatmap_baseline(self, class_maps: np.ndarray, class_index: int) -> np.ndarray:
        """The softmax ignores what all classes share, so the baseline is each cell's mean over the classes."""
        return class_maps.mean(axis=-1)

    def build_label_outputs(self, outputs: Tensor, class_names: Sequence[bytes]) -> dict[str, Tensor]:
        import tensorflow as tf

        class_indices = tf.argmax(outputs / self.thresholds if self.thresholds else outputs, axis=1)
        return {
            "label": tf.gather(class_names, class_indices),
            "confidence": tf.gather(outputs, class_indices, batch_dims=1),
        }

    def decode_labels(self, outputs: np.ndarray, class_names: Sequence[str]) -> list[str]:
        return [class_names[index] for index in self.decode_targets(outputs).tolist()]

    def decode_prediction(self, outputs: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
        scores = dict(zip(class_names, outputs.tolist(), strict=True))
        return {"label": class_names[int(self.decode_targets(outputs))], "scores": scores}

    def list_classes(self, label: np.ndarray) -> list[int]:
        return [int(label)]

    def compute_sample_accuracy(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        return (labels == predicted_labels).astype("float64")

    def compute_label_error_margin(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        decision_scores = self.compute_decision_scores(probabilities)
        return decision_scores.max(axis=1) - decision_scores[np.arange(len(labels)), labels]

    def compute_baseline_accuracy(self, labels: np.ndarray) -> float:
        return float(np.bincount(labels).max() / len(labels))

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.take_along_axis(probabilities, self.decode_targets(probabilities)[..., None], axis=-1)[..., 0]

    def compute_outcomes(self, labels: np.ndarray, predicted_labels: np.ndarray) -> np.ndarray:
        return labels == predicted_labels

    def select_class(self, values: np.ndarray, predicted_labels: np.ndarray, class_index: int) -> np.ndarray:
        return values[predicted_labels == class_index]

    def has_class(self, labels: np.ndarray, class_index: int) -> np.ndarray:
        return labels == class_index

    def rank_labels(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        order = np.argsort(-self.compute_decision_scores(probabilities), axis=1, kind="stable")
        return (order == labels[:, None]).argmax(axis=1)

    def get_thresholds(self, class_count: int) -> list[float]:
        return list(self.thresholds or [1 / class_count] * class_count)

    def compute_critical_thresholds(self, probabilities: np.ndarray, class_index: int) -> np.ndarray:
        ratios = probabilities / np.array(self.get_thresholds(probabilities.shape[1]))
        return probabilities[:, class_index] / np.maximum(np.delete(ratios, class_index, axis=1).max(axis=1), 1e-30)

    def select_scoring_task(self, data_task: Task, source: str) -> Task:
        if not isinstance(data_task, MulticlassTask):
            raise NINError(f"The model gives one label per image, and images of {source} have several or none.")
        return self

    def is_at_chance(self, scores: Scores) -> bool:
        counts = [class_scores["count"] for class_scores in scores["per_class"].values() if class_scores["count"]]
        # Balanced accuracy is the mean recall of the classes that have samples, so a constant prediction scores this.
        chance = 1 / (len(counts) if len(counts) > 1 else len(scores["per_class"]))
        standard_error = math.sqrt(sum(chance * (1 - chance) / count for count in counts)) / len(counts)
        standard_error *= math.sqrt(scores["count"] / scores["groups"])  # a group counts as one sample
        return scores["balanced_accuracy"] <= chance + min(2 * standard_error, (1 - chance) / 4)

    def format_title(self, scores: Scores, split: str) -> str:
        return f"{scores['accuracy']:.1%} {split} accuracy"

    def format_summary(self, scores: Scores) -> str:
        counts = [class_scores["count"] for class_scores in scores["per_class"].values() if class_scores["count"]]
        text = format_accuracy(scores)
        if max(counts) > IMBALANCE_RATIO * min(counts):
            text += f", {scores['balanced_accuracy']:.2%} balanced"
        warnings = format_warnings(scores, self.is_at_chance(scores))
        return f"{text}. Always guessing the largest class gives {scores['baseline']:.2%}{warnings}"

    def describe_decision_rule(self, class_count: int) -> tuple[str, dict[str, list[str]]]:
        if not self.thresholds:
            return "The label is the class with the highest probability.", {}
        rule = "The label is the class with the highest ratio of probability to threshold."
        return rule, {"Threshold": [f"{threshold:.3g}" for threshold in self.thresholds]}

    def build_report_sections(self, evaluator: Evaluator) -> list[ReportSection]:
        assert isinstance(evaluator, ClassificationEvaluator)
        pairs = zip(evaluator.samples.labels.tolist(), evaluator.samples.predicted_labels.tolist(), strict=True)
        confusions = ReportSection(
            "Confusions", TEMPLATE_DIRECTORY / "confusions.html", {"pair_counts": Counter(pairs)}
        )
        return [confusions, *super().build_report_sections(evaluator)]


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
