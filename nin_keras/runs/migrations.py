"""Converting stored records of earlier formats to the current one, when they are opened.

No other module knows about format versions. `tests/released` has files of each released format.
"""

import hashlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.config.settings import STORED_NETWORK_SETTINGS, Settings
from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.metrics.intervals import compute_wilson_interval
from nin_keras.runs.records import FORMAT_VERSION, DataRecord, ExportRecord, ModelMetadata, RunRecord, Scores
from nin_keras.utils.files import compute_short_digest, open_record, write_atomically
from nin_keras.utils.names import casefold_name

# Before tasks had names, a model's activation identified its task.
TASKS_BY_ACTIVATION = {"sigmoid": "multilabel"}
FORMAT_2_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
FORMAT_2_PROBE_HOLDOUT_LIMIT = 1000


def migrate_run_record(stored: Any, run_directory: Path) -> RunRecord:
    """Return the content of `run.json` in the current format. Raise `KeyError` if a required key is missing."""
    _validate_version(stored, run_directory)
    settings = {**asdict(Settings()), **stored["settings"]}  # a setting that is newer than the run has its default
    record = {"task": None, "reading": {}, **stored, "settings": settings, "format_version": FORMAT_VERSION}
    record["data"] = _migrate_data_record(record, run_directory)
    if "scores" in record and record["task"] is None:
        record["scores"] = {split: _migrate_scores(scores) for split, scores in record["scores"].items()}
        held_out_scores = _validate_keys(record["scores"][record["held_out"]], Scores)
        record["task"] = "multilabel" if "mean_average_precision" in held_out_scores else "multiclass"
    if "scores" in record and "count" not in record["scores"][record["held_out"]]:
        raise KeyError("count")
    return _validate_keys(record, RunRecord)


def migrate_model_metadata(stored: Any, path: Path) -> ModelMetadata:
    """Return the metadata of an exported file in the current format."""
    _validate_version(stored, path)
    defaults = {
        "task": TASKS_BY_ACTIVATION.get(stored.get("activation"), "multiclass"),
        "named": not _are_output_indices(stored["class_names"]),
        "activation": "softmax",
        "thresholds": None,
        "operating_point": None,
        "outputs": ["probabilities", "class_maps"] if stored["map_grid"] else ["probabilities"],
        "reading": {},
        "weights": None,
        "backbone": None,
    }
    return _validate_keys({**defaults, **stored, "format_version": FORMAT_VERSION}, ModelMetadata)


def migrate_export_record(stored: Any, export_directory: Path) -> ExportRecord:
    """Return the content of `export.json` in the current format."""
    _validate_version(stored, export_directory)
    files: Any = {name: {"held_out": None, "weights": None, **entry} for name, entry in stored["files"].items()}
    for name, entry in files.items():
        if "working_memory" in entry:
            entry.setdefault("output_quantization", [1 / 256, -128])  # of a probability
        path = export_directory / name
        # Formats 1 and 2 recorded only the size, so a file of that size counts as unchanged.
        if "digest" not in entry and path.is_file() and path.stat().st_size == entry["bytes"]:
            entry["digest"] = compute_short_digest(path)
    return ExportRecord(format_version=FORMAT_VERSION, files=files, companions=dict(stored.get("companions", {})))


def migrate_layer_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored config of a `Classification` layer in the current format."""
    return {"named": not _are_output_indices(config["class_names"]), **config}


def migrate_model_spec(spec: ModelSpec, record: RunRecord) -> ModelSpec:
    """Return the spec of a run's model, completed with what earlier formats stored only in `run.json`."""
    if not spec.image_rule:
        spec = replace(spec, image_rule=ImageRule(**record["reading"]), has_class_names=True)
    if not spec.network_settings:
        spec = replace(spec, network_settings={name: record["settings"][name] for name in STORED_NETWORK_SETTINGS})
    return spec


def migrate_probe_checkpoints(checkpoint_directory: Path, split_record: Mapping[str, Any]) -> None:
    """Add the sample `positions` that a linear probe's file of format 2 left implicit in a seeded shuffle."""
    for path in checkpoint_directory.glob("head*.npz"):
        with np.load(path) as stored:
            if "positions" in stored:
                continue
            arrays = dict(stored)
        is_holdout = np.isin(
            np.array(split_record["train"]["keys"], "uint64"),
            np.array(split_record.get("spared", {}).get("keys", []), "uint64"),
        )
        if (checkpoint_directory / "lessons.npz").is_file():  # unlabeled images follow the training split
            with np.load(checkpoint_directory / "lessons.npz") as soft_targets:
                is_holdout = np.pad(is_holdout, (0, len(soft_targets["keys"])))
        holdout = np.random.default_rng(0).permutation(np.flatnonzero(is_holdout))
        others = np.random.default_rng(0).permutation(np.flatnonzero(~is_holdout))
        positions = np.concatenate(
            [holdout[:FORMAT_2_PROBE_HOLDOUT_LIMIT], others, holdout[FORMAT_2_PROBE_HOLDOUT_LIMIT:]]
        )
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays, positions=positions[: len(arrays["logits"])])


def matches_run_weights(record: RunRecord, run_directory: Path, digest: str | None, is_run_model: bool) -> bool:
    """Return whether a model whose weights have `digest` is the one that the run trained.

    Format 1 stored no digest. Its own model is trusted, and an export is compared with that model in a child process,
    because the caller may not have imported Keras.
    """
    if "weights" in record:
        return record["weights"] == digest
    if is_run_model:
        return True
    script = "import sys, nin_keras; print(nin_keras.load(sys.argv[1]).facts['weights'])"
    child = subprocess.run([sys.executable, "-P", "-c", script, str(run_directory)], capture_output=True, text=True)
    return child.stdout.strip() == digest


def _migrate_scores(scores: Any) -> Any:
    """Format 1 had no groups, interval or baseline."""
    sample_count = scores["count"]
    defaults = {
        "groups": sample_count,
        "interval": compute_wilson_interval(scores["accuracy"], sample_count),
        "baseline": max(class_scores["count"] for class_scores in scores["per_class"].values()) / sample_count,
    }
    return {**defaults, **scores}


def _migrate_data_record(record: Any, run_directory: Path) -> DataRecord:
    data = {"sources": [], **record["data"]}
    if "summary" in data:
        data.setdefault("reader_options", {"known_tables": [table["file"] for table in data["summary"]["tables"]]})
    elif "reader_options" not in data:
        data |= _infer_format_2_reading(record, run_directory)
    return _validate_keys(data, DataRecord)


def _infer_format_2_reading(record: Any, run_directory: Path) -> dict[str, Any]:
    """Return `labels` and `reader_options` for formats 1 and 2, where they can be read off the image paths.

    Those formats took the top level of class directories, and read no table beside them.
    """
    unknown: dict[str, Any] = {"labels": None, "reader_options": {}}
    try:
        with open_record(run_directory / "split.json") as split_record:
            names = [name for _, members in sorted(split_record.items()) for name in members.get("names", [])]
    except (OSError, NINError):  # prediction does not need that file, and whatever does will report it
        return unknown
    class_indices = {casefold_name(name): index for index, name in enumerate(record["class_names"])}
    labels = [
        next((class_indices[part] for part in casefold_name(name).split("/")[:-1] if part in class_indices), None)
        for name in names
    ]
    if None in labels:
        return unknown
    label_settings = ("labels", "label_column", "label_pattern", "group_column")
    is_from_directories = not any(record["settings"][name] for name in label_settings)
    is_from_directories &= not record["data"]["source"].lower().endswith(FORMAT_2_TABLE_SUFFIXES)
    return {
        "labels": hashlib.sha256(np.array(labels, "int64").tobytes()).hexdigest()[:32],
        "reader_options": {"label_depth": 1, "known_tables": []} if is_from_directories else {},
    }


def _are_output_indices(class_names: Sequence[str]) -> bool:
    """Format 1 did not record whether its class names were real."""
    return list(class_names) == [str(index) for index in range(len(class_names))]


def _validate_version(stored: Any, path: Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise NINError(
            f"{path} was written by a newer nin_keras (format {stored['format_version']}). Upgrade to open it."
        )


def _validate_keys(record: Any, record_type: Any) -> Any:
    if missing_keys := record_type.__required_keys__ - record.keys():
        raise KeyError(min(missing_keys))
    return record
