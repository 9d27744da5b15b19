"""Validating arrays of pixels."""

from typing import Any

import numpy as np

from nin_keras.errors import NINError


def check_pixels(images: np.ndarray, name: str) -> None:
    """Raise `NINError` if `images` are not on the 0-255 scale. `name` identifies them in the message."""
    if images.dtype.kind not in "uif":
        raise NINError(f"{name} must contain numbers from 0 to 255. Received dtype {images.dtype}.")
    if images.dtype == np.uint8 or images.size == 0:
        return
    min_value, max_value = images.min(), images.max()
    if not (np.isfinite(min_value) and np.isfinite(max_value)):
        raise NINError(f"{name} contains NaN or infinite values. Pixels must be from 0 to 255.")
    if images.dtype.kind == "f" and min_value >= 0 and 0 < max_value <= 1.001:
        raise NINError(f"{name} looks scaled to 0-1. The model rescales its input, so pass 0-255, as in `x * 255`.")
    sampled_images = images[:: max(1, len(images) // 64)]
    # Rounding to uint8 would destroy fractional values in a narrow range.
    has_narrow_range = max_value <= 8 or (min_value < 0 and max_value < 64)
    is_standardized = has_narrow_range and (sampled_images % 1).any()
    # Bicubic resizing overshoots 0-255, but only slightly.
    is_out_of_range = min_value < -0.2 * max_value or max_value > 306
    if is_standardized or is_out_of_range or np.minimum(sampled_images, 0).mean() < -2:
        raise NINError(
            f"{name} ranges from {min_value:g} to {max_value:g}, so it looks standardized or on another scale. "
            "The model rescales its input, so pass pixels as 0-255."
        )


def convert_to_images(images: Any, name: str) -> np.ndarray:
    """Return `images` as a uint8 batch of shape `(count, height, width, channels)`.

    Grayscale images may omit the channel axis. `name` identifies `images` in error messages.
    """
    array = np.asarray(images)
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4 or array.shape[3] not in (1, 3, 4) or 0 in array.shape:
        raise NINError(
            f"{name} must have shape (count, height, width, channels), with 1, 3 or 4 channels last and at least one "
            f"image. Received {np.shape(images)}."
        )
    check_pixels(array, name)
    return array if array.dtype == np.uint8 else np.rint(array).clip(0, 255).astype("uint8")
