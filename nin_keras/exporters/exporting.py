"""`export`, which converts and verifies a model in a child process, and then publishes the files."""

import os
import pickle
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.config.settings import DATA_GROUP, parse_target_recall
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.loaders import complete_spec_from_loader, is_loader
from nin_keras.data.options import LabelOptions, parse_label_options
from nin_keras.data.readers.arrays import convert_to_named_arrays
from nin_keras.data.readers.pipelines import build_loader_manifest, get_split_loaders
from nin_keras.data.sources import get_source_paths
from nin_keras.errors import NINError, check_choice
from nin_keras.exporters.formats import EXPORT_FORMATS
from nin_keras.exporters.publishing import FileEntries, publish_files
from nin_keras.images.decoding import convert_channels, generate_smooth_noise
from nin_keras.runs.directory import (
    Run,
    find_run,
    is_bundled,
    is_run_directory,
    locate_model,
    read_export_record,
)
from nin_keras.runs.records import ModelMetadata
from nin_keras.utils.console import log_message
from nin_keras.utils.files import PathLike, lock_directory, read_json
from nin_keras.utils.processes import build_converter_command


@dataclass(frozen=True)
class ExportJob:
    """The input of the child process.

    Args:
        model_path: The `.keras` file to convert.
        run: The run that contains it, if any.
        data: A DATA argument to verify on, or None for the run's data.
        formats: The names of the formats to write.
        extra_precisions: The precisions to write beside float32.
        staging_directory: Where the child writes its files and `result.json`.
        output_directory: Where the caller will publish them.
        label_options: How to read `data`.
        target_recall: The recall to fit thresholds for, by class name.
        spec: Overrides the model's spec with information that only the caller's process has.
        image_paths: Files to send to the `encoded` signature.
        in_memory_outputs: Test images, and the outputs that the caller's in-memory model computes for them.
    """

    model_path: Path
    run: Run | None
    data: Any
    formats: Sequence[str]
    extra_precisions: Sequence[str]
    staging_directory: Path
    output_directory: Path
    label_options: LabelOptions = field(default_factory=LabelOptions)
    target_recall: Mapping[str, float] | None = None
    spec: ModelSpec | None = None
    image_paths: Sequence[str] = ()
    in_memory_outputs: tuple[np.ndarray, np.ndarray] | None = None


class ConversionResult(TypedDict):
    """The content of the child's `result.json`. `is_from_run` is true if the job's run trained the exported weights."""

    files: FileEntries
    metadata: ModelMetadata
    is_from_run: bool


@expand_settings_signature(group=DATA_GROUP)
def export(
    model: Any,
    out: PathLike | None = None,
    formats: str | Sequence[str] = tuple(EXPORT_FORMATS),
    *,
    int8: bool = False,
    float16: bool = False,
    data: Any = None,
    target_recall: Mapping[str, float] | None = None,
    verbose: bool = False,
    **settings: Any,
) -> FileEntries:
    """Write `model` as deployable files, with their clients, the TF Serving configuration and a model card.

    Each file is run in its own runtime and compared with Keras. If one fails verification, none is written.

    Args:
        model: A run, a `.keras` file, bundled weights, or a Keras model of either backend.
        out: The output directory. Defaults to `export` in the run directory or, without a run, in the current one.
        formats: Any of `"savedmodel"`, `"tflite"` and `"onnx"`.
        int8: Whether to add int8 TFLite and ONNX files and, if it supports the network's operations, a file for
            TFLite Micro. These need data for calibration.
        float16: Whether to add a float16 TFLite file.
        data: The data to calibrate and verify on, in any form that `train` accepts. Defaults to the run's data. For
            a model that you trained with `fit`, pass its `tf.data.Dataset` or `PyDataset`, from which the export
            takes the class names and the resize method.
        target_recall: The recall to fit a class's threshold for, by class name. The exported files apply it, and the
            model is not changed. It is fitted to `data`, or without that to the run's calibration images.
        verbose: Whether to log each step to standard error.
        **settings: Those of the data.

    Returns:
        Each file's entry in `export.json`, by file name. An entry includes `bytes`, `max_difference` from Keras's
        probabilities, `accuracy` and `latency_ms`.

    >>> files = export("runs/photos", "deploy", "onnx")
    >>> files["model.onnx"]["max_difference"] < 1e-4
    True
    """
    format_names = _parse_formats(formats)
    extra_precisions = [name for name, is_requested in (("float16", float16), ("int8", int8)) if is_requested]
    _validate_precisions(extra_precisions, format_names)
    if data is not None and not get_source_paths(data) and not get_split_loaders(data):
        data = convert_to_named_arrays(data)
    label_options = parse_label_options(settings)
    run = find_run(model)
    output_directory = _resolve_output_directory(out, run)
    _validate_output_directory(output_directory)

    try:
        with tempfile.TemporaryDirectory(prefix="nin-export-") as temporary_directory:
            staging_directory = Path(temporary_directory)
            job = ExportJob(
                model_path=staging_directory / "model.keras",
                run=run,
                data=data,
                formats=format_names,
                extra_precisions=extra_precisions,
                staging_directory=staging_directory,
                output_directory=output_directory,
                label_options=label_options,
                target_recall=None if target_recall is None else parse_target_recall(target_recall),
            )
            if isinstance(model, str | os.PathLike):
                job = replace(job, model_path=locate_model(model))
            else:
                job = _save_in_memory_model(job, model)
            if loaders := get_split_loaders(data):
                job = _read_loaders(job, loaders)
            result = _convert_in_child_process(job, verbose)

            for entry in result["files"].values():
                entry["run"] = _format_relative_path(run.path.resolve(), output_directory.resolve()) if run else None
            # With other thresholds, the run's scores do not describe these files.
            training_run = run if result["is_from_run"] and not target_recall else None
            with lock_directory(output_directory, wait=True):
                published_entries = publish_files(
                    staging_directory, output_directory, result["files"], result["metadata"], training_run
                )
    except OSError as error:
        raise NINError(
            f"Cannot export into {output_directory} through the temporary directory {tempfile.gettempdir()}: "
            f"{error.strerror or error}. Nothing was written. "
            "Free some disk space, or set --out and TMPDIR to other directories."
        ) from error
    log_message(f"Wrote {output_directory}", verbose)
    return published_entries


def _parse_formats(formats: str | Sequence[str]) -> list[str]:
    """Return the validated names in `formats`, which is a sequence or a comma-separated string."""
    raw_names = formats.split(",") if isinstance(formats, str) else formats
    format_names = [name.strip().lower() for name in raw_names]
    for name in format_names or [""]:  # an empty sequence is invalid too
        check_choice("format", name, EXPORT_FORMATS)
    return format_names


def _validate_precisions(extra_precisions: Sequence[str], format_names: Sequence[str]) -> None:
    """Raise if one of `extra_precisions` is supported by none of `format_names`."""
    for precision in extra_precisions:
        supporting_formats = [
            name for name, export_format in EXPORT_FORMATS.items() if precision in export_format.extra_precisions
        ]
        if set(supporting_formats).isdisjoint(format_names):
            raise NINError(f"{precision} requires the format {' or '.join(supporting_formats)}. Add the format.")


def _resolve_output_directory(out: PathLike | None, run: Run | None) -> Path:
    if out:
        return Path(out).expanduser()
    if run and not is_bundled(run):
        return run.path / "export"
    return Path("export")


def _validate_output_directory(directory: Path) -> None:
    if directory.is_file():
        raise NINError(f"{directory} is a file. Set --out to a directory.")
    if is_run_directory(directory):
        raise NINError(f"{directory} is a run directory, which has its own model files. Choose another --out.")
    record_path = directory / "export.json"
    if record_path.exists() and read_export_record(directory) is None:
        raise NINError(f"{record_path} is not from `nin export`, and would be overwritten. Choose another --out.")


def _format_relative_path(path: Path, start_directory: Path) -> str:
    """Return `path` relative to `start_directory`, or unchanged if they are on different Windows drives."""
    try:
        return os.path.relpath(path, start_directory)
    except ValueError:
        return str(path)


def _save_in_memory_model(job: ExportJob, model: Any) -> ExportJob:
    """Save `model`, and return a copy of `job` with the spec and outputs that the child cannot read from the file."""
    from nin_keras.models.folding import get_deployed_spec
    from nin_keras.models.heads import ensure_output_layer
    from nin_keras.models.structure import ModelStructure

    network = ensure_output_layer(model)
    structure = ModelStructure(network)
    height, width, channel_count = structure.input_shape
    network.save(job.model_path)
    images = convert_channels(generate_smooth_noise(4, (height, width)), channel_count)
    outputs = np.asarray(network(images.astype("float32"), training=False), "float32")
    return replace(job, in_memory_outputs=(images, outputs), spec=get_deployed_spec(network, structure))


def _read_loaders(job: ExportJob, loaders: Mapping[str, Any]) -> ExportJob:
    """Return a copy of `job` with the images of `loaders` as its data, and their class names and rule in `spec`."""
    from nin_keras.models.folding import get_spec_task
    from nin_keras.models.structure import get_output_layer
    from nin_keras.models.transfer import load_network

    loader = next(filter(is_loader, loaders.values()))
    spec = complete_spec_from_loader(job.spec or get_output_layer(load_network(job.model_path)).spec, loader)
    manifest = build_loader_manifest(loaders, get_spec_task(spec), subsample=True)
    image_paths = [str(path) for path in getattr(loader, "file_paths", ())[:8]]
    return replace(job, data=manifest, spec=spec, image_paths=image_paths)


def _convert_in_child_process(job: ExportJob, verbose: bool) -> ConversionResult:
    """Run `job` in a child process, because the converters need the TensorFlow backend and can abort their process."""
    job_path = job.staging_directory / "job.pickle"
    log_path = job.staging_directory / "log.txt"
    result_path = job.staging_directory / "result.json"

    job_path.write_bytes(pickle.dumps(job))
    command, environment = build_converter_command("nin_keras.exporters.worker", job_path)
    environment["TMPDIR"] = str(job.staging_directory)
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log_file, text=True, errors="replace"
        )
        with process:
            try:
                for line in process.stdout or ():
                    log_message(line.rstrip(), verbose or line.startswith("Note:"))
                process.wait()
            finally:
                process.kill()

    if not result_path.is_file():
        log_tail = " ".join(log_path.read_text(errors="replace").splitlines()[-4:])
        raise NINError(f"The converter stopped with status {process.returncode}, and nothing was written: {log_tail}")
    result = read_json(result_path)
    if "error" in result:
        raise NINError(result["error"])
    return result
