"""Calibration error and average precision."""

from typing import NamedTuple

import numpy as np

RELIABILITY_BIN_COUNT = 15


class ReliabilityBins(NamedTuple):
    """The non-empty bins of a reliability diagram."""

    counts: np.ndarray
    mean_confidence: np.ndarray
    observed_frequency: np.ndarray


def compute_reliability_bins(confidence: np.ndarray, outcomes: np.ndarray) -> ReliabilityBins:
    """Bin the probabilities in `confidence`. `outcomes` has the same shape, and is true where the event occurred."""
    scaled_confidence = np.nan_to_num(confidence.ravel() * RELIABILITY_BIN_COUNT)
    bin_indices = np.clip(scaled_confidence, 0, RELIABILITY_BIN_COUNT - 1).astype(int)
    counts = np.bincount(bin_indices)
    confidence_sums = np.bincount(bin_indices, confidence.ravel())
    outcome_sums = np.bincount(bin_indices, outcomes.ravel())
    is_used = counts > 0
    counts = counts[is_used]
    return ReliabilityBins(counts, confidence_sums[is_used] / counts, outcome_sums[is_used] / counts)


def compute_calibration_error(confidence: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between confidence and observed frequency, over the bins."""
    bins = compute_reliability_bins(confidence, outcomes)
    return float(np.average(np.abs(bins.mean_confidence - bins.observed_frequency), weights=bins.counts))


def compute_average_precision(is_positive: np.ndarray, scores: np.ndarray) -> float | None:
    """Return the mean precision with the threshold at each positive sample's score, or None if there is none."""
    if not is_positive.any():
        return None
    sorted_scores, positive_scores = np.sort(scores), np.sort(scores[is_positive])
    predicted_positives = len(sorted_scores) - np.searchsorted(sorted_scores, positive_scores)
    true_positives = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
    return float(np.mean(true_positives / predicted_positives))
