"""Confidence intervals and paired comparisons."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Z_95 = 1.959964
BOOTSTRAP_RESAMPLES = 400


def compute_wilson_interval(accuracy: float, sample_count: float) -> list[float]:
    """Return the low and high end of Wilson's 95% interval for `sample_count` independent samples."""
    denominator = 1 + Z_95**2 / sample_count
    center = (accuracy + Z_95**2 / (2 * sample_count)) / denominator
    variance = accuracy * (1 - accuracy) / sample_count + Z_95**2 / (4 * sample_count**2)
    radius = Z_95 * math.sqrt(variance) / denominator
    return [max(0.0, min(accuracy, center - radius)), min(1.0, max(accuracy, center + radius))]


def compute_effective_sample_count(sample_accuracy: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the number of independent samples that would give the same variance as these grouped samples."""
    _, group_indices = np.unique(group_ids, return_inverse=True)
    group_sizes, correct_counts = np.bincount(group_indices), np.bincount(group_indices, sample_accuracy)
    sample_count, accuracy = len(sample_accuracy), float(sample_accuracy.mean())
    # The lower bound, which holds if the samples of each group are all correct or all incorrect.
    min_count = sample_count**2 / float((group_sizes**2).sum())
    squared_residuals = float(((correct_counts - accuracy * group_sizes) ** 2).sum())
    if not squared_residuals:
        return min_count
    return min(sample_count, max(min_count, accuracy * (1 - accuracy) * sample_count**2 / squared_residuals))


def estimate_proportion(outcomes: np.ndarray, group_ids: np.ndarray) -> tuple[float | None, list[float] | None]:
    """Return the mean of the boolean `outcomes` and its 95% interval, or None for both if there are none."""
    if not len(outcomes):
        return None, None
    proportion = float(outcomes.mean())
    return proportion, compute_wilson_interval(proportion, compute_effective_sample_count(outcomes, group_ids))


class Estimate(NamedTuple):
    value: float
    standard_error: float


def estimate_by_bootstrap(compute_statistic: Callable[[np.ndarray], float], group_ids: np.ndarray) -> Estimate:
    """Return a statistic of all samples, and its standard error over seeded resamples of whole groups.

    `compute_statistic` takes sample positions, which may repeat.
    """
    generator, positions = np.random.default_rng(0), np.arange(len(group_ids))
    groups, group_indices = np.unique_inverse(group_ids)

    def resample_positions() -> np.ndarray:
        draw_counts = np.bincount(generator.integers(len(groups), size=len(groups)), minlength=len(groups))
        return positions.repeat(draw_counts[group_indices])

    resampled_values = [compute_statistic(resample_positions()) for _ in range(BOOTSTRAP_RESAMPLES)]
    return Estimate(compute_statistic(positions), float(np.std(resampled_values)))
