"""Tasks: what a model predicts. All code that depends on the kind of task is in this package.

Another package adds a task by subclassing `Task`, and listing the class in the entry-point group `nin_keras.tasks`.
"""

import functools
from collections.abc import Sequence
from importlib import metadata

import numpy as np

from nin_keras.errors import NINError, check_choice
from nin_keras.tasks.base import ALL_SAMPLES, Evaluator, LabelSet, MetricSpec, ReportSection, Task
from nin_keras.tasks.classification import ClassificationTask
from nin_keras.tasks.multiclass import MulticlassTask
from nin_keras.tasks.multilabel import MultilabelTask

__all__ = ["ALL_SAMPLES", "Evaluator", "LabelSet", "MetricSpec", "ReportSection", "Task", "get_task"]

ENTRY_POINT_GROUP = "nin_keras.tasks"
MULTICLASS, MULTILABEL = MulticlassTask(), MultilabelTask()
BUILT_IN_TASKS: dict[str, type[Task]] = {task.name: type(task) for task in (MULTICLASS, MULTILABEL)}


@functools.cache
def _find_task_class(name: str) -> type[Task]:
    if name in BUILT_IN_TASKS:
        return BUILT_IN_TASKS[name]
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    check_choice("task", name, [*BUILT_IN_TASKS, *sorted(entry_points.names)])
    return entry_points[name].load()


def get_task(name: str, thresholds: Sequence[float] | None = None) -> Task:
    """Return the built-in or installed task called `name`, with a model's decision `thresholds`."""
    return _find_task_class(name)(tuple(thresholds or ()))


def get_requested_task(name: str | None, multi_label: bool | None) -> Task | None:
    """Return the task that the settings `task` and `multi_label` select, or None if both are unset."""
    if name is None:
        return None if multi_label is None else MULTILABEL if multi_label else MULTICLASS
    task = get_task(name)
    if multi_label not in (None, task.multi_label):
        raise NINError(f"`multi_label={multi_label}` contradicts `task={name!r}`. Set only `task`.")
    return task


def infer_task_from_labels(labels: np.ndarray) -> ClassificationTask:
    """Return the task of class indices or of multi-hot rows."""
    return MULTICLASS if labels.ndim == 1 else MULTILABEL


def infer_task_from_activation(activation: str | None) -> ClassificationTask:
    return MULTILABEL if activation == MULTILABEL.activation else MULTICLASS


def infer_task_from_loss(loss: object) -> ClassificationTask:
    """Return the task of a model that returns logits, from the loss that it was compiled with."""
    from keras import losses

    return MULTILABEL if isinstance(loss, losses.BinaryCrossentropy | losses.BinaryFocalCrossentropy) else MULTICLASS


def infer_task_for_fit(labels: np.ndarray, activation: object, output_count: int) -> ClassificationTask:
    """Return the task of a user's own `fit`, from its `labels` and the `activation` of the model's last layer."""
    task = infer_task_from_labels(labels)
    if activation == MULTICLASS.activation and task is MULTILABEL:
        raise NINError(
            "Some rows of `y` do not sum to 1. For several labels, build with classifier_activation='sigmoid'."
        )
    return MULTILABEL if activation == MULTILABEL.activation or output_count == 1 else task
