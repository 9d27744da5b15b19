"""Code shared by the clients: the decision rule and the output format of `nin predict`. It has no dependencies."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# batching.config allows more images per request. A file that exceeds the byte limit is sent in its own request.
MAX_REQUEST_IMAGES = 32
MAX_REQUEST_BYTES = 2**25
UNPRINTED_OUTPUTS = {"class_maps", "embedding", "label"}
Prediction = Mapping[str, Any]  # one image's outputs, by their names in the SavedModel


def print_line(*cells: str, is_error: bool = False) -> None:
    """Print `cells` as one tab-separated line, in any locale.

    Control characters are escaped, so that a file name or class name cannot add a line or a column.
    """
    stream = sys.stderr if is_error else sys.stdout
    line = "\t".join(CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], cell) for cell in cells)
    print(line.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def format_values(values: Any) -> str:
    """Return the elements of a scalar, nested list or NumPy array, separated by commas."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, list):
        return ",".join(format_values(value) for value in values)
    if isinstance(values, bytes):
        return values.decode(errors="replace")
    return f"{values:.6g}" if isinstance(values, float) else str(values)


def print_prediction(path: str, prediction: Prediction) -> None:
    """Print a line for each label of the image at `path`.

    If the model's task has no `probabilities`, print one line with each output as `name=values`, sorted by name.
    """
    if "probabilities" not in prediction:
        output_names = sorted(prediction.keys() - UNPRINTED_OUTPUTS)
        print_line(path, *(f"{name}={format_values(prediction[name])}" for name in output_names))
        return

    probabilities = prediction["probabilities"]
    if "labels" in prediction:  # has an element for each class, which is empty unless the image has that label
        class_scores = zip(prediction["labels"], probabilities, strict=True)
        label_scores = [(label, probability) for label, probability in class_scores if label]
    else:
        label_scores = [(prediction["label"], prediction.get("confidence", max(probabilities)))]
    ood_cells = ["unfamiliar"] if prediction.get("unfamiliarity", 0) > 1 else []
    for label, probability in label_scores:
        print_line(path, label, f"{probability:.4f}", *ood_cells)
    if not label_scores:
        print_line(path, "-", "-", *ood_cells)


def add_labels(outputs: Prediction, metadata: Mapping[str, Any]) -> Prediction:
    """Return an ONNX or TFLite file's `outputs` for one image, with the labels that the SavedModel would add.

    `outputs` without `probabilities` are returned unchanged. The `metadata` of an older file has fewer keys.
    """
    if "probabilities" not in outputs:
        return outputs
    class_names = metadata["class_names"]
    probabilities = outputs["probabilities"]
    thresholds = metadata.get("thresholds") or [0.5] * len(class_names)
    ratios = [probability / threshold for probability, threshold in zip(probabilities, thresholds, strict=True)]
    if metadata.get("activation") == "sigmoid":
        labels = [name if ratio >= 1 else "" for name, ratio in zip(class_names, ratios, strict=True)]
        return {**outputs, "labels": labels}
    class_index = ratios.index(max(ratios))
    return {**outputs, "label": class_names[class_index], "confidence": probabilities[class_index]}


def split_into_requests(paths: Sequence[str]) -> Iterator[list[str]]:
    """Yield `paths` in groups that are within `MAX_REQUEST_IMAGES` and `MAX_REQUEST_BYTES`."""
    request_paths: list[str] = []
    request_bytes = 0
    for path in paths:
        file_bytes = Path(path).stat().st_size if Path(path).is_file() else 0
        is_full = len(request_paths) == MAX_REQUEST_IMAGES or request_bytes + file_bytes > MAX_REQUEST_BYTES
        if request_paths and is_full:
            yield request_paths
            request_paths, request_bytes = [], 0
        request_paths.append(path)
        request_bytes += file_bytes
    if request_paths:
        yield request_paths


def label_files(requests: Iterable[list[str]], predict_files: Callable[[list[str]], Sequence[Prediction]]) -> int:
    """Print the prediction or the error for each file in `requests`, and return the exit status.

    `predict_files` raises `ValueError` or `OSError` for a file that cannot be read. That fails the whole request, so
    its files are then retried one at a time.
    """
    exit_status = 0
    for paths in requests:
        try:
            predictions = predict_files(paths)
        except (ValueError, OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a corrupt file
            exit_status = 1
            if len(paths) > 1:
                label_files([[path] for path in paths], predict_files)
            else:
                print_line(f"Cannot label {paths[0]}: {error}", is_error=True)
        else:
            for path, prediction in zip(paths, predictions, strict=True):
                print_prediction(path, prediction)
    return exit_status
