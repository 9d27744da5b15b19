"""`tune`: a hyperparameter search that ends with the run directory of the best trial."""

import itertools
import os
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from nin_keras.config.signatures import expand_forwarded_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.errors import NINError, check_choice
from nin_keras.report.charts import plot_search, render_figure
from nin_keras.runs.directory import Run
from nin_keras.utils.console import log_message
from nin_keras.utils.csv_files import write_editable_csv
from nin_keras.utils.files import PathLike, write_atomically
from nin_keras.workflows.hypermodel import NINHyperModel
from nin_keras.workflows.run_directory import get_data_name, open_job_directory
from nin_keras.workflows.train import train
from nin_keras.workflows.tuner import COST_COLUMNS, ORACLES, NINTuner


class _TestSplitHyperModel(NINHyperModel):
    """A hypermodel whose dataset always has a test split, so that the search does not bias the final score."""

    def _create_final_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset`, with its validation split as the test split if it has no test split."""
        if "test" in dataset.splits:
            return dataset
        split_indices = {"train": dataset.splits["train"], "test": dataset.splits["validation"]}
        return replace(dataset, splits=replace(dataset.splits, indices=split_indices, validation_fraction=0))


@expand_forwarded_signature(NINHyperModel)
def tune(
    data: Any = None,
    out: PathLike | None = None,
    *,
    trials: int | None = None,
    algorithm: str = "random",
    verbose: bool = True,
    **options: Any,
) -> Run | None:
    """Search for hyperparameters, and finish training the best trial as the run directory `out/best`.

    The results of all trials are written to `trials.csv` and `trials.png`. Calling it again resumes the search.

    Args:
        data: Any `data` that `train` accepts.
        out: The output directory of the search. Defaults to a directory under `runs/`.
        trials: The number of trials. Defaults to 10, or for Hyperband to one full cycle of brackets.
        algorithm: `"random"`, `"hyperband"` or `"bayesian"`.
        verbose: Whether to log each trial to standard error.
        **options: The arguments of `NINHyperModel`.

    Returns:
        The best run. In a distributed keras-tuner search, the chief returns it and each worker returns None.

    >>> best = tune("photos", "runs/search", trials=1, epochs=1, width=0.125, pretrain_epochs=0, verbose=False)
    >>> best.path.name, best.finished
    ('best', True)
    """
    check_choice("algorithm", algorithm, ORACLES)
    if trials is not None and trials < 1:
        raise NINError(f"`trials` must be at least 1. Received trials={trials}.")
    output_directory = Path(out or f"runs/{get_data_name(data)}-search").expanduser()
    hypermodel = _TestSplitHyperModel(data, **options)
    hypermodel.overrides["epochs"] = hypermodel.default_settings.epochs
    dataset = hypermodel.dataset
    job = {
        "algorithm": algorithm,
        "data": dataset.compute_fingerprint(),
        "space": hypermodel.space,
        **hypermodel.overrides,
        **hypermodel.cost_limits,
    }
    is_worker = "KERASTUNER_ORACLE_IP" in os.environ and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")
    with open_job_directory(output_directory / "search.json", job, is_worker):
        log_message([*format_summary(summarize_manifest(dataset)), *summarize_audit(dataset)], verbose)
        with redirect_stdout(sys.stderr):  # keras-tuner prints its status messages to standard output
            tuner = NINTuner(hypermodel, algorithm, trials, output_directory, verbose)
            tuner.search(verbose=0)
        if is_worker:
            return None
        _write_trial_results(tuner, output_directory)
        best_trial_directory = hypermodel.get_run_directory(tuner.project_dir, tuner.select_best_hyperparameters())
        final_run = _train_final_run(Run.open(best_trial_directory), hypermodel, verbose)
        return _copy_best_run(final_run, output_directory)


def _write_trial_results(tuner: NINTuner, output_directory: Path) -> None:
    """Write `trials.csv` and `trials.png`. Raise `NINError` if no trial completed."""
    hypermodel = tuner.hypermodel
    trials = sorted(tuner.oracle.trials.values(), key=lambda trial: int(trial.trial_id))
    rows = [tuner.build_trial_row(trial) for trial in trials]
    columns = (
        "trial",
        "status",
        hypermodel.objective.name,
        *COST_COLUMNS,
        *hypermodel.space,
        "promoted_from",
        "message",
    )
    csv_path = output_directory / "trials.csv"
    write_editable_csv(csv_path, rows, columns)

    completed_rows = [row for row in rows if row["status"] == "completed"]
    if not completed_rows:
        raise NINError(f"No trial succeeded. The last trial reported: {rows[-1]['message']} See {csv_path}.")
    with write_atomically(output_directory / "trials.png") as temporary_path:
        figure = plot_search(completed_rows, hypermodel.dataset.task.primary_metric.name)
        temporary_path.write_bytes(render_figure(figure, "png"))


def _train_final_run(trial_run: Run, hypermodel: NINHyperModel, verbose: bool) -> Run:
    """Finish `trial_run`, or retrain with its settings if the search took its validation split from training data."""
    if "validation" in hypermodel.final_dataset.splits:
        return train(hypermodel.dataset, trial_run.path, resume=True, verbose=verbose)
    log_message("Retraining the best trial, with the validation images added back to the training split.", verbose)
    overrides = {
        **trial_run.record["request"],
        # These may be Keras models, which `run.json` cannot store.
        **{name: hypermodel.overrides.get(name) for name in ("backbone", "init")},
        "validation_fraction": None,
        "calibration_fraction": hypermodel.overrides.get("calibration_fraction"),
    }
    return train(hypermodel.final_dataset, f"{trial_run.path}-whole", resume=True, verbose=verbose, **overrides)


def _copy_best_run(run: Run, output_directory: Path) -> Run:
    """Copy `run` to `output_directory/best`, unless it is already there, and return the copy."""
    best_directory = output_directory / "best"
    if best_directory.exists() and Run.open(best_directory).settings != run.settings:
        # An extended search found a better trial. Keep the previous best run, which may contain the user's exports.
        candidates = (output_directory / f"earlier-best-{number}" for number in itertools.count(1))
        best_directory.rename(next(candidate for candidate in candidates if not candidate.exists()))
    if not best_directory.exists():
        with write_atomically(best_directory) as temporary_path:
            shutil.copytree(run.path, temporary_path)
    return Run.open(best_directory)
