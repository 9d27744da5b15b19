"""Typed dicts for the records that are stored on disk or returned to the caller.

Stored records pass through `migrations.py` when they are opened.
"""

from typing import Any, NotRequired, TypedDict

from nin_keras.config.model_spec import OperatingPoint

FORMAT_VERSION = 3


class ClassScores(TypedDict):
    """The metrics of one class."""

    count: int
    precision: float | None
    recall: float | None
    precision_interval: NotRequired[list[float] | None]  # the lower and upper bound of the 95% confidence interval
    recall_interval: NotRequired[list[float] | None]
    calibration_error: NotRequired[float | None]  # the expected calibration error of this class's probabilities
    average_precision: NotRequired[float | None]  # only for a multi-label task
    threshold: NotRequired[float]  # only for a multi-label task


class PartialScore(TypedDict):
    """The sample count and accuracy of a subset of a split."""

    count: int
    accuracy: float | None


class Scores(TypedDict):
    """The metrics of one split. For a third-party task, the keys are `count`, its primary metric and any it adds."""

    accuracy: float
    balanced_accuracy: float
    count: int
    per_class: dict[str, ClassScores]
    groups: int
    interval: list[float]  # the lower and upper bound of the 95% confidence interval
    baseline: float  # the accuracy of always predicting the majority class
    calibration_error: NotRequired[float]
    mean_average_precision: NotRequired[float]  # only for a multi-label task
    unfamiliar: NotRequired[float]  # the fraction of out-of-distribution images, if the model scores that
    without_look_alikes: NotRequired[PartialScore]  # only if a group also contains training images


class ThresholdCurve(TypedDict):
    """The one-vs-rest error counts of each class, if scores at or above each of `thresholds` count as positive."""

    thresholds: list[float]
    missed: dict[str, list[int]]  # false negatives
    falsely_caught: dict[str, list[int]]  # false positives


class ChangedImage(TypedDict):
    """An image that two models label differently. Each value but `name` is a list of class names."""

    name: str
    label: list[str]
    prediction: list[str]
    other_prediction: list[str]


class WorseClass(TypedDict):
    count: int
    recall: float
    other_recall: float


class Comparison(TypedDict):
    """A model against another one, on the same images."""

    metric: str  # the name of the task's primary metric
    count: int
    value: float
    other_value: float
    difference: float  # `value` minus `other_value`
    interval: list[float]  # the 95% confidence interval of `difference`
    held_out: bool | None  # whether neither model has seen the images; None if unknown
    worse_classes: dict[str, WorseClass]  # the classes whose recall fell, the largest fall first
    changed_images: list[ChangedImage]
    changed_class_indices: dict[str, list[int | None]]  # the other model's output index, then this one's


class Evaluation(Scores):
    """The return value of `evaluate`."""

    task: str
    split: str
    held_out: bool | None  # whether these images were excluded from training; None if unknown
    tradeoff: ThresholdCurve
    unreadable: dict[str, str]
    unknown_classes: dict[str, int]  # the number of skipped images of each class that the model does not have
    top_k_accuracy: NotRequired[float]
    comparison: NotRequired[Comparison]


class TableRecord(TypedDict):
    """A label table, and the headers of its file name, label, split and group columns."""

    file: str
    sheet_name: str | None
    encoding: str | None
    file_column: str
    label_columns: list[str]
    split_column: str | None
    group_column: str | None
    unused_columns: list[str]


class DataSummary(TypedDict):
    """The return value of `inspect`: a summary of the manifest, before any image is decoded or held out."""

    source: str
    task: str  # "multiclass" or "multilabel"
    label_source: str
    class_names: list[str]
    split_sizes: dict[str, int]
    class_counts: dict[str, list[int]]  # by split, in the order of `class_names`
    tables: list[TableRecord]
    skipped_files: dict[str, str]  # the reason, by file name
    notes: list[str]


class DataRecord(TypedDict):
    """The `data` entry of `run.json`."""

    kind: str
    source: str
    sources: list[str]
    fingerprint: str
    content: str  # the content hash of the image set
    labels: str | None  # a digest of the labels, or None if they are unknown
    reader_options: dict[str, Any]  # the `LabelOptions` that reproduce how the source was read
    summary: NotRequired[DataSummary]
    split: dict[str, int]


class UpdateRecord(TypedDict):
    """One call of `update`, from the run `parent`, whose weights had the digest `parent_weights`."""

    parent: str
    parent_weights: str
    added_images: int
    added_classes: list[str]
    corrected_labels: int
    comparison: Comparison | None  # None if no held-out image has one of the parent's classes


class RunRecord(TypedDict):
    """The content of `run.json`. The optional keys are added when the run finishes."""

    format_version: int
    task: str | None  # None in a migrated run, until it finishes
    request: dict[str, Any]  # the user's overrides
    settings: dict[str, Any]  # the resolved settings
    class_names: list[str]
    input_shape: list[int]
    reading: dict[str, Any]  # the arguments of the `ImageRule`
    data: DataRecord
    versions: dict[str, str]
    backend: str
    device: str
    parameters: int
    multiply_adds: int
    weights: NotRequired[str]  # a digest of the weights
    held_out: NotRequired[str]  # the name of the held-out split
    seconds: NotRequired[float]
    scores: NotRequired[dict[str, Scores]]
    updates: NotRequired[list[UpdateRecord]]  # only in a run that `update` wrote, the oldest first


class MapGrid(TypedDict):
    """Cell `i` of a class map is centered on input pixel `origin + i * step`. Both lists are in `(y, x)` order."""

    origin: list[float]
    step: list[float]


class ModelMetadata(TypedDict):
    """The metadata that is stored with every exported model."""

    format_version: int
    task: str
    class_names: list[str]
    named: bool  # False if `class_names` are output indices that a builder generated
    input_shape: list[int]
    activation: str | None
    thresholds: list[float] | None  # per class; None means 0.5 for sigmoid outputs, and all equal for softmax
    operating_point: OperatingPoint | None
    outputs: list[str]
    image_rule: str
    reading: dict[str, Any]  # the arguments of the `ImageRule`
    map_grid: MapGrid | None
    weights: str | None  # a digest of the weights, or None if it is unknown
    backbone: str | None


class ExportedFile(TypedDict):
    """A file's entry in `export.json`."""

    task: NotRequired[str]
    bytes: int
    max_difference: float
    # The primary metric of the file and of the Keras model. For another metric, its name replaces `accuracy`.
    accuracy: NotRequired[float | None]
    keras_accuracy: NotRequired[float | None]
    images: int
    held_out: bool | None
    latency_ms: float
    weights: str | None
    thresholds: NotRequired[list[float] | None]
    verdicts_changed: NotRequired[float]  # the fraction of images whose out-of-distribution flag changed
    working_memory: NotRequired[int]  # only for TFLite Micro: the size of the tensor arena in bytes
    operators: NotRequired[list[str]]  # only for TFLite Micro: the operators to register
    output_quantization: NotRequired[list[float]]  # the scale and zero point of an int8 output
    note: NotRequired[str | None]
    digest: NotRequired[str]  # a digest of the content, if the export is a single file
    run: NotRequired[str | None]  # the path of the run directory, relative to the export directory


def is_same_model(entry: ExportedFile, metadata: ModelMetadata) -> bool:
    """Return whether the file of `entry` has the weights and thresholds of `metadata`."""
    thresholds = metadata["thresholds"]
    return (entry["weights"], entry.get("thresholds", thresholds)) == (metadata["weights"], thresholds)


class ExportRecord(TypedDict):
    """The content of `export.json`."""

    format_version: int
    files: dict[str, ExportedFile]
    companions: dict[str, str]  # the digest of each auxiliary file (client, config or model card) when it was written
