"""Temperature scaling: fitting a scale and offsets for logits, so that probabilities match observed frequencies."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# Standard deviations of Gaussian priors, which keep a small sample from moving the logits far.
LOG_SCALE_STDDEV, OFFSET_STDDEV = 4.0, 1.0
MAX_LOG_SCALE = 5.0


class Likelihood(Protocol):
    """An activation, and the cross-entropy whose gradient by the logits is the probabilities minus the targets."""

    def apply_activation(self, logits: np.ndarray) -> np.ndarray: ...

    def compute_cross_entropy(self, targets: np.ndarray, logits: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Calibration:
    """The calibrated logits are `scale * logits + offsets`. `loss` is their mean loss on the fitted samples."""

    scale: float
    offsets: np.ndarray
    loss: float = math.nan

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits + self.offsets


def fit_calibration(
    likelihood: Likelihood,
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None = None,
    expected_offsets: np.ndarray | None = None,
) -> Calibration:
    """Fit temperature scaling to held-out `logits`.

    `targets` get label smoothing of `2 / (sample_count + 2)`, which limits the confidence that a small set can produce.

    Args:
        likelihood: Provides the activation and the cross-entropy. A classification task is one.
        logits: Shape `(sample_count, class_count)`.
        targets: One-hot, multi-hot or soft targets of the same shape.
        weights: Sample weights of shape `(sample_count,)`. Defaults to ones.
        expected_offsets: If given, an offset per class is fitted too, under a Gaussian prior with this mean.
    """
    from scipy import optimize  # not at module level, since the prediction-only install has no SciPy

    sample_count, class_count = logits.shape
    weights = np.ones(sample_count) if weights is None else weights
    smoothing = 2 / (sample_count + 2)
    logits, targets = logits.astype("float64"), (1 - smoothing) * targets + smoothing / class_count
    # The parameters are the logarithm of the scale, and each offset's difference from its prior mean.
    prior_offsets = np.zeros(class_count) if expected_offsets is None else expected_offsets
    offset_count = 0 if expected_offsets is None else class_count
    stddevs = np.array([LOG_SCALE_STDDEV] + [OFFSET_STDDEV] * offset_count)

    def compute_offsets(parameters: np.ndarray) -> np.ndarray:
        return prior_offsets + (parameters[1:] if offset_count else 0)

    def compute_logits(parameters: np.ndarray) -> np.ndarray:
        return np.exp(parameters[0]) * logits + compute_offsets(parameters)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        candidate = compute_logits(parameters)
        errors = weights[:, None] * (likelihood.apply_activation(candidate) - targets)
        gradient = np.array([np.exp(parameters[0]) * (errors * logits).sum(), *errors.sum(axis=0)[:offset_count]])
        loss = weights @ likelihood.compute_cross_entropy(targets, candidate) + ((parameters / stddevs) ** 2).sum() / 2
        return loss / sample_count, (gradient + parameters / stddevs**2) / sample_count

    bounds = [(-MAX_LOG_SCALE, MAX_LOG_SCALE), *[(None, None)] * offset_count]
    best = optimize.minimize(compute_loss_and_gradient, np.zeros(len(stddevs)), jac=True, bounds=bounds, tol=1e-6).x
    loss = float(np.average(likelihood.compute_cross_entropy(targets, compute_logits(best)), weights=weights))
    return Calibration(float(np.exp(best[0])), compute_offsets(best).astype("float32"), loss)
