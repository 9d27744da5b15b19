"""Fitting the image rule to 16-bit or transparent training images, which may lose their contrast by default."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from nin_keras.images.image_rule import FULL_RANGE, DecodedImage, ImageRule

MIN_FOREGROUND_CONTRAST = 32  # in gray levels, against the background
MAX_SUBSAMPLED_SIZE = 512


class PixelStatistics(NamedTuple):
    """The value ranges of one image, which `fit_image_rule` takes. Both exclude outlier pixels.

    Args:
        value_range: The range of its 16-bit values, if it is a 16-bit image.
        foreground_range: The range of its visible 8-bit values, if it has transparent regions.
    """

    value_range: tuple[float, float] | None = None
    foreground_range: tuple[float, float] | None = None


def compute_pixel_statistics(decoded_image: DecodedImage) -> PixelStatistics:
    value_range = foreground_range = None
    if decoded_image.is_16_bit:
        colors, alpha = decoded_image.read_16_bit_values(_subsample_image)
        value_range = _compute_robust_range(colors[alpha[..., 0] > 0])
    if decoded_image.image.has_transparency_data:
        pixels = np.asarray(decoded_image.convert_to_8_bit(_subsample_image))
        alpha = pixels[..., 3]
        alpha_threshold = alpha.max() / 2
        if alpha.min() < alpha_threshold:
            foreground_range = _compute_robust_range(pixels[alpha >= alpha_threshold][:, :3])
    return PixelStatistics(value_range, foreground_range)


def _subsample_image(image: Image.Image) -> Image.Image:
    return image.resize([min(length, MAX_SUBSAMPLED_SIZE) for length in image.size], Image.Resampling.NEAREST)


def _compute_robust_range(values: np.ndarray) -> tuple[float, float] | None:
    """Return the range of `values` without outliers, or None if there are no values."""
    if not values.size:
        return None
    low, high = np.quantile(values, (0.001, 0.999), method="nearest")
    if low < high:
        return float(low), float(high)
    # A few bright pixels on a uniform background are the content, not outliers.
    return float(values.min()), float(values.max())


def fit_image_rule(pixel_statistics: Iterable[PixelStatistics]) -> ImageRule:
    """Return the rule for images with these `pixel_statistics`.

    That is the default rule, unless it would lose most gray levels of the 16-bit images, or its white background
    would hide the foreground of a transparent image.
    """
    pixel_statistics = list(pixel_statistics)
    value_ranges = [statistics.value_range for statistics in pixel_statistics if statistics.value_range]
    foreground_ranges = [statistics.foreground_range for statistics in pixel_statistics if statistics.foreground_range]
    levels = _fit_levels(np.array(value_ranges)) if value_ranges else FULL_RANGE
    return ImageRule(background=_choose_background(foreground_ranges), levels=levels)


def _choose_background(foreground_ranges: list[tuple[float, float]]) -> int:
    """Return white, or else black, or else mid-gray: the first that hides none of `foreground_ranges`."""
    has_white_foreground = any(darkest > 255 - MIN_FOREGROUND_CONTRAST for darkest, _ in foreground_ranges)
    if not has_white_foreground:
        return 255
    has_black_foreground = any(lightest < MIN_FOREGROUND_CONTRAST for _, lightest in foreground_ranges)
    return 128 if has_black_foreground else 0


def _fit_levels(value_ranges: np.ndarray) -> tuple[int, int]:
    """Return `ImageRule.levels` for `value_ranges`, which has shape `(image_count, 2)`."""
    # Up to 2% of the images may be outliers, such as saturated frames.
    low = np.quantile(value_ranges[:, 0], 0.02, method="lower")
    high = np.quantile(value_ranges[:, 1], 0.98, method="higher")
    if high - low >= FULL_RANGE[1] / 4 or high == low:
        return FULL_RANGE
    if 64 <= high <= 255:  # 8-bit values in a 16-bit file
        return 0, 255
    margin = (high - low) / 20
    return max(0, int(low - margin)), min(FULL_RANGE[1], int(np.ceil(high + margin)))
