"""Drawing heatmap overlays and grids of class maps."""

import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nin_keras.images.image_rule import Size
from nin_keras.inference.heatmaps import compute_bounding_box, select_top_activations, upsample_heatmap
from nin_keras.runs.records import ModelMetadata

# The colormap, from low to high values: dark purple, red, orange and yellow. PALETTE interpolates it to 256 RGB colors.
COLORMAP_STOPS = np.array([(60, 0, 110), (220, 30, 40), (255, 150, 0), (255, 255, 120)], "float32")
PALETTE = np.stack(
    [np.interp(np.arange(256), np.linspace(0, 255, len(COLORMAP_STOPS)), channel) for channel in COLORMAP_STOPS.T],
    axis=1,
)
BOX_COLOR = (0, 255, 255)
BOX_HEATMAP_SIZE = 192  # the longer side of the upsampled heatmap that a bounding box is computed from
TILE_SIZE = 128
TILE_SPACING = 4
CAPTION_HEIGHT = 20
MAX_CLASS_TILE_COUNT = 100


def scale_size(size: Size, longer_side: int) -> Size:
    """Return `size` scaled to have a longer side of `longer_side`, with the same aspect ratio."""
    height = round(size[0] * longer_side / max(size))
    width = round(size[1] * longer_side / max(size))
    return max(1, height), max(1, width)


def draw_overlay(image: np.ndarray, heatmap: np.ndarray, metadata: ModelMetadata) -> Image.Image:
    """Return the EXIF-oriented RGB `image`, blended with a `heatmap` from `compute_heatmap`, with its bounding box."""
    size = image.shape[0], image.shape[1]
    intensities = (255 * upsample_heatmap(heatmap, metadata, size)).astype("uint8")
    colored_heatmap = Image.fromarray(intensities)
    colored_heatmap.putpalette(PALETTE.astype("uint8").tobytes())
    alpha_mask = Image.fromarray(intensities // 3 * 2)
    overlay = Image.composite(colored_heatmap.convert("RGB"), Image.fromarray(image), alpha_mask)

    left, top, right, bottom = compute_class_box(heatmap, metadata, size)
    inclusive_box = (left, top, max(left, right - 1), max(top, bottom - 1))
    line_width = max(1, max(size) // 160)
    ImageDraw.Draw(overlay).rectangle(inclusive_box, outline=BOX_COLOR, width=line_width)
    return overlay


def compute_class_box(heatmap: np.ndarray, metadata: ModelMetadata, image_size: Size) -> tuple[int, int, int, int]:
    """Return `(left, top, right, bottom)` of the region around the peak of `heatmap`, in an image of `image_size`."""
    upsampled_heatmap = upsample_heatmap(heatmap, metadata, scale_size(image_size, BOX_HEATMAP_SIZE))
    return compute_bounding_box(upsampled_heatmap, image_size)


def all_classes(image: np.ndarray, class_maps: np.ndarray, metadata: ModelMetadata) -> Image.Image:
    """Return a grid of `image` and its `class_maps`, in descending order of mean activation.

    Only the top 10% of the activations are shown, as in the NIN paper.
    """
    tile_size = scale_size((image.shape[0], image.shape[1]), TILE_SIZE)
    top_activations = select_top_activations(class_maps)
    ranked_class_indices = np.argsort(-class_maps.mean(axis=(0, 1)))
    captioned_tiles = [("image", Image.fromarray(image).resize(tile_size[::-1]))]
    for class_index in ranked_class_indices[:MAX_CLASS_TILE_COUNT]:
        intensities = (255 * upsample_heatmap(top_activations[..., class_index], metadata, tile_size)).astype("uint8")
        captioned_tiles.append((metadata["class_names"][class_index], Image.fromarray(intensities)))
    return _draw_grid(captioned_tiles, tile_height=tile_size[0])


def _draw_grid(captioned_tiles: list[tuple[str, Image.Image]], tile_height: int) -> Image.Image:
    font = _load_caption_font()
    tile_count = len(captioned_tiles)
    column_count = min(tile_count, 6 if tile_count <= 24 else 11)
    row_count = math.ceil(tile_count / column_count)
    cell_height = tile_height + CAPTION_HEIGHT
    x_stride, y_stride = TILE_SIZE + TILE_SPACING, cell_height + TILE_SPACING
    grid = Image.new("RGB", (column_count * x_stride, row_count * y_stride), "white")
    for tile_index, (caption, tile) in enumerate(captioned_tiles):
        cell = Image.new("RGB", (TILE_SIZE, cell_height), "white")
        cell.paste(tile, (0, CAPTION_HEIGHT))
        ImageDraw.Draw(cell).text((0, 3), caption.encode(errors="replace").decode(), "black", font)
        row, column = divmod(tile_index, column_count)
        grid.paste(cell, (column * x_stride + TILE_SPACING // 2, row * y_stride))
    return grid


def _load_caption_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Matplotlib's font, which covers more scripts, or Pillow's in a light install without Matplotlib."""
    if not find_spec("matplotlib"):
        return ImageFont.load_default(12)
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 12)
