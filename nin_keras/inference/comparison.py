"""Comparing two models on the same images."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from nin_keras.inference.predictions import SampleEvaluation
from nin_keras.metrics.intervals import Z_95, estimate_by_bootstrap
from nin_keras.runs.records import ChangedImage, ClassScores, Comparison, UpdateRecord, WorseClass
from nin_keras.tasks.base import MetricSpec
from nin_keras.utils.console import escape_control_characters
from nin_keras.utils.names import format_names

MAX_PRINTED_ENTRIES = 10


def compare_evaluations(
    results: SampleEvaluation,
    class_names: Sequence[str],
    other_results: SampleEvaluation,
    other_class_names: Sequence[str],
    is_held_out: bool | None,
) -> Comparison:
    """Compare two models' results on the same samples. The class names are those of each model's outputs."""
    evaluator, other_evaluator, group_ids = results.evaluator, other_results.evaluator, results.group_ids

    def compute_difference(positions: np.ndarray) -> float:
        return evaluator.compute_primary_metric(positions) - other_evaluator.compute_primary_metric(positions)

    difference, standard_error = estimate_by_bootstrap(compute_difference, group_ids)
    # Agreement on every image of a small set does not show equality, so one group's worth of error is added.
    radius = Z_95 * math.hypot(standard_error, 1 / len(np.unique(group_ids)))
    indices = {name: index for index, name in enumerate(class_names)}
    other_indices = {name: index for index, name in enumerate(other_class_names)}
    return Comparison(
        metric=results.task.primary_metric.name,
        count=len(results.sample_indices),
        value=evaluator.compute_primary_metric(),
        other_value=other_evaluator.compute_primary_metric(),
        difference=difference,
        interval=[difference - radius, difference + radius],
        held_out=is_held_out,
        worse_classes=_find_worse_classes(
            _get_class_scores(results, class_names), _get_class_scores(other_results, other_class_names)
        ),
        changed_images=list(_iterate_changed_images(results, class_names, other_results, other_class_names)),
        changed_class_indices={
            name: [other_indices.get(name), indices.get(name)]
            for name in indices | other_indices
            if indices.get(name) != other_indices.get(name)
        },
    )


def _get_class_scores(results: SampleEvaluation, class_names: Sequence[str]) -> dict[str, ClassScores]:
    """Return the scores by class, or nothing for a task without those."""
    return dict(zip(class_names, results.compute_scores().get("per_class", {}).values(), strict=False))


def _find_worse_classes(
    class_scores: dict[str, ClassScores], other_class_scores: dict[str, ClassScores]
) -> dict[str, WorseClass]:
    worse_classes = {}
    for name, scores in class_scores.items():
        other_recall = other_class_scores[name]["recall"] if name in other_class_scores else None
        if scores["recall"] is not None and other_recall is not None and scores["recall"] < other_recall:
            worse_classes[name] = WorseClass(count=scores["count"], recall=scores["recall"], other_recall=other_recall)
    return dict(sorted(worse_classes.items(), key=lambda entry: entry[1]["recall"] - entry[1]["other_recall"]))


def _iterate_changed_images(
    results: SampleEvaluation,
    class_names: Sequence[str],
    other_results: SampleEvaluation,
    other_class_names: Sequence[str],
) -> Iterator[ChangedImage]:
    label_pairs = zip(results.evaluator.list_labels(), other_results.evaluator.list_labels(), strict=True)
    for position, ((true_classes, predicted_classes), (_, other_classes)) in enumerate(label_pairs):
        prediction = [class_names[index] for index in predicted_classes]
        other_prediction = [other_class_names[index] for index in other_classes]
        if set(prediction) != set(other_prediction):
            yield ChangedImage(
                name=results.dataset.names[results.sample_indices[position]],
                label=[class_names[index] for index in true_classes],
                prediction=prediction,
                other_prediction=other_prediction,
            )


def format_changes(update: UpdateRecord) -> str:
    classes = f" New classes: {format_names(update['added_classes'])}." if update["added_classes"] else ""
    return f"Added {update['added_images']:,} images, and corrected {update['corrected_labels']:,} labels.{classes}"


def format_comparison(comparison: Comparison, metric: MetricSpec, other_name: str) -> list[str]:
    """Return `comparison` as lines of text. `other_name` identifies the other model."""
    low, high = comparison["interval"]
    verdict = "The difference is within noise"
    if low > 0 or high < 0:
        verdict = "This model is better" if metric.sign * low > 0 else "This model is worse"
    difference, low_text, high_text = (
        format(value, f"+{metric.format_spec}") for value in (comparison["difference"], low, high)
    )
    lines = [
        f"Compared with {other_name} on {comparison['count']:,} images: {metric.name} "
        f"{metric.format_value(comparison['other_value'])} -> {metric.format_value(comparison['value'])}, "
        f"{difference} (95% interval {low_text} to {high_text}). {verdict}."
    ]
    if comparison["held_out"] is None:
        lines.append("It is unknown whether both models were kept from these images in training.")
    lines += _format_list(
        "Classes whose recall fell",
        [
            f"{name}: {scores['other_recall']:.1%} -> {scores['recall']:.1%} of {scores['count']:,}"
            for name, scores in comparison["worse_classes"].items()
        ],
    )
    lines += _format_list(
        "Images whose predicted label changed",
        [
            f"{image['name']}, labeled {format_names(image['label']) or '-'}: "
            f"{format_names(image['other_prediction']) or '-'} -> {format_names(image['prediction']) or '-'}"
            for image in comparison["changed_images"]
        ],
    )
    lines += _format_list(
        "Classes whose output index changed",
        [
            f"{name}: {'none' if other_index is None else other_index} -> {'none' if index is None else index}"
            for name, (other_index, index) in comparison["changed_class_indices"].items()
        ],
    )
    return list(map(escape_control_characters, lines))


def _format_list(title: str, entries: Sequence[str]) -> list[str]:
    lines = [f"{title}: {len(entries):,}", *(f"  {entry}" for entry in entries[:MAX_PRINTED_ENTRIES])]
    return lines if len(entries) <= MAX_PRINTED_ENTRIES else [*lines, "  ..."]
