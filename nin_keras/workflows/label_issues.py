"""Finding training images whose label is probably wrong, for `suspects.csv`."""

from pathlib import Path

import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.predictions import evaluate_samples
from nin_keras.tasks.base import Misclassification
from nin_keras.training.postprocessing import CalibrationFeatures
from nin_keras.utils.csv_files import write_csv


def find_label_issues(
    classifier: Classifier,
    dataset: Dataset,
    sample_indices: np.ndarray,
    frozen_features: CalibrationFeatures | None,
    min_margin: float,
    verbose: bool,
) -> list[Misclassification]:
    """Return the samples whose label the model contradicts by at least `min_margin`, the strongest first.

    A sample in `frozen_features` is judged by its cross-validated logits there, and any other by `classifier`.
    """
    issues = []
    if frozen_features:
        issues += find_cross_validated_issues(dataset, sample_indices, frozen_features, min_margin)
        sample_indices = sample_indices[~np.isin(sample_indices, frozen_features.sample_indices)]
    if len(sample_indices):
        issues += evaluate_samples(classifier, dataset, sample_indices, verbose).find_misclassifications(min_margin)
    return sorted(issues, key=lambda issue: -issue.margin)


def find_cross_validated_issues(
    manifest: Manifest, sample_indices: np.ndarray, features: CalibrationFeatures, min_margin: float
) -> list[Misclassification]:
    """Return the issues among those of `sample_indices` that `features` has logits for."""
    task, is_selected = manifest.task, np.isin(features.sample_indices, sample_indices)
    probed_indices = features.sample_indices[is_selected]
    evaluator = task.evaluate_outputs(
        manifest.labels[probed_indices], task.apply_activation(features.logits[is_selected])
    )
    return evaluator.find_misclassifications(probed_indices, min_margin)


def write_label_issues(path: Path, dataset: Manifest, issues: list[Misclassification]) -> None:
    def join_class_names(class_indices: list[int]) -> str:
        return ";".join(dataset.class_names[index] for index in class_indices)

    rows = (
        {
            "name": dataset.names[issue.sample_index],
            "label": join_class_names(issue.true_classes),
            "likelier": join_class_names(issue.predicted_classes),
            "doubt": round(issue.margin, 3),
        }
        for issue in issues
    )
    write_csv(path, rows, ("name", "label", "likelier", "doubt"))
