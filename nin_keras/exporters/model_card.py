"""The model card of an export directory."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nin_keras import __version__
from nin_keras.config.backbones import BACKBONES
from nin_keras.runs.directory import Run
from nin_keras.runs.records import ExportedFile, ModelMetadata, is_same_model
from nin_keras.tasks import get_task
from nin_keras.tasks.base import MetricSpec, Task
from nin_keras.utils.console import escape_control_characters

ONNX_USAGE = """pip install numpy pillow onnxruntime
python onnx_client.py model.onnx IMAGE
npm install && node nin.js model.onnx IMAGE
python -m http.server --bind 127.0.0.1  # then open http://localhost:8000"""
TFLITE_USAGE = "pip install numpy pillow ai-edge-litert\npython tflite_client.py {} IMAGE"
SERVING_USAGE = """docker build -t classifier .
docker run -d -p 127.0.0.1:8501:8501 classifier
python rest_client.py http://localhost:8501 IMAGE"""


def format_model_card(metadata: ModelMetadata, all_files: Mapping[str, ExportedFile], run: Run | None) -> str:
    """Return the model card as Markdown.

    Args:
        metadata: The exported model's metadata.
        all_files: The entry of every file in the export directory, including those of other models.
        run: The run that trained the exported weights, if it is known.
    """
    model_files = {name: entry for name, entry in all_files.items() if is_same_model(entry, metadata)}
    other_files = {name: entry for name, entry in all_files.items() if name not in model_files}
    task = get_task(metadata["task"])
    sections = {
        "Input": _format_input(metadata),
        "Scores": _format_scores(run, task),
        "Classes": _format_classes(metadata, run),
        "Files": _format_files(model_files, task.primary_metric),
        "Files of other models": _format_other_files(other_files),
        "Usage": _format_usage(model_files, all_files),
        "License": _format_license(metadata["backbone"]),
    }
    header = (
        f"# Model card\n\nAn image classifier from nin_keras {__version__}, with the weights {metadata['weights']}.\n"
    )
    return "\n".join([header, *(f"## {title}\n\n{text}\n" for title, text in sections.items() if text)])


def _format_input(metadata: ModelMetadata) -> str:
    height, width, channel_count = metadata["input_shape"]
    color_mode = "RGB" if channel_count == 3 else "grayscale"
    return f"{height}×{width} {color_mode} pixels in 0-255. {metadata['image_rule']}"


def _format_scores(run: Run | None, task: Task) -> str:
    if run is None:
        return "No run records how this model scores on held-out images. `nin evaluate` measures that."
    return f"On the {run.record['held_out']} split: {task.format_summary(run.scores)}"


def _format_classes(metadata: ModelMetadata, run: Run | None) -> str:
    task = get_task(metadata["task"], metadata["thresholds"])
    class_names = metadata["class_names"]
    description, task_columns = task.describe_outputs(class_names, run.scores if run else None)
    if operating_point := metadata["operating_point"]:
        for name, recall in operating_point["target_recall"].items():
            description += f" The threshold of {_escape_markdown(name)} is fitted for a recall of {recall:g}."
    if "unfamiliarity" in metadata["outputs"]:
        description += (
            " `unfamiliarity` is the out-of-distribution score: above 1, an image is unlike the training images."
        )
    columns = {
        "Output": [str(index) for index in range(len(class_names))],
        "Class": [_escape_markdown(name) for name in class_names],
        **task_columns,
    }
    return f"{description}\n\n{_format_table(columns)}"


def _format_files(files: Mapping[str, Any], metric: MetricSpec) -> str:
    def format_metric_column(key: str) -> list[str]:
        return ["-" if entry[key] is None else metric.format_value(entry[key]) for entry in files.values()]

    columns = {
        "File": [f"`{name}`" for name in files],
        "Bytes": [f"{entry['bytes']:,}" for entry in files.values()],
        metric.name.capitalize(): format_metric_column(metric.name),
        "Keras's on the same images": format_metric_column(f"keras_{metric.name}"),
        "Note": [entry.get("note") or "" for entry in files.values()],
    }
    introduction = "Each file was run and compared with Keras. `export.json` has the details."
    micro_paragraphs = [
        _format_micro_requirements(name, entry) for name, entry in files.items() if "working_memory" in entry
    ]
    return "\n\n".join([introduction, _format_table(columns), *micro_paragraphs])


def _format_micro_requirements(file_name: str, entry: Mapping[str, Any]) -> str:
    scale, zero_point = entry["output_quantization"]
    return (
        f"`{file_name}` takes int8, each pixel minus 128. An output is (value - zero point) × scale, with the scale "
        f"{scale:g} and the zero point {zero_point}. TFLite Micro needs a tensor arena of "
        f"{entry['working_memory']:,} bytes for it, and the operators {', '.join(entry['operators'])}."
    )


def _format_other_files(files: Mapping[str, ExportedFile]) -> str:
    if not files:
        return ""
    columns = {
        "File": [f"`{name}`" for name in files],
        "Weights": [entry["weights"] or "unknown" for entry in files.values()],
    }
    introduction = "These files are from earlier exports into this directory, and this card does not describe them."
    return f"{introduction}\n\n{_format_table(columns)}"


def _format_usage(model_files: Mapping[str, ExportedFile], all_files: Mapping[str, ExportedFile]) -> str:
    """Return the commands that run one of `model_files`, and none that would run another model in `all_files`."""
    saved_model_versions = [name for name in all_files if name.startswith("savedmodel/")]
    commands_by_file = {}
    if saved_model_versions:  # TF Serving loads only the newest version
        commands_by_file[saved_model_versions[-1]] = SERVING_USAGE
    # model_maps.tflite is the only TFLite file that has `unfamiliarity`.
    tflite_file = "model_maps.tflite" if "model_maps.tflite" in model_files else "model.tflite"
    commands_by_file[tflite_file] = TFLITE_USAGE.format(tflite_file)
    commands_by_file["model.onnx"] = ONNX_USAGE
    return "\n\n".join(f"```sh\n{commands}\n```" for name, commands in commands_by_file.items() if name in model_files)


def _format_license(backbone: str | None) -> str:
    if backbone is None:
        return "The model has no pretrained backbone."
    if backbone not in BACKBONES:
        return "The model contains a custom backbone, whose license applies."
    return f"The model contains weights from `{BACKBONES[backbone].repository}`. {BACKBONES[backbone].license}"


def _format_table(columns: Mapping[str, Sequence[str]]) -> str:
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    """Escape all punctuation in `text`, so that a class name cannot become a link, a tag or another table cell."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", escape_control_characters(text))
