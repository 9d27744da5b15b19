"""Rejecting a model that even an exact export would get wrong, because it was trained on other pixels or labels."""

from dataclasses import replace

import keras
import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.errors import NINError
from nin_keras.inference.class_order import list_class_orders
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.predictions import estimate_improvement
from nin_keras.layers import MLPConv
from nin_keras.models.structure import ModelStructure
from nin_keras.tasks.base import Evaluator, Task
from nin_keras.utils.arrays import count_images_within

OTHER_PIXEL_SCALES = {"0-1": (255, 0), "-1 to 1": (127.5, -1)}  # the divisor and the offset
PIXEL_SCALE_REMEDY = "Every export takes pixels in 0-255, so train it on those. Nothing was written."
MIN_MEAN_PIXEL = 6.0  # in gray levels; the estimate can be negative, since batch norm's moving mean lags the weights
# An improvement is significant beyond this many quantization tolerances, plus this many standard errors.
TOLERANCE_FACTOR, STANDARD_ERROR_FACTOR = 10, 3


def check_predictions(
    network: keras.Model,
    reference: Classifier,
    task: Task,
    dataset: Dataset,
    sample_indices: np.ndarray,
    labels: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Raise if the model is significantly better with another pixel scale or class order, or is at chance.

    Args:
        network: The Keras model.
        reference: The same model as a classifier.
        task: The task to score by.
        dataset: The verification data.
        sample_indices: The samples that the model was run on.
        labels: Their labels, numbered as in the model.
        outputs: The model's outputs for them.
    """
    if operating_point := reference.facts["operating_point"]:  # a high target recall can cost most of the accuracy
        task = replace(task, thresholds=tuple(operating_point["default_thresholds"] or ()))
    class_count, metric = outputs.shape[-1], task.primary_metric
    baseline = task.evaluate_outputs(labels, outputs)

    def format_score(evaluator: Evaluator) -> str:
        return metric.format_value(evaluator.compute_primary_metric())

    def is_significantly_better(candidate: Evaluator, sample_count: int) -> bool:
        improvement, standard_error = estimate_improvement(task, candidate, baseline, sample_count)
        return improvement > TOLERANCE_FACTOR * metric.quantization_tolerance + STANDARD_ERROR_FACTOR * standard_error

    subset_size = max(32, min(256, count_images_within(2**22, dataset.images.shape)))
    images = dataset.images.read(sample_indices[:subset_size]).astype("float32")
    for scale_name, (divisor, offset) in OTHER_PIXEL_SCALES.items():
        (rescaled_outputs,) = reference.run(images / divisor + offset, [task.output_name])
        rescaled = task.evaluate_outputs(labels[: len(images)], rescaled_outputs)
        if is_significantly_better(rescaled, len(images)):
            raise NINError(
                f"The model scores {format_score(baseline)} on pixels in 0-255 and {format_score(rescaled)} on pixels "
                f"scaled to {scale_name}, so it was trained on those. {PIXEL_SCALE_REMEDY}"
            )
    for description, class_indices in list_class_orders(dataset, class_count).items():
        reordered = task.evaluate_outputs(
            task.remap_labels(dataset.labels[sample_indices], class_indices, class_count), outputs
        )
        if is_significantly_better(reordered, len(labels)):
            raise NINError(
                f"The model's class_names are in another order than it was trained in: it scores "
                f"{format_score(baseline)} by name, and {format_score(reordered)} with the classes {description}. "
                "Build it with the training data's `class_names`. Nothing was written."
            )
    if task.is_at_chance(baseline.compute_scores()):
        check_training_pixel_scale(network, dataset.images.shape)
        raise NINError(
            f"The model is at chance on this data: {format_score(baseline)} of {len(labels):,} images in {class_count} "
            "classes. Check that it was trained, on pixels in 0-255 and with these labels. Nothing was written."
        )


def check_training_pixel_scale(network: keras.Model, input_shape: tuple[int, int, int]) -> None:
    """Raise if the first batch norm's moving mean shows that the training pixels were near 0."""
    structure = ModelStructure(network)
    block = structure.get_consumers(structure.preprocessed)[0].operation
    if not (isinstance(block, MLPConv) and block.batch_norm):
        return
    convolution, batch_norm = block.units[0]
    inputs = keras.Input(input_shape)
    first_layer = keras.Model(inputs, convolution(structure.apply(inputs, end=structure.preprocessed)))
    responses = first_layer(np.stack([np.zeros(input_shape, "float32"), np.full(input_shape, 255, "float32")]))
    black_response, white_response = keras.ops.convert_to_numpy(responses).astype("float32").mean(axis=(1, 2))
    moving_mean, direction = keras.ops.convert_to_numpy(batch_norm.moving_mean), white_response - black_response
    if not moving_mean.any() or np.abs(direction).max() <= 0.1:
        return
    mean_pixel = 255 * (moving_mean - black_response) @ direction / (direction @ direction)
    if mean_pixel < MIN_MEAN_PIXEL:
        raise NINError(
            "The model's batch norm has only seen pixels near 0, so it was trained on the scale 0-1 or on "
            f"standardized ones. {PIXEL_SCALE_REMEDY} If its images really are that dark, pass some as `data`."
        )
