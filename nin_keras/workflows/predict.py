"""Predicting labels for image files, for `nin predict`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from nin_keras.data.readers.traversal import find_files
from nin_keras.errors import NINError
from nin_keras.images.decoding import UnreadableImage, catch_decode_errors, map_in_parallel, read_image
from nin_keras.inference.classifier import Classifier, RankedClass
from nin_keras.tasks.base import list_reported_labels
from nin_keras.utils.csv_files import write_editable_csv

Box = tuple[int, int, int, int]  # left, top, right, bottom
CSV_COLUMNS = ("path", "label", "confidence", "unfamiliar", "unfamiliarity")


class Prediction(TypedDict):
    """The result for one file, as `nin predict --json` prints it. `nin explain` adds the heatmap and box keys."""

    path: str
    label: str  # the top-scoring class
    labels: NotRequired[list[str]]  # only for a multi-label task
    scores: dict[str, float]
    unfamiliar: bool | None  # whether the image is out of distribution; None if the model has no such score
    unfamiliarity: float | None  # the out-of-distribution score
    top_k: NotRequired[list[RankedClass]]
    heat_map: NotRequired[str]
    all_classes: NotRequired[str]
    box: NotRequired[Box]
    heat_maps: NotRequired[dict[str, str]]  # for each of `labels`
    boxes: NotRequired[dict[str, Box]]  # for each of `labels`


def find_image_files(arguments: Sequence[str]) -> list[Path]:
    """Return the file paths in `arguments`, with each directory expanded recursively to its non-hidden files."""
    image_paths: list[Path] = []
    for path in map(Path, arguments):
        if not path.exists():
            raise NINError(f"There is no file or directory {path}.")
        if path.is_dir():
            image_paths += [path / relative_path for relative_path in find_files(path).files]
        else:
            image_paths.append(path)
    if not image_paths:
        raise NINError(f"There are no files in {', '.join(arguments)}.")
    return image_paths


def create_prediction(classifier: Classifier, path: Path, outputs: np.ndarray, ood_score: float | None) -> Prediction:
    prediction: Any = {
        "path": str(path),
        **classifier.task.decode_prediction(outputs, classifier.class_names),
        "unfamiliar": None if ood_score is None else ood_score > 1,
        "unfamiliarity": ood_score,
    }
    return prediction


def predict_files(
    classifier: Classifier, image_paths: Sequence[Path], top_k: int | None = None
) -> Iterator[Prediction | UnreadableImage]:
    """Yield the prediction or the decode error for each of `image_paths`. In each batch, the errors come first."""
    input_size, image_rule = classifier.input_shape[:2], classifier.image_rule

    def decode_image(path: Path) -> np.ndarray:
        return read_image(path, input_size, image_rule)

    decode_results = map_in_parallel(catch_decode_errors(decode_image), image_paths, input_size)
    decoded_files = zip(image_paths, decode_results, strict=True)
    while batch := list(islice(decoded_files, classifier.batch_size)):
        yield from (result for _, result in batch if isinstance(result, UnreadableImage))
        readable_files = [(path, result) for path, result in batch if isinstance(result, np.ndarray)]
        if not readable_files:
            continue
        paths, images = zip(*readable_files, strict=True)
        probabilities, ood_scores = classifier.predict_with_unfamiliarity(np.stack(images))
        for index, path in enumerate(paths):
            ood_score = None if ood_scores is None else float(ood_scores[index])
            prediction = create_prediction(classifier, path, probabilities[index], ood_score)
            if top_k:
                prediction["top_k"] = classifier.rank_classes(probabilities[index], top_k)
            yield prediction


def check_csv_path(path: Path) -> None:
    """Raise `NINError` unless `path` is a new file or an earlier predictions CSV. Call it before reading any image."""
    if path.is_dir() or not path.parent.is_dir():
        raise NINError(f"Cannot write the CSV file {path}. Set --csv to a file path in an existing directory.")
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.readline(100).decode(errors="replace")
    # Compare only the words, because a spreadsheet program may have saved the file with quotes or another separator.
    header_words = re.findall(r"[a-z]+", header)
    if header_words[: len(CSV_COLUMNS)] != list(CSV_COLUMNS):
        raise NINError(f"{path} is not from `nin predict`, and would be overwritten. Set --csv to another path.")


def write_predictions_csv(path: Path, predictions: Iterable[Prediction], class_names: Sequence[str]) -> None:
    """Write one row per prediction. Multiple labels are joined by semicolons, and `confidence` is their minimum."""

    def build_row(prediction: Prediction) -> dict[str, Any]:
        labels = list_reported_labels(prediction)
        scores, ood_score = prediction["scores"], prediction["unfamiliarity"]
        return {
            **prediction,
            "label": ";".join(labels),
            "confidence": min((round(scores[label], 4) for label in labels), default=None),
            "unfamiliarity": None if ood_score is None else round(ood_score, 3),
            **{f"p({class_name})": round(score, 4) for class_name, score in scores.items()},
        }

    score_columns = (f"p({class_name})" for class_name in class_names)
    write_editable_csv(path, map(build_row, predictions), (*CSV_COLUMNS, *score_columns))
