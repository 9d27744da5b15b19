"""`report.html`: one file, with no script and no link to anything outside it."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from nin_keras.config.settings import PATH_SETTINGS
from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.data.summary import format_dataset_shape, summarize_audit
from nin_keras.images.decoding import convert_channels
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.comparison import format_changes, format_comparison
from nin_keras.inference.heatmaps import compute_heatmap
from nin_keras.inference.predictions import SampleEvaluation
from nin_keras.report.charts import Rows, plot_learning_curve, plot_reliability, render_figure
from nin_keras.report.pictures import draw_overlay, scale_size
from nin_keras.runs.directory import Run
from nin_keras.tasks.base import Misclassification, Task
from nin_keras.utils.console import format_percent
from nin_keras.utils.files import write_text

MAX_EXAMPLES, MAX_LISTED_CLASSES, MAX_AUDIT_ENTRIES = 24, 120, 500
THUMBNAIL_SIZE = 128


def write_report(
    run: Run, history: Rows, classifier: Classifier, evaluation: SampleEvaluation, label_issues: list[Misclassification]
) -> None:
    """Write the report of a run, whose `evaluation` is on its held-out split."""
    dataset, task, operating_point = evaluation.dataset, evaluation.task, classifier.facts["operating_point"]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    # Every section's template can use these.
    environment.globals |= {
        "names": dataset.class_names,
        "scores": run.scores,
        "training_counts": dataset.targets.count_classes(dataset.splits["train"]).tolist(),
        "misclassifications": _build_example_cards(dataset, classifier, evaluation.find_misclassifications()),
        "label_issues": _build_example_cards(dataset, classifier, label_issues),
        "label_issue_count": len(label_issues),
        "max_listed_classes": MAX_LISTED_CLASSES,
        "target_recall": operating_point["target_recall"] if operating_point else {},
        "percent": format_percent,
        "render_reliability_chart": lambda bins: _encode_figure(plot_reliability(bins)),
    }
    sections = [
        (section, environment.from_string(section.template.read_text("utf-8")).render(section.context))
        for section in task.build_report_sections(evaluation.evaluator)
    ]
    # The page may be shared, so it shows no local directory.
    file_names = {name: Path(path).name for name in PATH_SETTINGS if (path := run.record["settings"][name])}
    page = environment.get_template("report.html").render(
        name=run.path.resolve().name,
        record=run.record,
        title=task.format_title(run.scores, run.record["held_out"]),
        summary=task.format_summary(run.scores),
        data_lines=_describe_data(dataset) if isinstance(dataset, Dataset) else _describe_update(run, task),
        curves={
            name: _encode_figure(plot_learning_curve(history, name))
            for name in ("loss", task.primary_metric.name)
            if history
        },
        sections=sections,
        audit_counts=Counter(entry.kind for entry in dataset.audit),
        audit_entries=sorted(dataset.audit, key=lambda entry: entry.kind != "unreadable")[:MAX_AUDIT_ENTRIES],
        settings={**run.record["settings"], **file_names},
    )
    write_text(run.path / "report.html", page)


def _describe_data(dataset: Dataset) -> list[str]:
    return [f"{dataset.short_title}: {format_dataset_shape(dataset)}", *dataset.warnings, *summarize_audit(dataset)]


def _describe_update(run: Run, task: Task) -> list[str]:
    update = run.record["updates"][-1]
    parent_name, comparison = Path(update["parent"]).name, update["comparison"]
    lines = [f"Updated from {parent_name}, whose images are not needed and so are not shown. {format_changes(update)}"]
    return [*lines, *(format_comparison(comparison, task.primary_metric, parent_name)[:1] if comparison else ())]


def _build_example_cards(
    dataset: Manifest, classifier: Classifier, examples: list[Misclassification]
) -> list[dict[str, Any]]:
    """Return the first examples for the `example_cards` macro, with their pictures if `dataset` has its images."""
    cards = []
    for example in examples[:MAX_EXAMPLES]:
        true_classes, predicted_classes = set(example.true_classes), set(example.predicted_classes)
        class_index = min(predicted_classes - true_classes or true_classes - predicted_classes)
        pictures = (
            _draw_example(dataset, classifier, example.sample_index, class_index)
            if isinstance(dataset, Dataset)
            else []
        )
        cards.append(
            {
                "file_name": dataset.names[example.sample_index],
                "true_classes": [dataset.class_names[index] for index in example.true_classes],
                "predicted_classes": [dataset.class_names[index] for index in example.predicted_classes],
                "margin": example.margin,
                "heatmap_class": dataset.class_names[class_index] if len(pictures) > 1 else None,
                "image_urls": list(map(_encode_jpeg, pictures)),
            }
        )
    return cards


def _draw_example(dataset: Dataset, classifier: Classifier, sample_index: int, class_index: int) -> list[Image.Image]:
    """Return the sample's thumbnail and, if the model has class maps, the same with the class's heat map."""
    images = dataset.images.read(np.array([sample_index]))
    height, width = scale_size(dataset.images.size, THUMBNAIL_SIZE)
    thumbnail = Image.fromarray(convert_channels(images[0], 3)).resize((width, height))
    if not classifier.has_class_maps:
        return [thumbnail]
    heatmap = compute_heatmap(classifier.class_maps(images)[0], class_index, classifier.task)
    return [thumbnail, draw_overlay(np.asarray(thumbnail), heatmap, classifier.facts)]


def _encode_figure(figure: Any) -> str:
    return _encode_data_url(render_figure(figure, "svg"), "svg+xml")


def _encode_jpeg(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return _encode_data_url(buffer.getvalue(), "jpeg")


def _encode_data_url(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
