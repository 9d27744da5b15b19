"""Creating a run directory, and checking that an existing one can be resumed."""

import hashlib
import importlib
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np

import nin_keras
from nin_keras.config.backbones import NO_BACKBONE
from nin_keras.config.settings import Settings, serialize_settings
from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import SPLITS, Manifest
from nin_keras.data.sources import get_source_paths
from nin_keras.data.training_record import TRAINING_RECORD_FILE, ImageHashes, TrainingRecord
from nin_keras.errors import NINError
from nin_keras.models.structure import ModelStructure
from nin_keras.runs.directory import Run, get_checkpoint_directory, is_run_directory
from nin_keras.runs.migrations import migrate_probe_checkpoints
from nin_keras.runs.records import FORMAT_VERSION, DataRecord, DataSummary, RunRecord
from nin_keras.training.distillation import SoftTargets
from nin_keras.utils.console import log_message
from nin_keras.utils.csv_files import write_csv
from nin_keras.utils.files import (
    PathLike,
    clear_partial_files,
    lock_directory,
    open_record,
    write_atomically,
    write_json,
)

DEFAULT_PARENT_DIRECTORY = Path("runs")


def get_data_name(data: Any) -> str:
    """Return the name that default output directories start with."""
    if paths := get_source_paths(data):
        return Path(paths[0]).resolve().stem
    return "sample" if data is None else "arrays"


def find_resumable_run(output_directory: PathLike | None, data: Any, resume: bool) -> Run | None:
    """Return the run in `output_directory`, or by default the latest unfinished `runs/NAME-N`. None means a new run."""
    if output_directory is None:
        latest = DEFAULT_PARENT_DIRECTORY / f"{get_data_name(data)}-{_find_latest_number(data)}"
        return Run.open(latest) if resume and is_run_directory(latest) and not Run.open(latest).finished else None
    directory = Path(output_directory).expanduser()
    if not is_run_directory(directory):
        check_empty_directory(directory)
        return None
    if not resume:
        raise NINError(f"{directory} already holds a run. Choose another --out, or continue it with --resume.")
    return Run.open(directory)


def choose_run_directory(output_directory: PathLike | None, data: Any) -> Path:
    """Return `output_directory`, or create the next `runs/NAME-N`. Creation is atomic, so two runs cannot share one."""
    if output_directory is not None:
        return Path(output_directory).expanduser()
    while True:
        directory = DEFAULT_PARENT_DIRECTORY / f"{get_data_name(data)}-{_find_latest_number(data) + 1}"
        with suppress(FileExistsError):
            DEFAULT_PARENT_DIRECTORY.mkdir(exist_ok=True)
            directory.mkdir()
            return directory
        if not DEFAULT_PARENT_DIRECTORY.is_dir():
            raise NINError("`runs` is a file, so no run directory can be created in it. Set --out.")


@contextmanager
def open_job_directory(record_path: Path, job: dict[str, Any], is_worker: bool = False) -> Iterator[None]:
    """Lock the directory of a search or study. Write `job` to `record_path`, or check that it is already there.

    A worker of a distributed search takes no lock. It writes only its own trials, under the chief's lock.
    """
    directory = record_path.parent
    if not record_path.is_file():
        check_empty_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with nullcontext() if is_worker else lock_directory(directory):
        if record_path.is_file():
            with open_record(record_path) as stored_job:
                _check_unchanged(directory, stored_job, serialize_settings(job))
        else:
            write_json(record_path, serialize_settings(job))
        yield


def create_run_record(
    dataset: Dataset,
    summary: DataSummary,
    settings: Settings,
    overrides: dict[str, Any],
    network: keras.Model,
    device: str,
) -> RunRecord:
    backend, structure = keras.backend.backend(), ModelStructure(network)
    versions = {"nin_keras": nin_keras.__version__, "python": platform.python_version()}
    for library in ("keras", backend, "numpy", "pillow"):
        versions[library] = importlib.import_module("PIL" if library == "pillow" else library).__version__
    return RunRecord(
        format_version=FORMAT_VERSION,
        task=dataset.task.name,
        request=serialize_settings(overrides),
        settings=serialize_settings(settings),
        class_names=dataset.class_names,
        input_shape=list(dataset.images.shape),
        reading=serialize_settings(dataset.images.image_rule),
        data=DataRecord(
            kind=dataset.kind,
            source=dataset.source,
            sources=list(dataset.sources),
            fingerprint=dataset.compute_fingerprint(),
            content=dataset.images.compute_content_hash(),
            labels=_compute_label_digest(dataset),
            reader_options={"known_tables": [table["file"] for table in summary["tables"]]},
            summary=summary,
            split=dataset.splits.sizes,
        ),
        versions=versions,
        backend=backend,
        device=device,
        parameters=structure.count_parameters(),
        multiply_adds=structure.count_multiply_adds(),
    )


def start_run(run: Run) -> None:
    """Write the first `run.json`. Call it with the directory locked."""
    if is_run_directory(run.path):
        raise NINError(f"Another run has just started in {run.path}. Choose another --out.")
    run.save()


def update_device_record(run: Run, settings: Settings, device: str, verbose: bool) -> None:
    """Store the device and precision of a run that resumes, and report a change."""
    if device != run.record["device"]:
        log_message(
            f"The run started on {run.record['device']}, so it will not be bit-identical to an uninterrupted one.",
            verbose,
        )
    run.record["device"], run.record["settings"]["precision"] = device, settings.precision
    run.save()


def get_initial_model_path(run: Run) -> Path:
    """Return the path of the run's copy of its initial weights, whose source may be gone when it resumes."""
    return get_checkpoint_directory(run.path) / "init.keras"


def get_soft_targets_path(run: Run) -> Path:
    return get_checkpoint_directory(run.path) / "lessons.npz"


def read_parent_record(run: Run) -> TrainingRecord:
    """Return the images that the run's `init` and `teacher` were trained on. Those files may be gone by now."""
    if (path := get_checkpoint_directory(run.path) / TRAINING_RECORD_FILE).is_file():
        return TrainingRecord.deserialize(path.read_bytes())
    if source_hashes := (run.read_split_hashes() or {}).get("inherited"):
        return TrainingRecord((ImageHashes.from_source_hashes(source_hashes),))
    return TrainingRecord(is_complete=not (run.settings.init or run.settings.teacher))


def write_training_inputs(
    run: Run,
    dataset: Dataset,
    previously_trained_hashes: Sequence[int],
    parent_record: TrainingRecord,
    soft_targets: SoftTargets | None,
    network: keras.Model,
) -> None:
    """Remove what a killed writer left, and write every file that is known before training."""
    checkpoint_directory = get_checkpoint_directory(run.path)
    checkpoint_directory.mkdir(exist_ok=True)
    for directory in (run.path, checkpoint_directory):
        clear_partial_files(directory)
    if run.settings.init or run.settings.teacher:
        with write_atomically(checkpoint_directory / TRAINING_RECORD_FILE) as temporary_path:
            temporary_path.write_bytes(parent_record.serialize())
    if soft_targets:
        soft_targets.save(get_soft_targets_path(run))
        previously_trained_hashes = [*previously_trained_hashes, *soft_targets.unlabeled_hashes.tolist()]
    if (run.settings.init or run.settings.backbone) and not get_initial_model_path(run).is_file():
        with write_atomically(get_initial_model_path(run)) as temporary_path:
            network.save(temporary_path)

    split_record = write_data_records(run, dataset, dataset.images.source_hashes, previously_trained_hashes)
    migrate_probe_checkpoints(checkpoint_directory, split_record)


def write_data_records(
    run: Run, manifest: Manifest, source_hashes: np.ndarray, previously_trained_hashes: Sequence[int]
) -> dict[str, Any]:
    """Write `split.json` and `audit.csv`, and return the content of the first."""
    split_record = _list_split_members(manifest, source_hashes)
    if len(holdout_indices := manifest.splits.calibration_holdout):
        split_record["spared"] = {"keys": source_hashes[holdout_indices].tolist()}
    if previously_trained_hashes:
        split_record["inherited"] = {"keys": sorted(set(previously_trained_hashes))}
    write_json(run.path / "split.json", split_record)
    write_csv(run.path / "audit.csv", map(asdict, manifest.audit), ("name", "kind", "reason"))
    return split_record


def check_same_settings(run: Run, overrides: dict[str, Any]) -> None:
    """Raise unless each override equals the run's original override, or its resolved setting."""
    changed = {
        name: value for name, value in serialize_settings(overrides).items() if value != run.record["request"].get(name)
    }
    resolved = {**run.record["settings"], "backbone": run.settings.backbone or NO_BACKBONE, "task": run.record["task"]}
    _check_unchanged(run.path, {name: resolved[name] for name in changed}, changed)


def check_same_data(run: Run, dataset: Dataset) -> None:
    """Raise if the images, labels or splits of `dataset` are not those that the run started with."""
    stored = run.record["data"]
    if dataset.compute_fingerprint() == stored["fingerprint"] or _has_same_files_and_labels(run, dataset):
        return
    if dataset.class_names != run.record["class_names"]:
        different_names = sorted(set(dataset.class_names) ^ set(run.record["class_names"]))
        change = f"the classes differ in {different_names[:10] or 'order'}"
    elif dataset.splits.sizes != stored["split"]:
        change = f"the image counts were {stored['split']}, now {dataset.splits.sizes}"
    else:
        change = "some images, labels or their order differ"
    raise NINError(f"Cannot resume {run.path}: its data has changed ({change}). Restore the data, or use a new --out.")


def _has_same_files_and_labels(run: Run, dataset: Dataset) -> bool:
    """Such data is unchanged, even if a newer decoder gives slightly different pixels."""
    if dataset.kind != "folder" or not run.read_split_hashes() or dataset.class_names != run.record["class_names"]:
        return False
    with open_record(run.path / "split.json") as split_record:
        stored_members = {split: members for split, members in split_record.items() if split in SPLITS}
    has_same_files = stored_members == _list_split_members(dataset, dataset.images.source_hashes)
    return has_same_files and run.record["data"]["labels"] == _compute_label_digest(dataset)


def _list_split_members(manifest: Manifest, source_hashes: np.ndarray) -> dict[str, dict[str, list[Any]]]:
    return {
        split: {
            "names": [manifest.names[index] for index in indices],
            "keys": source_hashes[indices].tolist(),
        }
        for split, indices in manifest.splits.items()
    }


def _compute_label_digest(dataset: Dataset) -> str:
    sample_indices = np.concatenate([dataset.splits[split] for split in sorted(dataset.splits)])
    return hashlib.sha256(dataset.targets.serialize_labels(sample_indices)).hexdigest()[:32]


def _find_latest_number(data: Any) -> int:
    pattern = re.compile(rf"{re.escape(get_data_name(data))}-(\d+)")
    matches = (pattern.fullmatch(path.name) for path in DEFAULT_PARENT_DIRECTORY.glob("*"))
    return max((int(match[1]) for match in matches if match), default=0)


def check_empty_directory(directory: Path) -> None:
    if directory.exists() and (
        directory.is_file() or any(not path.name.startswith(".") for path in directory.iterdir())
    ):
        raise NINError(f"{directory} already exists and is not an empty directory. Choose another --out.")


def _check_unchanged(directory: Path, stored: dict[str, Any], requested: dict[str, Any]) -> None:
    changed_names = [name for name in stored | requested if stored.get(name) != requested.get(name)]
    if changes := "; ".join(f"{name} was {stored.get(name)}, now {requested.get(name)}" for name in changed_names):
        raise NINError(f"Cannot resume {directory} with other settings: {changes}. Use a new --out for them.")
