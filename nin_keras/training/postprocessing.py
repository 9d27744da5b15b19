"""Fitting a trained network's calibration, thresholds and out-of-distribution statistics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.inference.runtimes.keras import create_keras_runner
from nin_keras.models.folding import build_feature_model
from nin_keras.models.structure import ModelStructure, compute_weights_digest
from nin_keras.tasks.operating_point import ThresholdSamples, fit_operating_point
from nin_keras.training.linear_probe import MAX_CROSS_VALIDATION_SAMPLES, LinearProbeResult
from nin_keras.uncertainty.ood import (
    BACKBONE_PARAMETERS,
    FROM_SCRATCH_PARAMETERS,
    OOD_STATISTICS_FILE,
    TextureLimits,
    fit_ood_statistics,
    fit_texture_limits,
)
from nin_keras.utils.arrays import count_images_within, group_indices
from nin_keras.utils.files import write_atomically

MAX_FEATURE_SAMPLES = 2000  # training samples for the OOD statistics
# With `balance`, the linear probe weights a sample by its class's size to the negative of this power.
PROBE_BALANCE_EXPONENT = 0.5
MAX_TEXTURE_VALUES = 2**23
MIN_OOD_HOLDOUT = 50
MAX_PROBE_HOLDOUT, MAX_FOLD_SIZE = MAX_CROSS_VALIDATION_SAMPLES // 2, 500


@dataclass(frozen=True)
class CalibrationFeatures:
    """The logits and pooled features of some samples. The model has not fitted the first `holdout_count` labels."""

    sample_indices: np.ndarray
    holdout_count: int
    logits: np.ndarray
    pooled_features: list[np.ndarray]

    def append(self, training_features: "CalibrationFeatures") -> "CalibrationFeatures":
        """Return these features followed by those of some training samples."""
        return CalibrationFeatures(
            np.concatenate([self.sample_indices, training_features.sample_indices]),
            self.holdout_count,
            np.concatenate([self.logits, training_features.logits]),
            list(map(np.concatenate, zip(self.pooled_features, training_features.pooled_features, strict=True))),
        )


def extract_features(
    network: keras.Model, dataset: Dataset, holdout_indices: np.ndarray, training_indices: np.ndarray
) -> CalibrationFeatures:
    """Run `network` on all of `holdout_indices`, and on a random subset of `training_indices`."""
    training_subset = np.random.default_rng(0).permutation(training_indices)[:MAX_FEATURE_SAMPLES]
    sample_indices = np.concatenate([holdout_indices, training_subset])
    feature_model = build_feature_model(network)
    run_batch, output_names = create_keras_runner(feature_model), list(feature_model.output)
    batch_outputs = [run_batch(batch, output_names) for batch in dataset.images.iterate_batches(sample_indices, 2**18)]
    logits, *pooled_features = map(np.concatenate, zip(*batch_outputs, strict=True))
    return CalibrationFeatures(sample_indices, len(holdout_indices), logits, pooled_features)


def order_probe_samples(dataset: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """Return the shuffled training samples, and the cross-validation fold of each.

    The probe cross-validates only the first samples, so the calibration holdout comes first and a fold stays together.
    A fold is a group, unless leaving that group out would remove most of a class or take too long.
    """
    splits = dataset.splits
    holdout, excess_holdout = np.split(
        np.random.default_rng(0).permutation(splits.calibration_holdout), [MAX_PROBE_HOLDOUT]
    )
    shuffled_indices = np.random.default_rng(0).permutation(splits.optimization_indices)
    sample_indices = np.concatenate([holdout, shuffled_indices, excess_holdout])
    groups = np.unique_all(splits.get_group_ids(sample_indices))
    strata, positions = dataset.targets.strata[sample_indices], np.arange(len(sample_indices))
    is_too_large = groups.counts[groups.inverse_indices] > np.minimum(np.bincount(strata)[strata] / 2, MAX_FOLD_SIZE)
    fold_ids = np.where(is_too_large, positions, groups.indices[groups.inverse_indices])
    order = np.lexsort((fold_ids, positions >= len(holdout)))
    return sample_indices[order], fold_ids[order]


def compute_probe_weights(manifest: Manifest, sample_indices: np.ndarray, balance: bool) -> np.ndarray:
    strata = manifest.targets.strata[sample_indices]
    weights = np.bincount(strata)[strata] ** (-PROBE_BALANCE_EXPONENT if balance else 0.0)
    return weights / weights.mean()


def write_probe_features(path: Path, result: LinearProbeResult, dataset: Dataset) -> None:
    """Samples are stored as positions in the training split, since an unrelated new file would shift their indices."""
    training_indices, sample_indices = dataset.splits["train"], order_probe_samples(dataset)[0][: len(result.logits)]
    order = np.argsort(training_indices)
    positions = order[np.searchsorted(training_indices, sample_indices, sorter=order)]
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, *result.pooled_features, logits=result.logits, positions=positions)


def read_probe_features(path: Path, dataset: Dataset) -> CalibrationFeatures:
    with np.load(path) as arrays:
        return CalibrationFeatures(
            dataset.splits["train"][arrays["positions"]],
            min(len(dataset.splits.calibration_holdout), MAX_PROBE_HOLDOUT),
            arrays["logits"],
            [arrays[name] for name in arrays if name.startswith("arr_")],
        )


def measure_texture(dataset: Dataset, sample_indices: np.ndarray) -> TextureLimits:
    """Return the limits for blank and noisy images, from the first of `sample_indices`."""
    image_count = max(64, count_images_within(MAX_TEXTURE_VALUES, dataset.images.shape))
    return fit_texture_limits(dataset.images.read(sample_indices[:image_count]))


def compute_balance_offsets(manifest: Manifest, exponent: float) -> np.ndarray:
    """Return the logit offsets that restore the class prior, after weighting each class by `size ** -exponent`."""
    log_counts = np.log(manifest.targets.count_classes(manifest.splits["train"]), dtype="float32")
    return (log_counts - log_counts.mean()) * exponent


def fit_postprocessing(
    network: keras.Model,
    manifest: Manifest,
    features: CalibrationFeatures,
    texture_limits: TextureLimits,
    balance_offsets: np.ndarray | None,
    target_recall: Mapping[str, float] | None,
) -> ThresholdSamples:
    """Calibrate the head of `network`, and store its thresholds and OOD statistics in it.

    Returns:
        The results on the holdout, from which a threshold for another `target_recall` can be fitted later.
    """
    structure, task = ModelStructure(network), manifest.task
    logits, holdout_count = features.logits, features.holdout_count
    holdout_indices = features.sample_indices[:holdout_count]
    holdout_labels = manifest.labels[holdout_indices]
    positions = _select_proportional_samples(manifest, holdout_indices) if target_recall else np.arange(holdout_count)
    calibration, thresholds = task.fit_postprocessing(logits[positions], holdout_labels[positions], balance_offsets)
    logits = calibration(logits) if calibration else logits
    probabilities = task.apply_activation(logits[:holdout_count]).astype("float32")
    samples = ThresholdSamples(probabilities, holdout_labels, manifest.splits.get_group_ids(holdout_indices))
    spec = replace(structure.spec, thresholds=tuple(thresholds) if thresholds else None, operating_point=None)
    if target_recall:
        spec = fit_operating_point(spec, task.name, samples, target_recall, "Add images of it, or lower the target.")
    structure.output_layer.spec = spec
    if calibration:
        structure.transform_logits(calibration.scale, calibration.offsets)

    # If the holdout is small, some training samples are withheld from the Gaussian to help set the OOD threshold.
    # If there is no training sample, half of the holdout fits the Gaussian.
    ood_holdout_count = max(holdout_count, min(MIN_OOD_HOLDOUT, len(logits) // 4), 1)
    statistics = fit_ood_statistics(
        features.pooled_features,
        logits if task.ood_uses_logit_margin else None,
        ood_holdout_count if ood_holdout_count < len(logits) else len(logits) // 2,
        texture_limits,
        BACKBONE_PARAMETERS if spec.backbone else FROM_SCRATCH_PARAMETERS,
    )
    statistics = replace(statistics, weights=compute_weights_digest(network))
    structure.output_layer.assets[OOD_STATISTICS_FILE] = statistics.serialize()
    return samples


def _select_proportional_samples(manifest: Manifest, holdout_indices: np.ndarray) -> np.ndarray:
    """Return positions in `holdout_indices` whose strata are as frequent as in training.

    `target_recall` adds images of its classes to the calibration holdout, which would raise their probabilities.
    """
    positions, strata = np.arange(len(holdout_indices)), manifest.targets.strata
    if not len(manifest.splits.calibration_holdout):
        return positions
    training_counts = np.bincount(strata[manifest.splits["train"]])
    positions_by_stratum = group_indices(positions, strata[holdout_indices])
    stratum_sizes = training_counts[np.unique(strata[holdout_indices])]
    fraction = len(positions_by_stratum[stratum_sizes.argmax()]) / stratum_sizes.max()
    pairs = zip(positions_by_stratum, stratum_sizes, strict=True)
    return np.concatenate([members[: math.ceil(fraction * size)] for members, size in pairs])
