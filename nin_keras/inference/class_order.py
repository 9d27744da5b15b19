"""Matching the classes of a dataset to the outputs of a model."""

from dataclasses import replace

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.errors import NINError
from nin_keras.inference.classifier import Classifier
from nin_keras.tasks.base import Task
from nin_keras.utils.console import log_message
from nin_keras.utils.names import casefold_name, format_names, format_negative_class, match_classes

MAX_ORDER_SAMPLES = 500  # to choose among the class orders of a model without class names


def align_labels(
    classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray, task: Task | None = None
) -> tuple[Task, np.ndarray]:
    """Return the task to score by, unless `task` is given, and the samples' labels as the model numbers them."""
    scoring_task = classifier.task.select_scoring_task(dataset.task, dataset.source)
    task = task or scoring_task
    class_indices = map_class_indices(classifier, dataset, sample_indices, task)
    return task, task.remap_labels(dataset.labels[sample_indices], class_indices, len(classifier.class_names))


def map_class_indices(classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray, task: Task) -> np.ndarray:
    """Return the model's output index for each class of `dataset`. One that no sample has may get -1."""
    if not classifier.named and dataset.targets.has_class_names:
        return _infer_class_order(classifier, dataset, sample_indices, task)
    return _match_class_names(classifier, dataset, sample_indices)


def list_class_orders(dataset: Dataset, output_count: int) -> dict[str, np.ndarray]:
    """Return the ways in which other programs number the data's classes, by description."""
    names, orders = dataset.class_names, {}
    if all(name.isdecimal() and int(name) < output_count for name in names):
        orders["by the numbers that name them"] = np.array([int(name) for name in names])
    if len(names) == output_count:
        if dataset.targets.has_class_names:
            orders["sorted as text, as Keras's directory loader does"] = np.argsort(np.argsort(names))
        orders["in the data's own order"] = np.arange(output_count)
    return orders


def remove_unknown_classes(classifier: Classifier, dataset: Dataset) -> tuple[Dataset, dict[str, int]]:
    """Return `dataset` without the classes that the model is missing, and the sample count of each of those.

    If the model has none of the classes, nothing is removed, and `align_labels` raises an error.
    """
    if not classifier.named or not dataset.targets.has_class_names:
        return dataset, {}
    split, known_names = (
        dataset.splits.held_out_name or "train",
        set(map(casefold_name, _get_matchable_names(classifier, dataset))),
    )
    sample_indices = dataset.splits[split]
    counts = dataset.targets.count_classes(sample_indices)
    is_known = np.array([casefold_name(name) in known_names for name in dataset.class_names])
    unknown_counts = {
        dataset.class_names[index]: int(counts[index]) for index in np.flatnonzero(~is_known & (counts > 0))
    }
    if not unknown_counts or not counts[is_known].any():
        return dataset, {}
    skipped_count = sum(unknown_counts.values())
    log_message(f"The model is missing {format_names(list(unknown_counts))}, so {skipped_count:,} labels are skipped.")
    labels, is_scorable = dataset.task.remove_classes(dataset.labels, is_known)
    dataset = dataset.replace_splits({**dataset.splits, split: sample_indices[is_scorable[sample_indices]]})
    return replace(dataset, targets=replace(dataset.targets, labels=labels)), unknown_counts


def _get_matchable_names(classifier: Classifier, dataset: Dataset) -> list[str]:
    """Return the model's class names. For two classes of data, a generated `not NAME` stands for the other one."""
    first_name, last_name = classifier.class_names[0], classifier.class_names[-1]
    other_names = [name for name in dataset.class_names if casefold_name(name) != casefold_name(last_name)]
    is_generated = len(classifier.class_names) == 2 and first_name == format_negative_class(last_name)
    if is_generated and (len(dataset.class_names), len(other_names)) == (2, 1):
        return [*other_names, last_name]
    return classifier.class_names


def _match_class_names(classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray) -> np.ndarray:
    """Return the model's output index for each class of `dataset`, or -1 for a class that no sample has."""
    model_names = _get_matchable_names(classifier, dataset)
    if not dataset.targets.has_class_names and not all(name.isdecimal() for name in model_names):
        model_names = [str(index) for index in range(len(model_names))]
    present_classes = np.flatnonzero(dataset.targets.count_classes(sample_indices))
    present_names = [dataset.class_names[index] for index in present_classes]
    class_indices = np.full(len(dataset.class_names), -1)
    class_indices[present_classes] = match_classes(present_names, model_names, dataset.source, "the model")
    return class_indices


def _infer_class_order(classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray, task: Task) -> np.ndarray:
    """Return the common class order under which a model without class names scores best."""
    output_count = len(classifier.class_names)
    orders = list_class_orders(dataset, output_count)
    if not orders:
        raise NINError(
            f"The model was built without class_names, so its {output_count} outputs cannot be matched "
            f"to the {len(dataset.class_names)} classes of {dataset.source}. Build it with `class_names=`."
        )
    subset = sample_indices[:: 1 + len(sample_indices) // MAX_ORDER_SAMPLES]
    outputs = np.concatenate(list(map(classifier.predict, dataset.images.iterate_batches(subset))))

    def compute_order_score(description: str) -> float:
        labels = task.remap_labels(dataset.labels[subset], orders[description], output_count)
        return task.primary_metric.sign * task.evaluate_outputs(labels, outputs).compute_primary_metric()

    best_description = max(orders, key=compute_order_score)
    log_message(f"The model was built without class_names. Its outputs are taken to be the classes {best_description}.")
    return orders[best_description]
