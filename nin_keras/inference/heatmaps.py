"""Converting class activation maps to heat maps and bounding boxes on the original image."""

import numpy as np

from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.runs.records import ModelMetadata
from nin_keras.tasks import MULTICLASS, Task
from nin_keras.utils.arrays import find_connected_components

TOP_ACTIVATION_FRACTION = 0.1
BOUNDING_BOX_THRESHOLD = 0.35  # a fraction of the heat map's maximum, tuned for overlap with ground-truth boxes


def compute_heatmap(
    class_maps: np.ndarray, class_index: int, task: Task = MULTICLASS, reference_class_index: int | None = None
) -> np.ndarray:
    """Return a map, normalized to 0-1, of how far the logits of a class exceed a baseline.

    Args:
        class_maps: One image's class maps, of shape `(height, width, class_count)`.
        class_index: The class to show.
        task: Provides the default baseline: the mean over classes or, if classes are independent, the class's
            spatial mean.
        against: The index of another class, whose logits are then the baseline.
    """
    logits = task.compute_decision_logits(class_maps)
    if reference_class_index not in (None, class_index):
        baseline = logits[..., reference_class_index]
    else:
        baseline = task.compute_heatmap_baseline(logits, class_index)
    logit_difference = logits[..., class_index] - baseline
    heatmap = np.maximum(logit_difference - max(0, logit_difference.min()), 0)
    return heatmap / max(heatmap.max(), 1e-12)


def upsample_heatmap(heatmap: np.ndarray, metadata: ModelMetadata, image_size: Size) -> np.ndarray:
    """Return `heatmap` interpolated to an EXIF-oriented image of `image_size`.

    Each cell is positioned at the center of its receptive field, which the model's `metadata` records.
    """
    input_size = (metadata["input_shape"][0], metadata["input_shape"][1])
    spans = ImageRule(**metadata["reading"]).compute_resize_ranges(image_size, input_size)
    grid = metadata["map_grid"]
    assert grid, "the model has no class maps"

    def build_interpolation_matrix(axis: int) -> np.ndarray:
        cell_count = heatmap.shape[axis]
        cell_centers = grid["origin"][axis] + grid["step"][axis] * np.arange(cell_count)
        image_span, input_span = spans[axis]
        # The center of each image pixel, in the coordinates of the model's input.
        pixel_centers = input_span.start + (np.arange(len(image_span)) + 0.5) * len(input_span) / len(image_span) - 0.5
        cell_weights = [np.interp(pixel_centers, cell_centers, one_hot) for one_hot in np.eye(cell_count)]
        matrix = np.zeros((image_size[axis], cell_count), "float32")  # pixels outside a crop stay zero
        matrix[image_span] = np.stack(cell_weights, axis=1)
        return matrix

    return build_interpolation_matrix(0) @ heatmap @ build_interpolation_matrix(1).T


def compute_bounding_box(heatmap: np.ndarray, image_size: Size) -> tuple[int, int, int, int]:
    """Return the box around the connected above-threshold region that contains the maximum of `heatmap`.

    The box is `(left, top, right, bottom)`, in the pixels of an image of `image_size`.
    """
    height, width = heatmap.shape
    is_active = heatmap >= BOUNDING_BOX_THRESHOLD * heatmap.max()
    pixel_indices = np.arange(heatmap.size).reshape(heatmap.shape)
    # An edge connects an active pixel to an active neighbor below it or to its right.
    vertical_edge_starts = pixel_indices[:-1][is_active[:-1] & is_active[1:]]
    horizontal_edge_starts = pixel_indices[:, :-1][is_active[:, :-1] & is_active[:, 1:]]
    edge_starts = np.concatenate([vertical_edge_starts, horizontal_edge_starts])
    edge_ends = np.concatenate([vertical_edge_starts + width, horizontal_edge_starts + 1])
    region_ids = find_connected_components(heatmap.size, edge_starts, edge_ends)
    rows, columns = np.nonzero(region_ids.reshape(heatmap.shape) == region_ids[heatmap.argmax()])

    y_scale = image_size[0] / height
    x_scale = image_size[1] / width
    left = int(columns.min() * x_scale)
    top = int(rows.min() * y_scale)
    right = round((columns.max() + 1) * x_scale)
    bottom = round((rows.max() + 1) * y_scale)
    return left, top, right, bottom


def select_top_activations(class_maps: np.ndarray) -> np.ndarray:
    """Return the top 10% of activations over all of one image's `class_maps`, scaled to 0-1, as in the NIN paper."""
    threshold = np.quantile(class_maps, 1 - TOP_ACTIVATION_FRACTION)
    return np.maximum(class_maps - threshold, 0) / max(class_maps.max() - threshold, 1e-12)
