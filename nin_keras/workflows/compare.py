"""`compare`: train a study's variants on one split, over several seeds."""

import gc
import statistics
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import keras
import numpy as np

from nin_keras.config.networks import NETWORKS
from nin_keras.config.presets import get_preset
from nin_keras.config.resolution import STAGE_SETTINGS, get_unsupported_options
from nin_keras.config.settings import compute_settings_hash, normalize_overrides
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.errors import NINError, check_choice
from nin_keras.inference.loading import load
from nin_keras.models.supervision import unwrap_model
from nin_keras.report.charts import plot_study, render_figure
from nin_keras.runs.directory import Run
from nin_keras.training.checkpoints import Checkpoint
from nin_keras.training.monitoring import compute_gradient_norms
from nin_keras.training.phases import FINE_TUNING
from nin_keras.utils.console import log_message
from nin_keras.utils.csv_files import write_editable_csv
from nin_keras.utils.files import PathLike, read_json, write_atomically, write_json
from nin_keras.workflows.plan import create_plan
from nin_keras.workflows.run_directory import get_data_name, open_job_directory
from nin_keras.workflows.studies import STUDIES, Study, Variant
from nin_keras.workflows.train import train

RESULT_COLUMNS = ("variant", "accuracy", "spread", "seeds", "parameters", "epochs", "seconds", "paper_error", "note")
SHIFT_COUNT = 7
MAX_SHIFTED_SAMPLE_COUNT = 2000
MAX_GRADIENT_SAMPLE_COUNT = 128
# Hard example mining is disabled, so that an epoch has the same number of images in every variant.
FULL_EPOCH_SETTINGS: dict[str, Any] = {"skip_easy": 0.0}
RunResult = dict[str, Any]  # the metrics of one variant with one seed, or its "error"


class VariantSummary(TypedDict):
    """A variant's row of `results.csv`, averaged over its seeds. A metric is None if no seed finished."""

    variant: str
    accuracy: float | None
    spread: float | None  # the standard deviation of the accuracy
    seeds: int
    parameters: int | None
    epochs: float | None
    seconds: float | None
    paper_error: float | None
    note: str | None
    gradients: NotRequired[list[float] | None]
    shifted: NotRequired[list[float] | None]


@expand_settings_signature()
def compare(
    study: str, data: Any = None, out: PathLike | None = None, *, seeds: int = 3, verbose: bool = True, **settings: Any
) -> list[VariantSummary]:
    """Run a study, write `results.csv` and `results.png`, and return one row per variant.

    Calling it again resumes the study. A setting applies to every variant that supports it and does not set it.

    Args:
        study: The name of a study in docs/studies.md, such as `"head"` or `"dropout"`.
        data: Any `data` that `train` accepts.
        out: The output directory of the study. Defaults to a directory under `runs/`.
        seeds: The number of seeds that each variant is trained with.
        verbose: Whether to log each run to standard error.
        **settings: The fields of `Settings`.

    >>> rows = compare("dropout", "photos", seeds=1, epochs=1, width=0.125, verbose=False)
    >>> [row["variant"] for row in rows]
    ['none', '0.5']
    """
    check_choice("study", study, STUDIES)
    if seeds < 1:
        raise NINError(f"`seeds` must be at least 1. Received seeds={seeds}.")
    output_directory = Path(out or f"runs/{get_data_name(data)}-{study}").expanduser()
    overrides = normalize_overrides(settings)
    if "preset" in overrides:
        get_preset(overrides["preset"])  # raises if the preset is unknown
    definition = STUDIES[study]
    if "backbone" in definition.plan_settings:  # every variant uses the backbone, and the user can override it
        overrides = {**definition.plan_settings, **overrides}
        plan_overrides = overrides
    else:
        plan_overrides = {**overrides, **definition.plan_settings}
    manifest = build_manifest(data, LabelOptions.from_settings(overrides))
    plan = create_plan(manifest, FULL_EPOCH_SETTINGS | plan_overrides, verbose)

    # All variants have the same dataset and epoch count.
    dataset = plan.dataset
    overrides["epochs"] = max(1, plan.settings.epochs)
    if (metric_name := dataset.task.primary_metric.name) != "accuracy":
        raise NINError(f"The studies compare accuracy, but the task {dataset.task.name!r} is scored by {metric_name}.")

    job = {"study": study, "data": dataset.compute_fingerprint(), **overrides}
    with open_job_directory(output_directory / "study.json", job):
        log_message([*format_summary(summarize_manifest(dataset)), *summarize_audit(dataset)], verbose)
        results = _train_variants(definition, dataset, overrides, seeds, output_directory / "runs", verbose)
        rows = [
            _summarize_variant(variant, results[variant.name], definition.extra_metric)
            for variant in definition.variants
        ]
        write_editable_csv(output_directory / "results.csv", rows, _list_columns(definition.extra_metric))
        with write_atomically(output_directory / "results.png") as temporary_path:
            title = f"{study} (epochs: {overrides['epochs']}, seeds: {seeds})"
            temporary_path.write_bytes(render_figure(plot_study(title, rows), "png"))
        if all(row["accuracy"] is None for row in rows):
            raise NINError(f"No variant could be trained: {rows[0]['note']}")
        log_message(f"Wrote results.csv and results.png in {output_directory}", verbose)
        return rows


def _train_variants(
    study: Study, dataset: Dataset, overrides: dict[str, Any], seed_count: int, runs_directory: Path, verbose: bool
) -> dict[str, list[RunResult]]:
    """Train each variant of `study` with each seed, and return the results by variant name, in seed order."""
    results: dict[str, list[RunResult]] = {}
    for variant in study.variants:
        for seed in range(seed_count):
            settings = _merge_variant_settings(study, variant, {**overrides, "seed": seed})
            if variant.same_time_as:
                base_result = results[variant.name.removesuffix(", equal time")][seed]
                reference_result = results[variant.same_time_as][seed]
                settings["epochs"] = _compute_equal_time_epochs(reference_result, base_result)
            result = _train_or_load_result(dataset, runs_directory, settings, study.extra_metric)
            results.setdefault(variant.name, []).append(result)
            outcome = result.get("error") or f"{result['accuracy']:.2%} in {result['seconds']:.0f} s"
            log_message(f"{variant.name}, seed {seed}: {outcome}", verbose)
    return results


def _merge_variant_settings(study: Study, variant: Variant, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `variant`, added to the `overrides` that its network supports."""
    # Chance-level accuracy is a valid result in a study, so it must not stop the run.
    variant_settings = {"stop_at_chance": False, **study.shared_settings, **variant.settings}
    unsupported_names = get_unsupported_options(variant_settings["model"])
    has_stages = variant_settings["model"] == "mpnin" or "pretrain_epochs" in overrides | variant_settings
    if "blocks" in unsupported_names or not has_stages:
        unsupported_names |= STAGE_SETTINGS
    if "preset" not in NETWORKS[variant_settings["model"]].defaults:  # this network selects a preset by input size
        unsupported_names.add("preset")
    supported_overrides = {name: value for name, value in overrides.items() if name not in unsupported_names}
    return {**supported_overrides, **variant_settings}


def _compute_equal_time_epochs(reference_result: RunResult, base_result: RunResult) -> int:
    """Return the epoch count at which the variant of `base_result` trains for as long as `reference_result` did."""
    if "error" in reference_result or "error" in base_result:
        return base_result["epochs"]
    extra_seconds = reference_result["seconds"] - base_result["seconds"]
    extra_epochs = round(extra_seconds / base_result["epoch_seconds"])
    return max(1, base_result["epochs"] + extra_epochs)


def _train_or_load_result(
    dataset: Dataset, runs_directory: Path, settings: dict[str, Any], extra_metric: str | None
) -> RunResult:
    """Return the stored result for `settings`, or train the run and store its result. A failed run is retried."""
    run_directory = runs_directory / compute_settings_hash(settings)
    result_path = run_directory / "result.json"
    gradients_path = run_directory / "gradients.json"
    if result_path.is_file() and "accuracy" in (stored_result := read_json(result_path)):
        return stored_result

    class GradientNormRecorder(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            if epoch == 0:
                sample_indices = dataset.select_balanced_indices("train", MAX_GRADIENT_SAMPLE_COUNT)
                model = unwrap_model(self.model)
                images, labels = dataset.images.read(sample_indices), dataset.labels[sample_indices]
                write_json(gradients_path, compute_gradient_norms(model, images, labels, dataset.task))

    keras.backend.clear_session()
    gc.collect()
    result: RunResult = {"epochs": settings["epochs"]}
    callbacks = [GradientNormRecorder()] if extra_metric == "gradients" else []
    overrides = FULL_EPOCH_SETTINGS | settings
    try:
        run = train(dataset, run_directory, resume=True, callbacks=callbacks, report=False, verbose=False, **overrides)
    except NINError as error:
        return {**result, "error": str(error)}

    history = Checkpoint(run_directory).history
    epoch_durations = [epoch["seconds"] for epoch in history if epoch["stage"] == FINE_TUNING]
    result |= {
        "accuracy": run.accuracy,
        "parameters": run.record["parameters"],
        "seconds": run.record["seconds"],
        "epoch_seconds": min(epoch_durations, default=None),
    }
    if extra_metric == "gradients":
        result[extra_metric] = read_json(gradients_path)
    elif extra_metric:
        result[extra_metric] = _compute_shifted_accuracies(run, dataset)
    write_json(result_path, result)
    return result


def _compute_shifted_accuracies(run: Run, dataset: Dataset) -> list[float]:
    """Return the held-out accuracy with the images translated by 0 to `SHIFT_COUNT - 1` pixels.

    Each image is translated along one of the four diagonals, and padded by repeating its edge pixels.
    """
    classifier = load(run)
    sample_indices = dataset.select_balanced_indices(dataset.splits.held_out_name or "train", MAX_SHIFTED_SAMPLE_COUNT)
    images = dataset.images.read(sample_indices)
    height, width, _ = dataset.images.shape
    batch_indices = np.arange(len(sample_indices))
    directions = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)])[batch_indices % 4]
    accuracies = []
    for shift in range(SHIFT_COUNT):
        source_y = np.clip(np.arange(height) + shift * directions[:, :1], 0, height - 1)
        source_x = np.clip(np.arange(width) + shift * directions[:, 1:], 0, width - 1)
        shifted_images = images[batch_indices[:, None, None], source_y[:, :, None], source_x[:, None, :]]
        outputs = classifier.predict(shifted_images)
        evaluator = classifier.task.evaluate_outputs(dataset.labels[sample_indices], outputs)
        accuracies.append(evaluator.compute_primary_metric())
    return accuracies


def _list_columns(extra_metric: str | None) -> tuple[str, ...]:
    return (*RESULT_COLUMNS, extra_metric) if extra_metric else RESULT_COLUMNS


def _summarize_variant(variant: Variant, results: list[RunResult], extra_metric: str | None) -> VariantSummary:
    finished_results = [result for result in results if "error" not in result]
    errors = [result["error"] for result in results if "error" in result]
    row: Any = dict.fromkeys(_list_columns(extra_metric))
    row |= {"variant": variant.name, "seeds": len(finished_results), "paper_error": variant.paper_error}
    if errors:
        row["note"] = f"{len(errors)} of {len(results)} seeds stopped. {errors[0]}"
    if not finished_results:
        return row

    for name in ("accuracy", "epochs", "seconds"):
        row[name] = round(statistics.fmean(result[name] for result in finished_results), 4)
    row["parameters"] = finished_results[0]["parameters"]
    if len(finished_results) > 1:
        row["spread"] = round(statistics.stdev(result["accuracy"] for result in finished_results), 4)
    if extra_metric:
        mean_values = np.mean([result[extra_metric] for result in finished_results], axis=0)
        row[extra_metric] = [float(f"{value:.4g}") for value in mean_values]
    return row
