"""The out-of-distribution (OOD) score, which the public interface calls `unfamiliarity`.

It is a Mahalanobis distance from the pooled features of the training images, under a low-rank covariance. A large
margin between the logits lowers it, and a blank or noisy image raises it. A score above 1 marks an image as OOD.
"""

import io
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from nin_keras.layers.common import Float32Layer, Shape
from nin_keras.utils.arrays import Tensor

OOD_STATISTICS_FILE = "familiarity.npz"
OOD_LAYER_NAME = "unfamiliarity_score"
TARGET_FALSE_POSITIVE_RATE = 0.03
MAX_DIRECTION_VALUES = 54_000  # limits the rank, so that the statistics add little to a file's size
STDDEV_FLOOR = 0.2  # as a fraction of a layer's mean standard deviation; it limits the weight of a nearly dead channel
TEXTURE_ROW_COUNT = 32  # the approximate number of pixel rows that the blank and noise checks sample


class TextureLimits(NamedTuple):
    """The values of `OODStatistics.least_contrast` and `OODStatistics.most_roughness`."""

    min_contrast: float
    max_roughness: float


class OODParameters(NamedTuple):
    """`norm_power` is `OODStatistics.power`. `margin_fraction` is the margin's spread relative to the distance's."""

    norm_power: float
    margin_fraction: float


FROM_SCRATCH_PARAMETERS, BACKBONE_PARAMETERS = OODParameters(0.5, 0.1), OODParameters(1.0, 0.4)


@dataclass(frozen=True, eq=False)
class OODStatistics:
    """The fitted parameters of `OODScore`. The field names are the keys of `familiarity.npz`.

    Args:
        power: Each layer's pooled features are divided by this power of their norm.
        centre: The mean of those features over the training images.
        scale: The factor that standardizes each feature.
        directions: The principal directions, each scaled by the fraction of a displacement along it to discount.
        margin_weight: The factor of the logit margin, which is subtracted from the log distance.
        largest_margin: The upper limit of that margin.
        limit: The log distance that gives a score of 1.
        least_contrast: An image with a lower pixel standard deviation counts as blank.
        most_roughness: An image with a higher roughness counts as noise.
        weights: The digest of the model weights that these statistics were fitted for.
    """

    power: float
    centre: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    margin_weight: float = 0.0
    largest_margin: float = 0.0
    limit: float = 0.0
    least_contrast: float = 0.0
    most_roughness: float = np.inf
    weights: str = ""

    def serialize(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, **asdict(self))
        return buffer.getvalue()

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


class OODScore(Float32Layer):
    """Maps `[images, logits, *pooled_features]` to a score per image. It is added for inference, and never saved."""

    def __init__(self, statistics: OODStatistics, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.statistics = statistics

    def call(self, inputs: list[Tensor]) -> Tensor:
        images, logits, *pooled_features = inputs
        statistics = self.statistics
        margin_term = statistics.margin_weight * ops.minimum(_compute_margin(logits), statistics.largest_margin)
        log_distance = _compute_log_distance(_normalize_features(pooled_features, statistics.power), statistics)
        distance_score = ops.exp(log_distance - margin_term - statistics.limit)
        contrast, roughness = _compute_texture(images)
        blank_score = statistics.least_contrast / (contrast + 0.1)
        noise_score = roughness / statistics.most_roughness
        return ops.maximum(distance_score, ops.maximum(blank_score, noise_score))

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (input_shape[0][0],)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "statistics": self.statistics}


def fit_ood_statistics(
    pooled_features: list[np.ndarray],
    logits: np.ndarray | None,
    holdout_count: int,
    texture_limits: TextureLimits,
    parameters: OODParameters,
) -> OODStatistics:
    """Fit the score so that about `TARGET_FALSE_POSITIVE_RATE` of new in-distribution images exceed 1.

    Args:
        pooled_features: An array of shape `(sample_count, channel_count)` for each selected layer.
        logits: The samples' logits, or None if their margin should not count.
        holdout_count: This many leading samples set the threshold. The others fit the Gaussian.
        texture_limits: The limits for blank and noisy images.
        parameters: The constants for this kind of network.
    """
    features = ops.convert_to_numpy(_normalize_features(pooled_features, parameters.norm_power))
    channel_counts = [layer_features.shape[1] for layer_features in pooled_features]
    statistics = _fit_gaussian(features[holdout_count:], channel_counts, parameters.norm_power)
    scores = ops.convert_to_numpy(_compute_log_distance(features[:holdout_count], statistics))
    if logits is not None:
        margins = ops.convert_to_numpy(_compute_margin(logits))
        margin_weight = float(parameters.margin_fraction * scores.std() / max(margins.std(), 1e-3))
        statistics = replace(statistics, margin_weight=margin_weight, largest_margin=float(margins.max()))
        scores = scores - margin_weight * margins[:holdout_count]
    min_contrast, max_roughness = texture_limits
    return replace(
        statistics, limit=_fit_log_threshold(scores), least_contrast=min_contrast, most_roughness=max_roughness
    )


def fit_texture_limits(images: np.ndarray) -> TextureLimits:
    contrast, roughness = map(ops.convert_to_numpy, _compute_texture(images.astype("float32")))
    return TextureLimits(float(np.quantile(contrast, 0.005) / 2), float(max(1.25 * np.quantile(roughness, 0.995), 1)))


def _normalize_features(pooled_features: list[Tensor], power: float) -> Tensor:
    """Divide each layer's features by their norm to the given `power`, and concatenate the layers."""
    normalized = []
    for features in pooled_features:
        squared_norm = ops.sum(features * features, axis=1, keepdims=True) + 1e-12
        normalized.append(features * ops.power(squared_norm, -power / 2))
    return ops.concatenate(normalized, 1)


def _compute_log_distance(features: Tensor, statistics: OODStatistics) -> Tensor:
    standardized = (features - statistics.centre) * statistics.scale
    projections = ops.matmul(standardized, statistics.directions)
    squared_distance = ops.sum(standardized * standardized, axis=1) - ops.sum(projections * projections, axis=1)
    return ops.log(ops.maximum(squared_distance, 1e-6))


def _compute_margin(logits: Tensor) -> Tensor:
    return ops.max(logits, axis=1) - ops.mean(logits, axis=1)


def _compute_texture(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's pixel standard deviation, and its roughness.

    Roughness is the mean squared difference of neighboring pixels, divided by the variance. It is 2 for white noise.
    """
    _, height, width, channel_count = images.shape
    rows = images[:, :: max(1, height // TEXTURE_ROW_COUNT)]
    # Runtimes are slow along an axis of length 3, so each row is flattened, and the first pixel's color is tiled.
    rows = ops.reshape(rows, (-1, rows.shape[1], width * channel_count))
    rows = rows - ops.tile(rows[:, :1, :channel_count], (1, 1, width))
    variance = ops.relu(ops.mean(rows * rows, axis=(1, 2)) - ops.square(ops.mean(rows, axis=(1, 2))))
    differences = rows[:, :, channel_count:] - rows[:, :, :-channel_count] if width > 1 else 0 * rows
    return ops.sqrt(variance), ops.mean(differences * differences, axis=(1, 2)) / (variance + 1)


def _fit_gaussian(features: np.ndarray, channel_counts: list[int], power: float) -> OODStatistics:
    """Fit a Gaussian that is isotropic in the standardized features, except along its top principal directions."""
    sample_count, feature_count = features.shape
    layer_stddevs = np.split(features.std(axis=0), np.cumsum(channel_counts)[:-1])
    scale = np.concatenate([1 / (stddevs + STDDEV_FLOOR * stddevs.mean() + 1e-4) for stddevs in layer_stddevs])
    scale, center = scale.astype("float32"), features.mean(axis=0)
    standardized = (features - center) * scale / math.sqrt(sample_count)
    rank = max(1, min(MAX_DIRECTION_VALUES // feature_count, sample_count // 3, 3 * feature_count // 4))
    # Randomized subspace iteration is much faster than a full eigendecomposition.
    basis = np.random.default_rng(0).standard_normal((feature_count, min(feature_count, rank + 16)), "float32")
    for _ in range(4):
        basis = np.linalg.qr(standardized.T @ (standardized @ basis)).Q
    projected = standardized @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected)
    variances, directions = np.maximum(variances[-rank:], 1e-9), basis @ rotation[:, -rank:]
    residual_variance = max((np.square(standardized).sum() - variances.sum()) / max(1, feature_count - rank), 0.01)
    discounts = np.sqrt(np.maximum(1 - residual_variance / variances, 0))
    return OODStatistics(power, center, scale, (directions * discounts).astype("float32"))


def _fit_log_threshold(scores: np.ndarray) -> float:
    """Return the larger of the empirical quantile and a normal prediction bound, which suits a small sample."""
    from scipy import special

    sample_count, quantile = len(scores), 1 - TARGET_FALSE_POSITIVE_RATE
    if sample_count < 3:
        return float(scores.max() + 1)
    radius = special.stdtrit(sample_count - 1, quantile) * scores.std(ddof=1) * math.sqrt(1 + 1 / sample_count)
    return float(max(scores.mean() + radius, np.quantile(scores, quantile, method="weibull"), scores.mean() + 0.01))
