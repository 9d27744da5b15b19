"""Validating and converting class labels: class indices, one-hot rows and multi-hot rows."""

from typing import Any

import numpy as np

from nin_keras.errors import NINError

CLASS_LIMIT = 25_000  # ImageNet-21k has 21,841


def encode_multi_hot(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return float32 rows of shape `(sample_count, class_count)`, from class indices or from rows."""
    if labels.ndim == 1 or labels.shape[-1] == 1 < class_count:
        return (labels.reshape(-1, 1) == np.arange(class_count)).astype("float32")
    return labels.astype("float32")


def convert_to_labels(labels: Any, image_count: int, name: str, class_count: int | None = None) -> np.ndarray:
    """Return class indices for sparse or one-hot `labels`, and boolean rows for multi-hot ones.

    Args:
        labels: The user's array.
        image_count: The expected number of labels.
        name: The array's name in error messages.
        class_count: The number of classes, if it is known.
    """
    array = np.asarray(labels)
    if array.ndim not in (1, 2) or len(array) != image_count or array.dtype.kind not in "uifb":
        raise NINError(
            f"{name} must hold a class number or a row of 0 and 1 for each of {image_count} images. "
            f"Received shape {array.shape} and dtype {array.dtype}."
        )
    if array.ndim == 2 and array.shape[1] > 1:
        is_one_hot = np.allclose(array.sum(axis=1), 1, atol=0.01)
        if class_count not in (None, array.shape[1]) or not (is_one_hot or np.isin(array, (0, 1)).all()):
            raise NINError(
                f"{name} must have one column per class, and rows that sum to 1 or hold only 0 and 1. "
                f"Received shape {array.shape}."
            )
        return array.argmax(axis=1) if is_one_hot else array.astype(bool)
    array, max_index = array.reshape(-1), (class_count or CLASS_LIMIT) - 1
    is_valid = (array >= 0) & (array <= max_index) & (array == np.floor(array.astype("float64")))
    if not is_valid.all():
        raise NINError(f"{name} holds the label {array[~is_valid][0]}, out of range: use integers 0 to {max_index}.")
    return array.astype("int64")


def concatenate_labels(label_arrays: list[np.ndarray], name: str) -> np.ndarray:
    """Concatenate results of `convert_to_labels`. If any is multi-hot, class indices are converted back to rows."""
    column_counts = {labels.shape[1] for labels in label_arrays if labels.ndim == 2}
    if not column_counts:
        return np.concatenate(label_arrays)
    class_count = max(column_counts)
    if len(column_counts) > 1 or any(labels.max() >= class_count for labels in label_arrays):
        raise NINError(f"The multi-hot labels of {name} differ in their number of classes. Give each one column.")
    return np.concatenate([encode_multi_hot(labels, class_count) > 0 for labels in label_arrays])
