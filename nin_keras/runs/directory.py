"""The run directory, and locating the model or the run that a MODEL argument names."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nin_keras.config.settings import Settings, validate_overrides
from nin_keras.errors import NINError
from nin_keras.runs.migrations import matches_run_weights, migrate_export_record, migrate_run_record
from nin_keras.runs.records import ExportedFile, ExportRecord, RunRecord, Scores
from nin_keras.utils.console import quote_argument
from nin_keras.utils.files import PathLike, open_record, write_json

BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
KERAS_MODEL_FILE, ONNX_MODEL_FILE = "model.keras", "model.onnx"


@dataclass(frozen=True)
class Run:
    """A run directory, as `train` returns it. It is accepted wherever a path is.

    Args:
        path: The directory.
        record: The content of its `run.json`.

    >>> run = Run.open("runs/photos")
    >>> run.finished, run.record["class_names"], run.settings.model
    (True, ['blue', 'green', 'red'], 'mpnin')
    """

    path: Path
    record: RunRecord

    @classmethod
    def open(cls, folder: PathLike) -> "Run":
        """Return the run that is stored in a directory.

        Args:
            folder: The run directory.
        """
        path = Path(folder)
        with open_record(path / "run.json") as stored:
            run = cls(path, migrate_run_record(stored, path))
            _ = run.settings  # inside the block, so that corrupt settings are reported as a corrupt file
        return run

    @property
    def settings(self) -> Settings:
        """The resolved settings."""
        return Settings(**validate_overrides(self.record["settings"]))

    @property
    def finished(self) -> bool:
        """Whether training has ended and the model has been scored."""
        return "scores" in self.record

    @property
    def complete(self) -> bool:
        """Whether the run is finished and still has its `model.keras`."""
        return self.finished and (self.path / KERAS_MODEL_FILE).is_file()

    @property
    def scores(self) -> Scores:
        """The metrics of the held-out split: test, else validation."""
        return self.record["scores"][self.record["held_out"]]

    @property
    def accuracy(self) -> float:
        """The accuracy on the held-out split, from 0 to 1."""
        return self.scores["accuracy"]

    def read_split_hashes(self) -> dict[str, list[int]] | None:
        """Return the source hashes in `split.json`, or None if the run has no such file.

        The keys are the split names, `spared` for the calibration holdout, and `inherited` for the images that the
        `init` and `teacher` models were trained on.
        """
        if not (self.path / "split.json").is_file():
            return None
        with open_record(self.path / "split.json") as stored:
            return {split: list(map(int, stored[split]["keys"])) for split in {"train", *stored}}

    def save(self) -> None:
        """Write `record` to `run.json`."""
        write_json(self.path / "run.json", self.record)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def is_run_directory(path: Path) -> bool:
    return (path / "run.json").is_file()


def is_bundled(run: Run) -> bool:
    return BUNDLED_WEIGHTS_DIRECTORY in run.path.parents


def get_checkpoint_directory(run_directory: Path) -> Path:
    return run_directory / "checkpoints"


def resolve_model_path(model: PathLike) -> Path:
    """Return the existing path that `model` is, or the run directory of the bundled weights that it names."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    bundled_names = sorted(child.name for child in BUNDLED_WEIGHTS_DIRECTORY.glob("*") if is_run_directory(child))
    if str(path) not in bundled_names:
        raise NINError(
            f"No model at {path}. Pass a run directory, a .keras, .onnx or .tflite file, a SavedModel directory, "
            f"or the name of bundled weights: {', '.join(bundled_names)}."
        )
    return BUNDLED_WEIGHTS_DIRECTORY / path


def locate_model(model: PathLike) -> Path:
    """Return the model file or SavedModel directory that `model` names. For a run, that is its `model.keras`."""
    path = resolve_model_path(model)
    if not is_run_directory(path):
        return path
    resume_command = f"`nin train --resume --out {quote_argument(path)}`"
    if not Run.open(path).finished:
        raise NINError(f"The run in {path} has not finished. Continue it with {resume_command}.")
    if not (path / KERAS_MODEL_FILE).is_file():
        raise NINError(f"{path} is missing its {KERAS_MODEL_FILE}. Rebuild it with {resume_command}.")
    return path / KERAS_MODEL_FILE


def find_run(model: Any) -> Run | None:
    """Return the run that contains `model`, or that its `export.json` points to. A model in memory has none."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = locate_model(model).resolve()
    if path.name in (KERAS_MODEL_FILE, ONNX_MODEL_FILE) and is_run_directory(path.parent):
        return Run.open(path.parent)
    if export_entry := find_export_entry(model):
        export_directory, entry = export_entry
        if (relative_path := entry.get("run")) and is_run_directory(export_directory / relative_path):
            return Run.open((export_directory / relative_path).resolve())
    return None


def find_training_run(model: Any, weights_digest: str | None) -> Run | None:
    """Return `find_run(model)` if that run trained these weights. Its directory may hold another run by now."""
    run = find_run(model)
    if run is None or not run.finished:
        return None
    export_entry = find_export_entry(model)
    if export_entry and weights_digest is None:
        weights_digest = export_entry[1]["weights"]
    return run if matches_run_weights(run.record, run.path, weights_digest, export_entry is None) else None


def find_export_entry(model: PathLike) -> tuple[Path, ExportedFile] | None:
    """Return the directory of the `export.json` that lists `model`, and the model's entry in it."""
    path = locate_model(model).resolve()
    for directory in path.parents[:2]:
        relative_name = path.relative_to(directory).as_posix()
        record = read_export_record(directory)
        for entry_name, entry in reversed((record["files"] if record else {}).items()):
            if relative_name in (entry_name, entry_name.split("/")[0]):
                return directory, entry
    return None


def read_export_record(directory: Path) -> ExportRecord | None:
    """Return the directory's `export.json`, or None if it has none that this version can read."""
    with suppress(OSError, NINError), open_record(directory / "export.json") as stored:
        return migrate_export_record(stored, directory)
    return None
