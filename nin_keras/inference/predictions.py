"""Running a model on labeled samples, and collecting its results in the task's evaluator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.inference.class_order import align_labels
from nin_keras.inference.classifier import Classifier
from nin_keras.metrics.intervals import Estimate, estimate_by_bootstrap
from nin_keras.runs.records import Scores
from nin_keras.tasks.base import Evaluator, Misclassification, Task
from nin_keras.utils.console import create_progress_bar


@dataclass(frozen=True)
class SampleEvaluation:
    """A model's results on `sample_indices` of `dataset`. Classes are numbered as in the model.

    Args:
        task: The task that they are scored by.
        ood_flags: Whether each sample's out-of-distribution score is above 1, if the model has that score.
        embeddings: Each sample's `embedding` output, if it was requested.
    """

    task: Task
    evaluator: Evaluator
    dataset: Manifest
    sample_indices: np.ndarray
    ood_flags: np.ndarray | None = None
    embeddings: np.ndarray | None = None

    @property
    def group_ids(self) -> np.ndarray:
        return self.dataset.splits.get_group_ids(self.sample_indices)

    def compute_scores(self) -> Scores:
        splits, scores = self.dataset.splits, self.evaluator.compute_scores(self.group_ids)
        if self.ood_flags is not None:
            scores["unfamiliar"] = float(self.ood_flags.mean())
        shares_group = splits.shares_group_with_training(self.sample_indices)
        if splits.held_out_name and shares_group.any():
            positions = np.flatnonzero(~shares_group)
            value = self.evaluator.compute_primary_metric(positions) if len(positions) else None
            independent_scores: Any = {"count": len(positions), self.task.primary_metric.name: value}
            scores["without_look_alikes"] = independent_scores
        return scores

    def find_misclassifications(self, min_margin: float = 0.0) -> list[Misclassification]:
        return self.evaluator.find_misclassifications(self.sample_indices, min_margin)


def evaluate_samples(
    classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray, verbose: bool = False, embed: bool = False
) -> SampleEvaluation:
    """Run `classifier` on the samples. With `embed`, the same pass also gives their embeddings."""
    task, labels = align_labels(classifier, dataset, sample_indices)
    evaluator, start = task.create_evaluator(classifier.class_names), 0
    is_collected = {"unfamiliarity": not classifier.get_unavailable_reason("unfamiliarity"), "embedding": embed}
    batches_by_output: dict[str, list[np.ndarray]] = {name: [] for name in is_collected if is_collected[name]}
    with create_progress_bar("Scoring", len(sample_indices), verbose, unit=" images") as bar:
        for batch in dataset.images.iterate_batches(sample_indices):
            outputs, *other_outputs = classifier.outputs(batch, task.output_name, *batches_by_output)
            evaluator.update(labels[start : start + len(batch)], outputs)
            for batches, values in zip(batches_by_output.values(), other_outputs, strict=True):
                batches.append(values)
            start += len(batch)
            bar.update(len(batch))
    collected = {name: np.concatenate(batches) for name, batches in batches_by_output.items()}
    ood_flags = collected["unfamiliarity"] > 1 if "unfamiliarity" in collected else None
    return SampleEvaluation(task, evaluator, dataset, sample_indices, ood_flags, collected.get("embedding"))


def estimate_improvement(task: Task, candidate: Evaluator, baseline: Evaluator, sample_count: int) -> Estimate:
    """Return how much better the primary metric of `candidate` is, on the first `sample_count` samples of both."""

    def compute_improvement(positions: np.ndarray) -> float:
        difference = candidate.compute_primary_metric(positions) - baseline.compute_primary_metric(positions)
        return task.primary_metric.sign * difference

    return estimate_by_bootstrap(compute_improvement, np.arange(sample_count))
