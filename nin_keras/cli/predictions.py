"""Printing the results of `nin predict` and `nin explain`."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from nin_keras.errors import NINError
from nin_keras.tasks.base import list_reported_labels
from nin_keras.utils.console import escape_control_characters, log_message


class PredictionPrinter:
    """Streams predictions to standard output, as a JSON array or as tab-separated lines."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.prediction_count = 0
        self.error_count = 0

    def print_results(self, results: Iterable[Any]) -> Iterator[Any]:
        """Print and yield each prediction in `results`, and log each decode error to standard error."""
        for result in results:
            if isinstance(result, NINError):
                log_message(f"nin: error: {result}")
                self.error_count += 1
                continue
            if self.as_json:
                prefix = ",\n" if self.prediction_count else "[\n"
                print(prefix, json.dumps(result), sep="", end="")
            else:
                for fields in _format_rows(result):
                    print(*map(escape_control_characters, fields), sep="\t")
            self.prediction_count += 1
            yield result

    def finish_output(self, predictions: Iterable[Any]) -> int:
        """Exhaust the iterator `predictions`, close the JSON array, and return the exit status."""
        for _ in predictions:
            pass
        if self.as_json:
            print("\n]" if self.prediction_count else "[]")
        return 1 if self.error_count else 0


def _format_rows(prediction: Any) -> Iterator[list[str]]:
    """Yield the fields of one output line per label of `prediction`, or of a placeholder line if it has no label."""
    ood_fields = ["unfamiliar"] if prediction["unfamiliar"] else []
    labels = [ranked["label"] for ranked in prediction.get("top_k", ())] or list_reported_labels(prediction)
    for label in labels:
        fields = [prediction["path"], label, f"{prediction['scores'][label]:.3f}"]
        if "box" in prediction:
            box = prediction.get("boxes", {}).get(label) or prediction["box"]
            heatmap_path = prediction.get("heat_maps", {}).get(label) or prediction["heat_map"]
            fields += [f"box {list(box)}", heatmap_path]
        yield fields + ood_fields
    if not labels:
        yield [prediction["path"], "-", "-", *ood_fields]
