"""The linear probe: fitting the class layers to the feature maps of a frozen backbone, in closed form.

The class layers and global average pooling are both linear, so their order does not matter. Each feature map can
therefore be pooled first, which leaves one feature vector per image. Fitting the class layers to those vectors is a
ridge regression. It is solved exactly from running sums, so it needs no memory per sample.

A "view" of an image is the image itself or its horizontal flip. The views of an image divide its weight equally.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import keras
import numpy as np
from scipy import linalg

from nin_keras.errors import NINError
from nin_keras.layers import Augmentation, GlobalAveragePooling, SelfAttention
from nin_keras.models.graph import Operation, clone_layer, identity
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks import Task
from nin_keras.training import devices
from nin_keras.utils.arrays import Tensor, group_indices

# The L2 strengths that cross-validation chooses from. They apply to features whose mean squared norm is 1.
RIDGE_ALPHAS = (0.1, 0.3, 1.0, 3.0)
# The scale of each further head input, relative to the first one, which is the backbone's last feature map.
SECONDARY_FEATURE_SCALE = 0.5
MAX_CROSS_VALIDATION_SAMPLES = 2000
MAX_STORED_SAMPLES = 25_000  # whose features are kept for `update`; each takes about 12 kB
# Batches are buffered up to this size, since a matrix product of few rows is limited by memory bandwidth.
MIN_ACCUMULATION_SAMPLES = 1000

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # images or their features, dense targets, and sample weights


@dataclass(frozen=True)
class LinearProbeResult:
    """A fitted probe, with its results on the first samples, which are the cross-validated ones.

    Args:
        kernel: Shape `(feature_count, class_count)`.
        bias: Shape `(class_count,)`.
        loss: The loss of `logits`.
        metric_value: The task's primary metric of `logits`.
        logits: Each sample's logits, from a fit that excludes its fold.
        pooled_features: The features of the same samples, as one array per head input.
        view_features: The features of every sample, as float16 of shape `(sample_count, view_count, feature_count)`,
            or None if there are more than `MAX_STORED_SAMPLES`.
    """

    kernel: np.ndarray
    bias: np.ndarray
    loss: float
    metric_value: float
    logits: np.ndarray
    pooled_features: list[np.ndarray]
    view_features: np.ndarray | None


class RidgeStatistics:
    """Accumulates the weighted sums that a ridge regression needs, and keeps the first batches for cross-validation."""

    def __init__(self) -> None:
        self.sample_count = 0
        self.weight_sum = 0.0
        # These get their shapes by broadcasting, when the first batch is accumulated.
        self.feature_sum = np.zeros(1)
        self.target_sum = np.zeros(1)
        self.feature_products = np.zeros(1)  # XᵀWX, for features X and sample weights W
        self.feature_target_products = np.zeros(1)  # XᵀWY, for targets Y
        self.cross_validation_batches: list[Batch] = []
        self.stored_features: list[np.ndarray] = []
        self._pending_batches: list[Batch] = []

    def add_batch(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add a batch whose `features` have shape `(sample_count, view_count, feature_count)`."""
        batch = features, targets, weights
        if _count_samples(self.cross_validation_batches) < MAX_CROSS_VALIDATION_SAMPLES:
            self.cross_validation_batches.append(batch)
        self._pending_batches.append(batch)
        if _count_samples(self._pending_batches) >= MIN_ACCUMULATION_SAMPLES:
            self.accumulate_pending_batches()

    def accumulate_pending_batches(self) -> None:
        if not self._pending_batches:
            return
        features, targets, weights = _concatenate_batches(self._pending_batches)
        self._pending_batches = []

        # Each view becomes a matrix row. Both factors of a product carry the square root of that view's weight.
        view_count = features.shape[1]
        sqrt_weights = np.sqrt(weights.repeat(view_count) / view_count)
        weighted_features = sqrt_weights[:, None] * features.reshape(len(sqrt_weights), -1).astype("float64")
        weighted_targets = sqrt_weights[:, None] * targets.repeat(view_count, axis=0)

        self.sample_count += len(weights)
        if self.sample_count <= MAX_STORED_SAMPLES:
            self.stored_features.append(features.astype("float16"))
        self.weight_sum += float(weights.sum())
        self.feature_sum = self.feature_sum + sqrt_weights @ weighted_features
        self.target_sum = self.target_sum + sqrt_weights @ weighted_targets
        self.feature_products = weighted_features.T @ weighted_features + self.feature_products
        self.feature_target_products = self.feature_target_products + weighted_features.T @ weighted_targets


class _RidgeSolver:
    """Solves a ridge regression for any L2 strength, from one eigendecomposition of the features' scatter matrix.

    In the basis of the eigenvectors, the solution for a strength `alpha` is a division by `eigenvalues + alpha`.
    `features`, `targets` and `weights` are those of the cross-validated samples.
    """

    def __init__(self, statistics: RidgeStatistics, channel_counts: list[int]) -> None:
        self.features, self.targets, self.weights = _concatenate_batches(statistics.cross_validation_batches)
        self.weight_sum = weight_sum = statistics.weight_sum
        self.mean_weight = weight_sum / statistics.sample_count
        self.feature_mean = feature_mean = statistics.feature_sum / weight_sum
        self.target_mean = target_mean = statistics.target_sum / weight_sum

        # Centering the features and the targets exempts the bias from the L2 penalty.
        scatter = statistics.feature_products - weight_sum * np.outer(feature_mean, feature_mean)
        cross_scatter = statistics.feature_target_products - weight_sum * np.outer(feature_mean, target_mean)
        feature_scales = _compute_feature_scales(np.diag(scatter) / weight_sum, channel_counts)
        eigenvalues, eigenvectors = self._decompose_scatter(scatter, feature_scales)
        self.eigenvalues = np.maximum(eigenvalues, 0)
        self.basis = feature_scales[:, None] * eigenvectors
        self.projected_cross_scatter = self.basis.T @ cross_scatter

        sample_count, view_count, feature_count = self.features.shape
        centered_features = (self.features - feature_mean.astype("float32")).reshape(-1, feature_count)
        projected_features = centered_features @ self.basis.astype("float32")
        self.projected_features = projected_features.reshape(sample_count, view_count, -1)
        self.view_weights = np.repeat(self.weights[:, None] / view_count, view_count, axis=1)

    def _decompose_scatter(self, scatter: np.ndarray, feature_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues and eigenvectors of `scatter`, after scaling the features by `feature_scales`."""
        sample_count, view_count, feature_count = self.features.shape
        has_all_samples = sample_count < MAX_CROSS_VALIDATION_SAMPLES
        if has_all_samples and sample_count * view_count < feature_count:
            # With fewer views than features, the views' Gram matrix is smaller and has the same nonzero eigenvalues.
            sqrt_weights = np.sqrt(self.weights / view_count)[:, None, None]
            weighted_features = sqrt_weights * (self.features - self.feature_mean) * feature_scales
            design_matrix = weighted_features.reshape(-1, feature_count)
            eigenvalues, gram_eigenvectors = np.linalg.eigh(design_matrix @ design_matrix.T)
            singular_values = np.sqrt(np.maximum(eigenvalues, 1e-9 * self.mean_weight))
            return eigenvalues, design_matrix.T @ gram_eigenvectors / singular_values
        # NumPy's `eigh` always computes in float64, which takes twice as long.
        return linalg.eigh((scatter * np.outer(feature_scales, feature_scales)).astype("float32"), driver="evd")

    def compute_kernel(self, alpha: float) -> np.ndarray:
        """Return the matrix that maps centered features to centered targets, for the L2 strength `alpha`."""
        return self.basis @ (self.projected_cross_scatter / (self.eigenvalues + alpha)[:, None])

    def compute_leave_out_outputs(self, alpha: float, fold_batches: list[list[np.ndarray]]) -> np.ndarray:
        """Return each sample's regression outputs from a fit that excludes its fold, without fitting again.

        A fold's block `H` of the hat matrix is the influence of its targets on its fitted outputs. If `r` are the
        fold's residuals in the full fit, then `(I - H)⁻¹ r` are its residuals in the fit that excludes it.

        Args:
            alpha: The L2 strength.
            fold_batches: Lists of folds of equal size, each solved as one batch. A fold is an array of sample indices.
        """
        view_count, class_count = self.features.shape[1], len(self.target_mean)
        inverse_eigenvalues = 1 / (self.eigenvalues + alpha)
        coefficients = (inverse_eigenvalues[:, None] * self.projected_cross_scatter).astype("float32")
        outputs = np.empty(self.targets.shape)
        for folds in fold_batches:
            sample_indices = np.concatenate(folds)
            # The first two axes of these arrays are the fold, and the views of all of its samples.
            fold_features = self.projected_features[sample_indices].reshape(len(folds), -1, len(self.eigenvalues))
            centered_targets = np.repeat(self.targets[sample_indices] - self.target_mean, view_count, axis=0)
            fold_targets = centered_targets.reshape(*fold_features.shape[:2], -1)
            residuals = fold_targets - fold_features @ coefficients

            bias_influence = 1 / self.weight_sum
            hat_matrix = (fold_features * inverse_eigenvalues.astype("float32")) @ fold_features.mT + bias_influence
            hat_matrix *= self.view_weights[sample_indices].reshape(len(folds), 1, -1)
            # A diagonal slightly above 1 keeps the system from being singular.
            leave_out_residuals = np.linalg.solve(1.000001 * np.eye(hat_matrix.shape[1]) - hat_matrix, residuals)

            unflipped_residuals = leave_out_residuals.reshape(-1, view_count, class_count)[:, 0]
            outputs[sample_indices] = self.targets[sample_indices] - unflipped_residuals
        return outputs


def solve_ridge_regression(
    statistics: RidgeStatistics, channel_counts: list[int], task: Task, fold_ids: np.ndarray | None = None
) -> LinearProbeResult:
    """Fit a ridge regression to the targets, and calibrate it so that its outputs are logits.

    Args:
        statistics: The accumulated features and targets.
        channel_counts: The number of features that each head input contributes.
        task: Provides the calibration and the metric.
        fold_ids: Each sample's fold in the cross-validation of the L2 strength. By default, one sample is one fold.
    """
    statistics.accumulate_pending_batches()
    if not statistics.sample_count:
        raise NINError("Every image has a sample weight or class weight of 0, so there is nothing to train on.")
    solver = _RidgeSolver(statistics, channel_counts)
    fold_batches = _group_folds_by_size(len(solver.targets), fold_ids)

    # The strengths are scaled by the mean sample weight, so that only the ratios of the weights matter.
    alphas = (solver.mean_weight * np.array(RIDGE_ALPHAS)).tolist()
    normalized_weights = solver.weights / solver.mean_weight
    leave_out_outputs = {alpha: solver.compute_leave_out_outputs(alpha, fold_batches) for alpha in alphas}
    calibrations = {
        alpha: task.calibrate_probe(outputs, solver.targets, normalized_weights)
        for alpha, outputs in leave_out_outputs.items()
    }
    best_alpha = min(calibrations, key=lambda alpha: calibrations[alpha].loss)

    calibration = calibrations[best_alpha]
    logits = calibration(leave_out_outputs[best_alpha])
    evaluator = task.evaluate_outputs(task.decode_targets(solver.targets), task.apply_activation(logits))
    kernel = solver.compute_kernel(best_alpha)
    unflipped_features = solver.features[:, 0]
    return LinearProbeResult(
        kernel=calibration.scale * kernel,
        bias=calibration(solver.target_mean - solver.feature_mean @ kernel),
        loss=calibration.loss,
        metric_value=evaluator.compute_primary_metric(),
        logits=logits,
        pooled_features=split_by_head_input(unflipped_features, channel_counts, axis=1),
        view_features=np.concatenate(statistics.stored_features)
        if statistics.sample_count <= MAX_STORED_SAMPLES
        else None,
    )


def fit_linear_probe(
    model: keras.Model,
    batches: Iterable[Batch],
    task: Task,
    horizontal_flip: bool,
    precision: str,
    fold_ids: np.ndarray | None = None,
) -> LinearProbeResult:
    """Fit the class layers of `model` to the features of its backbone, and assign their weights.

    Args:
        model: A model on a backbone.
        batches: Unaugmented images, with their targets and sample weights.
        task: Provides the calibration and the metric.
        horizontal_flip: Whether to fit the horizontal flip of each image too.
        precision: The dtype policy in which the backbone runs.
        fold_ids: Each sample's cross-validation fold. By default, one sample is one fold.
    """
    structure = ModelStructure(model)
    with devices.use_one_device():  # every process fits all the samples, and so gets the same result
        feature_extractor = _build_feature_extractor(structure, precision)
        statistics = _collect_statistics(feature_extractor, batches, horizontal_flip)
    return fit_class_layers(structure, statistics, task, fold_ids)


def fit_class_layers(
    structure: ModelStructure, statistics: RidgeStatistics, task: Task, fold_ids: np.ndarray | None
) -> LinearProbeResult:
    """Solve the ridge regression of `statistics`, and assign the result to the model's class layers."""
    channel_counts = [feature_maps.shape[-1] for feature_maps in structure.head_inputs]
    result = solve_ridge_regression(statistics, channel_counts, task, fold_ids)

    # The class layers are 1×1 convolutions whose outputs are summed, so each gets an equal fraction of the bias.
    kernels = split_by_head_input(result.kernel, channel_counts)
    for node, kernel in zip(structure.class_layers, kernels, strict=True):
        node.operation.set_weights([kernel[None, None], result.bias / len(channel_counts)])
    return result


def apply_class_layers(structure: ModelStructure, features: np.ndarray) -> np.ndarray:
    """Return the model's logits for the concatenated pooled `features` of its head's inputs."""
    kernels, biases = zip(*(node.operation.get_weights() for node in structure.class_layers), strict=True)
    return features.astype("float32") @ np.concatenate(kernels, axis=2)[0, 0] + sum(biases)


def _build_feature_extractor(structure: ModelStructure, precision: str) -> keras.Model:
    """Return a compiled model from images to the concatenated spatial means of the head's inputs."""
    preprocessing_operations = {node.operation for node in structure.preprocessing}

    def clone_without_augmentation(operation: Operation) -> Callable[..., Tensor]:
        if isinstance(operation, Augmentation):
            return identity
        return clone_layer(operation, dtype="float32" if operation in preprocessing_operations else precision)

    inputs = keras.Input(structure.input.shape[1:])
    head_inputs = structure.apply(inputs, clone_without_augmentation, end=structure.head_inputs)
    pooled_features = [
        GlobalAveragePooling(name=f"head_mean_{index}")(feature_maps) for index, feature_maps in enumerate(head_inputs)
    ]
    features = keras.layers.Concatenate(dtype="float32", name="head_means")(pooled_features)
    feature_extractor = keras.Model(inputs, features)
    # On a CPU, XLA makes convolutions slower, but makes a transformer 50% faster.
    is_transformer = any(isinstance(layer, SelfAttention) for layer in structure.layers)
    feature_extractor.compile(jit_compile=devices.should_use_xla() or is_transformer)
    return feature_extractor


def _collect_statistics(
    feature_extractor: keras.Model, batches: Iterable[Batch], horizontal_flip: bool
) -> RidgeStatistics:
    statistics, padded_batch_size = RidgeStatistics(), 0
    image_shape = feature_extractor.input_shape[1:]
    for images, targets, weights in batches:
        # A smaller batch is padded, so that the model is compiled for only one shape.
        padded_batch_size = max(padded_batch_size, len(images))
        padded_images = np.resize(images, (padded_batch_size, *image_shape))
        views = [padded_images, padded_images[:, :, ::-1]] if horizontal_flip else [padded_images]
        view_features = [feature_extractor.predict_on_batch(view)[: len(images)] for view in views]
        statistics.add_batch(np.stack(view_features, axis=1), targets, weights)
    return statistics


def _compute_feature_scales(variances: np.ndarray, channel_counts: list[int]) -> np.ndarray:
    """Return a factor per feature that gives each head input a total variance of 1, times its relative scale."""
    variances_by_input = split_by_head_input(variances, channel_counts)
    total_variances = np.array([input_variances.sum() for input_variances in variances_by_input])
    relative_scales = np.array([1.0] + [SECONDARY_FEATURE_SCALE] * (len(channel_counts) - 1))
    return np.repeat(relative_scales / np.sqrt(np.maximum(total_variances, 1e-12)), channel_counts)


def _group_folds_by_size(sample_count: int, fold_ids: np.ndarray | None) -> list[list[np.ndarray]]:
    """Return the folds of the first `sample_count` samples as arrays of indices, in one list per fold size."""
    sample_indices = np.arange(sample_count)
    folds_by_size = defaultdict(list)
    for fold in group_indices(sample_indices, sample_indices if fold_ids is None else fold_ids[:sample_count]):
        folds_by_size[len(fold)].append(fold)
    return list(folds_by_size.values())


def split_by_head_input(values: np.ndarray, channel_counts: list[int], axis: int = 0) -> list[np.ndarray]:
    return np.split(values, np.cumsum(channel_counts)[:-1], axis=axis)


def _count_samples(batches: list[Batch]) -> int:
    return sum(len(features) for features, _, _ in batches)


def _concatenate_batches(batches: list[Batch]) -> Batch:
    features, targets, weights = map(np.concatenate, zip(*batches, strict=True))
    return features, targets, weights
