"""How often the true class's activation map has its maximum on the object, for objects on a larger, noisy canvas."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

CANVAS_SIZE, OBJECT_SIZE = 72, 28
FIGURE_PATH = Path("runs/heatmaps.jpg")
OVERLAY_SIZE, OVERLAY_GAP = 256, 4


def paste_at_random_positions(images: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a noisy canvas for each of `images`, and the `(top, left)` offset of the image in it."""
    canvases = generator.integers(0, 40, (len(images), CANVAS_SIZE, CANVAS_SIZE, 1), dtype="uint8")
    offsets = generator.integers(0, CANVAS_SIZE - OBJECT_SIZE + 1, (len(images), 2))
    for canvas, image, (top, left) in zip(canvases, images, offsets, strict=True):
        region = canvas[top : top + OBJECT_SIZE, left : left + OBJECT_SIZE]
        np.maximum(region, image, out=region)
    return canvases, offsets


def save_readme_figure(classifier: Any, images: np.ndarray, temporary_directory: Path) -> None:
    """Write the overlays that `nin explain` draws for `images`, with their predicted labels, to `FIGURE_PATH`."""
    from nin_keras.images.decoding import UnreadableImage
    from nin_keras.workflows.explain import explain_files

    image_paths = [temporary_directory / f"{index}.png" for index in range(len(images))]
    for image_path, image in zip(image_paths, images, strict=True):
        Image.fromarray(image[..., 0]).save(image_path)
    stride = OVERLAY_SIZE + OVERLAY_GAP
    figure = Image.new("RGB", (stride * len(images) - OVERLAY_GAP, OVERLAY_SIZE), "white")
    for index, prediction in enumerate(explain_files(classifier, image_paths, temporary_directory)):
        assert not isinstance(prediction, UnreadableImage), prediction
        left = stride * index
        figure.paste(Image.open(prediction["heat_map"]), (left, 0))
        ImageDraw.Draw(figure).text(
            (left + 6, 4), prediction["label"], "white", font_size=20, stroke_width=2, stroke_fill="black"
        )
    FIGURE_PATH.parent.mkdir(exist_ok=True)
    figure.save(FIGURE_PATH, quality=85)


def compute_hit_rate(classifier: Any, canvases: np.ndarray, labels: np.ndarray, offsets: np.ndarray) -> float:
    """Return the fraction of `canvases` where the map of the class in `labels` has its maximum in the object's box."""
    from nin_keras.inference.heatmaps import upsample_heatmap

    peak_positions = []
    for class_maps, label in zip(classifier.class_maps(canvases), labels, strict=True):
        heatmap = upsample_heatmap(class_maps[..., label], classifier.facts, (CANVAS_SIZE, CANVAS_SIZE))
        peak_positions.append(np.unravel_index(heatmap.argmax(), heatmap.shape))
    relative_positions = np.array(peak_positions) - offsets
    is_inside_box = ((relative_positions >= 0) & (relative_positions < OBJECT_SIZE)).all(axis=1)
    return float(is_inside_box.mean())


def measure_localization(temporary_directory: Path) -> None:
    """Train on canvases made from the built-in sample, and print the hit rate on its test split."""
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    import nin_keras
    from nin_keras.data.sources import SAMPLE_FILE

    sample = np.load(SAMPLE_FILE)
    generator = np.random.default_rng(0)
    x_train, _ = paste_at_random_positions(sample["x_train"], generator)
    x_test, test_offsets = paste_at_random_positions(sample["x_test"], generator)
    arrays = {**sample, "x_train": x_train, "x_test": x_test}
    run = nin_keras.train(arrays, temporary_directory / "run", epochs=8, verbose=False)
    classifier = nin_keras.load(run)
    hit_rate = compute_hit_rate(classifier, x_test, sample["y_test"], test_offsets)
    print(f"accuracy {run.accuracy:.1%}; the peak is in the object's box in {hit_rate:.1%} of {len(x_test):,} images")
    print(f"(the hit rate of a random position is {OBJECT_SIZE**2 / CANVAS_SIZE**2:.1%})")
    save_readme_figure(classifier, x_test[:6], temporary_directory)
