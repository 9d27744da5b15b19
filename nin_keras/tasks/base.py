"""The `Task` interface. Keras is imported only inside the methods that build or run a graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nin_keras.config.resolution import TaskSettings
from nin_keras.config.settings import Settings
from nin_keras.errors import NINError
from nin_keras.runs.records import Evaluation, Scores
from nin_keras.uncertainty.calibration import Calibration
from nin_keras.utils.arrays import Tensor

ALL_SAMPLES = slice(None)


@dataclass(frozen=True)
class MetricSpec:
    """The metric that training logs, the tuner optimizes, and export verification compares.

    Args:
        name: Its key in `Scores`, `history.csv` and `export.json`.
        higher_is_better: Its direction.
        quantization_tolerance: How much worse an int8 file may be than the float model.
        format_spec: How it is printed.
    """

    name: str
    higher_is_better: bool
    quantization_tolerance: float
    format_spec: str = ".4f"

    def format_value(self, value: float) -> str:
        return format(value, self.format_spec)

    @property
    def sign(self) -> int:
        """The factor that makes a higher value the better one."""
        return 1 if self.higher_is_better else -1


class LabelSet(NamedTuple):
    """Labels as `task` represents them. `has_class_names` is false if `class_names` are only numbers."""

    task: "Task"
    labels: np.ndarray
    class_names: list[str]
    has_class_names: bool


class Misclassification(NamedTuple):
    """A sample whose prediction differs from its label. `margin`, from 0 to 1, is how strongly the model disagrees."""

    sample_index: int
    true_classes: list[int]
    predicted_classes: list[int]
    margin: float


class Postprocessing(NamedTuple):
    """What is fitted after training: a correction of the logits, and decision thresholds."""

    calibration: Calibration | None = None
    thresholds: list[float] | None = None


@dataclass(frozen=True)
class ReportSection:
    """A section of `report.html`. `template` is a Jinja file, which gets `context` and that of `report/page.py`."""

    title: str
    template: Path
    context: Mapping[str, Any] = field(default_factory=dict)
    is_summary: bool = False  # whether it opens the report, before the learning curves


class Evaluator(ABC):
    """Accumulates a model's outputs for labeled samples, and computes metrics from them."""

    @abstractmethod
    def update(self, labels: np.ndarray, outputs: np.ndarray) -> None:
        """Add a batch."""

    @abstractmethod
    def compute_primary_metric(self, positions: np.ndarray | slice = ALL_SAMPLES) -> float:
        """Return the primary metric of the samples at `positions`, in the order added. A position may repeat."""

    @abstractmethod
    def compute_scores(self, group_ids: np.ndarray | None = None) -> Scores:
        """Return `count`, the primary metric, and any others. Samples of one group are not independent."""

    def compute_details(self) -> dict[str, Any]:
        """Return further results for `evaluate`, which are too large for `run.json`."""
        return {}

    def compute_top_k_accuracy(self, k: int) -> float:
        """Return the fraction of samples whose class is among the `k` highest-ranked ones."""
        raise NINError("`top_k` applies only to a model that gives one label per image.")

    def list_labels(self) -> list[tuple[list[int], list[int]]]:
        """Return each sample's true and predicted class indices, if the task has classes to predict."""
        return []

    def find_misclassifications(self, sample_indices: np.ndarray, min_margin: float = 0.0) -> list[Misclassification]:
        """Return the wrong predictions, by descending margin. `sample_indices` identifies each added sample."""
        return []


@dataclass(frozen=True)
class Task(ABC):
    """What a model predicts: its labels, head, loss, decoding, metrics and report sections.

    A subclass sets `name`, `description` and `primary_metric`, and implements the three abstract methods. The default
    of every other method suits labels and outputs that are float arrays of shape `(sample_count, class_count)`.
    "Logits" are the outputs before `activation`.

    Args:
        thresholds: A trained model's decision threshold for each class, if it has any.
    """

    name: ClassVar[str]  # stored in runs, models and exports
    description: ClassVar[str]
    primary_metric: ClassVar[MetricSpec]
    activation: ClassVar[str | None] = None
    output_name: ClassVar[str] = "outputs"  # of the main output in every export
    min_class_count: ClassVar[int] = 1
    multi_label: ClassVar[bool | None] = None  # the value of that data setting which the task implies
    settings: ClassVar[TaskSettings] = TaskSettings(
        frozenset(
            {"balance", "class_relu", "companion_loss", "label_smoothing", "skip_easy", "target_recall", "teacher"}
        )
    )
    has_spatial_annotations: ClassVar[bool] = False  # whether training must call `transform_annotations`
    ood_uses_logit_margin: ClassVar[bool] = False
    label_error_margin: ClassVar[float | None] = None  # the least margin for `suspects.csv`, or None for no such file

    thresholds: tuple[float, ...] = ()

    # Data

    def parse_label_arrays(self, arrays: Mapping[str, tuple[Any, int]], class_names: list[str]) -> LabelSet:
        """Validate and concatenate label arrays. `arrays` maps a name such as `y_train` to labels and image count."""
        parts = []
        for name, (labels, image_count) in arrays.items():
            labels = np.asarray(labels)
            if labels.shape[:1] != (image_count,) or labels.dtype.kind not in "uif" or not np.isfinite(labels).all():
                raise NINError(f"{name} must hold finite numbers for each of {image_count} images.")
            parts.append(labels.astype("float32").reshape(image_count, -1))
        output_indices = [str(index) for index in range(parts[0].shape[1])]
        return LabelSet(self, np.concatenate(parts), class_names or output_indices, bool(class_names))

    def convert_labels(self, label_set: LabelSet, source: str) -> LabelSet:
        """Return the labels of another task, as a reader found them in `source`, in this task's form."""
        raise NINError(f"{source} has {label_set.task.name} labels, which the task {self.name!r} cannot use.")

    def get_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return a stratum number per sample. Splits and balanced batches take proportionally from each stratum."""
        return np.zeros(len(labels), "int64")

    def get_duplicate_partitions(self, labels: np.ndarray) -> np.ndarray:
        """Return a number per sample. Near-duplicates are searched for only among samples with the same number."""
        return np.zeros(len(labels), "int64")

    def count_classes(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Return the number of samples that have each class."""
        return np.full(class_count, len(labels))

    def remap_labels(self, labels: np.ndarray, class_indices: np.ndarray, class_count: int) -> np.ndarray:
        """Return `labels` with class `i` renumbered to `class_indices[i]`. A class at -1 must not occur."""
        remapped = np.zeros((len(labels), class_count), labels.dtype)
        remapped[:, class_indices[class_indices >= 0]] = labels[:, class_indices >= 0]
        return remapped

    def remove_classes(self, labels: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `labels` without the classes where `is_kept` is false, and whether each sample can still be scored."""
        return labels, np.ones(len(labels), bool)

    def merge_labels(self, labels: np.ndarray, new_labels: np.ndarray, is_covered: np.ndarray) -> np.ndarray:
        """Return `labels` updated by `new_labels`, from data that has only the classes where `is_covered` is true."""
        return np.where(is_covered, new_labels, labels)

    # Training

    def build_head(self, class_maps: Tensor) -> Tensor:
        """Return the logits from maps of shape `(batch, height, width, class_count)`."""
        from nin_keras.layers import GlobalAveragePooling

        return GlobalAveragePooling(name="logits")(class_maps)

    def transform_annotations(self, labels: Tensor, affine: Tensor) -> Tensor:
        """Return `labels` for the augmented images, using `keras.ops`. `Augmentation` defines `affine`."""
        return labels

    def encode_targets(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Return float32 targets of shape `(sample_count, class_count)`."""
        return labels.astype("float32")

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the labels that `targets`, or a model's outputs, stand for."""
        return targets

    def create_phases[Phase](self, phases: list[Phase], settings: Settings) -> list[Phase]:
        """Return the training phases of a run, given those that the network supplies."""
        return phases

    @abstractmethod
    def compute_loss(self, labels: Tensor, logits: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Return each sample's loss, using `keras.ops`."""

    @abstractmethod
    def compute_sample_metric(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Return each sample's value of the primary metric, using `keras.ops`."""

    def get_compile_arguments(self) -> dict[str, Any]:
        """Return the loss and metrics for `compile` on a finished model, whose outputs have the activation."""
        return {"loss": self.compute_loss}

    def compute_chance_level(self, labels: np.ndarray, is_balanced: bool) -> float | None:
        """Return the training accuracy at which a run counts as stuck, or None to never stop it."""
        return None

    def calibrate_probe(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        """Return the map from a ridge regression's cross-validated `outputs` to logits, with its loss."""
        squared_errors = np.square(outputs - targets).sum(axis=1)
        return Calibration(1.0, np.zeros(targets.shape[1]), float(np.average(squared_errors, weights=weights)))

    def fit_postprocessing(
        self, logits: np.ndarray, labels: np.ndarray, balance_offsets: np.ndarray | None
    ) -> Postprocessing:
        """Fit to held-out samples, of which there may be none.

        `balance_offsets` are the logit offsets that should undo class balancing, or None if training did not balance.
        """
        return Postprocessing()

    # Inference

    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        """Return the model's outputs for `logits`, in NumPy."""
        return logits

    def compute_decision_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the values by which the classes are ranked."""
        return outputs

    def compute_decision_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return `logits`, or class maps, with the decision thresholds applied."""
        return logits

    def compute_heatmap_baseline(self, class_maps: np.ndarray, class_index: int) -> np.ndarray:
        """Return the value that a class map must exceed to show in its heat map."""
        return class_maps[..., class_index].mean()

    def build_serving_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the named outputs of every export. Each has a fixed shape, with the batch first."""
        return {self.output_name: outputs}

    def build_label_outputs(self, outputs: Tensor, class_names: Sequence[bytes]) -> dict[str, Tensor]:
        """Return the further outputs of a SavedModel, which unlike the other formats can hold strings."""
        import tensorflow as tf

        return {"label": tf.gather(class_names, tf.argmax(outputs, axis=1))}

    def decode_labels(self, outputs: np.ndarray, class_names: Sequence[str]) -> list[Any]:
        """Return the result of `Classifier.labels`."""
        return [dict(zip(class_names, values, strict=True)) for values in outputs.tolist()]

    def decode_prediction(self, outputs: np.ndarray, class_names: Sequence[str]) -> dict[str, Any]:
        """Return one image's `label`, which is its top class, and `scores`. With `labels`, those are reported."""
        scores = dict(zip(class_names, outputs.tolist(), strict=True))
        return {"label": class_names[int(outputs.argmax())], "scores": scores, "labels": list(class_names)}

    # Evaluation and reports

    def select_scoring_task(self, data_task: "Task", source: str) -> "Task":
        """Return the task by which a model of this task is scored on the data `source`."""
        if data_task.name != self.name:
            raise NINError(f"The model's task is {self.name}, and {source} has {data_task.name} labels.")
        return self

    @abstractmethod
    def create_evaluator(self, class_names: Sequence[str]) -> Evaluator: ...

    def evaluate_outputs(self, labels: np.ndarray, outputs: np.ndarray) -> Evaluator:
        """Return an evaluator of one batch, whose classes are named by their indices."""
        evaluator = self.create_evaluator([str(index) for index in range(outputs.shape[-1])])
        evaluator.update(labels, outputs)
        return evaluator

    def is_at_chance(self, scores: Scores) -> bool:
        """Return whether a model that ignores the image would score about as well."""
        return False

    def format_title(self, scores: Any, split: str) -> str:
        """Return the report's title figure."""
        metric = self.primary_metric
        return f"{metric.format_value(scores[metric.name])} {split} {metric.name}"

    def format_summary(self, scores: Any) -> str:
        """Return the main result as a sentence."""
        metric = self.primary_metric
        return f"{metric.name} {metric.format_value(scores[metric.name])} on {scores['count']:,} images."

    def format_evaluation(self, evaluation: Evaluation) -> list[str]:
        """Return the lines that `nin evaluate` prints after the summary."""
        return []

    def describe_outputs(self, class_names: Sequence[str], scores: Scores | None) -> tuple[str, dict[str, list[str]]]:
        """Return the model card's sentence on how to read the outputs, and further columns for its table of classes."""
        return f"`{self.output_name}` has one value for each of these.", {}

    def build_report_sections(self, evaluator: Evaluator) -> list[ReportSection]:
        """Return the sections of `report.html` that depend on the task."""
        return []


def list_reported_labels(prediction: Mapping[str, Any]) -> list[str]:
    """Return the labels to print, sort by or draw, for a result of `Task.decode_prediction`."""
    return prediction.get("labels", [prediction["label"]])
