"""The tuner that `tune` uses. Its first trial has the default settings, and it resamples candidates over a limit."""

import gc
import math
import sys
import zlib
from pathlib import Path
from typing import Any

import keras_tuner
from keras_tuner import oracles

from nin_keras.errors import NINError
from nin_keras.utils.console import log_message
from nin_keras.utils.files import write_json, write_text
from nin_keras.workflows.hyperband import HyperbandOracle
from nin_keras.workflows.hypermodel import NINHyperModel, SearchStoppedError, compute_costs

COST_COLUMNS = {"epochs": int, "parameters": int, "multiply_adds": int, "seconds": float}
ORACLES = {
    "random": oracles.RandomSearchOracle,
    "hyperband": HyperbandOracle,
    "bayesian": oracles.BayesianOptimizationOracle,
}
DEFAULT_TRIAL_COUNT = 10
MAX_RESAMPLING_ATTEMPTS = 30


def _create_oracle(hypermodel: NINHyperModel, algorithm: str, trial_count: int | None) -> keras_tuner.Oracle:
    class Oracle(ORACLES[algorithm]):  # type: ignore[misc,valid-type]
        def populate_space(self, trial_id: str) -> dict[str, Any]:
            proposal = super().populate_space(trial_id)
            if not proposal.get("values"):
                return proposal
            if int(trial_id) == 0:
                proposal["values"] |= {
                    hyperparameter.name: hyperparameter.default for hyperparameter in self.get_space().space
                }
            elif any(limit is not None for limit in hypermodel.cost_limits.values()):
                self._resample_until_within_limits(proposal["values"], trial_id)
            return proposal

        def _resample_until_within_limits(self, values: dict[str, Any], trial_id: str) -> None:
            """Resample `values` in place while the candidate exceeds a cost limit.

            A rejected trial would use up a trial of a Hyperband round, and a Bayesian oracle would keep proposing it.
            """
            hp = self.get_space()
            hp.values = values
            for attempt in range(MAX_RESAMPLING_ATTEMPTS):
                costs = compute_costs(hypermodel.build(hp))
                if not hypermodel.find_exceeded_limit(costs):
                    return
                for hyperparameter in hp.space:
                    seed = zlib.crc32(f"{self.seed} {trial_id} {attempt} {hyperparameter.name}".encode())
                    values[hyperparameter.name] = hyperparameter.random_sample(seed)

        def reload(self) -> None:
            """Reload the state, and also retry a trial whose `trial.json` was written just before an interruption."""
            super().reload()
            running_ids = {trial.trial_id for trial in self.trials.values() if trial.status == "RUNNING"}
            self._retry_queue: list[str] = sorted({*self._retry_queue, *running_ids})

        # keras-tuner does not write these files atomically, so a full disk or a killed process would corrupt them, and
        # the search could not resume.
        def save(self) -> None:
            write_json(Path(self._get_oracle_fname()), self.get_state())

        def _save_trial(self, trial: Any) -> None:
            write_json(Path(self._get_trial_dir(trial.trial_id), "trial.json"), trial.get_state())

    oracle_arguments: Any = {
        "random": {"max_trials": trial_count or DEFAULT_TRIAL_COUNT},
        "hyperband": {"max_epochs": hypermodel.default_settings.epochs, "max_trials": trial_count},
        # The default `num_initial_points`, three random trials per dimension, would use up a typical trial budget.
        "bayesian": {"max_trials": trial_count or DEFAULT_TRIAL_COUNT, "num_initial_points": 3},
    }[algorithm]
    seed = hypermodel.default_settings.seed + 1  # keras-tuner treats a seed of 0 as no seed
    return Oracle(hypermodel.objective, seed=seed, max_consecutive_failed_trials=sys.maxsize, **oracle_arguments)


class NINTuner(keras_tuner.Tuner):
    """A tuner that records why a trial was rejected or failed in training, and then continues the search."""

    def __init__(
        self, hypermodel: NINHyperModel, algorithm: str, trial_count: int | None, output_directory: Path, verbose: bool
    ) -> None:
        oracle = _create_oracle(hypermodel, algorithm, trial_count)
        super().__init__(oracle, hypermodel, directory=str(output_directory), project_name="tuner")
        self.verbose = verbose
        self._failure_message: str | None = None

    def save(self) -> None:
        """Save the same state as `keras_tuner.Tuner.save`, but atomically."""
        if not self._is_worker():
            self.oracle.save()
        write_json(Path(self._get_tuner_fname()), self.get_state())

    def select_best_hyperparameters(self) -> keras_tuner.HyperParameters:
        """Return the hyperparameters of the best trial among those with the highest epoch count.

        The score of a trial that Hyperband paused earlier is not comparable with theirs.
        """
        ranked_trials = [trial for trial in self.oracle.get_best_trials(sys.maxsize) if trial.status == "COMPLETED"]
        best_trial = max(ranked_trials, key=lambda trial: self.build_trial_row(trial)["epochs"])
        return best_trial.hyperparameters

    def _get_failure_path(self, trial: Any) -> Path:
        """Return the file for `trial.message`. keras-tuner does not send the message from a worker to its chief."""
        return Path(self.get_trial_dir(trial.trial_id), "failure.txt")

    def run_trial(self, trial: Any, **_: Any) -> dict[str, float]:
        gc.collect()  # free the previous trial's models, because the CLI makes full garbage collections rare
        hypermodel, hp = self.hypermodel, trial.hyperparameters
        metrics = {hypermodel.objective.name: math.nan}
        try:
            costs = compute_costs(hypermodel.build(hp))
            metrics |= costs
            run_directory = hypermodel.get_run_directory(self.project_dir, hp)
            metrics |= hypermodel.run_trial(hp, costs, run_directory, hypermodel.default_settings.epochs)
        except SearchStoppedError:
            raise
        except (NINError, keras_tuner.errors.FailedTrialError) as error:
            self._failure_message = str(error)
        return metrics

    def on_trial_end(self, trial: Any) -> None:
        if self._failure_message:
            trial.status = "FAILED"
            trial.message = self._failure_message
            self._failure_message = None
        if trial.message:
            write_text(self._get_failure_path(trial), trial.message)
        super().on_trial_end(trial)
        self._log_trial(self.oracle.get_trial(trial.trial_id))

    def _log_trial(self, trial: Any) -> None:
        row = self.build_trial_row(trial)
        numeric_names = [name for name in self.hypermodel.space if isinstance(row[name], int | float)]
        formatted_values = ", ".join(f"{name} {row[name]:g}" for name in numeric_names)
        outcome = row["message"]
        if not outcome:
            metric = self.hypermodel.dataset.task.primary_metric
            score = metric.format_value(row[f"val_{metric.name}"])
            outcome = f"validation {metric.name} {score} at epoch {row['epochs']}"
        log_message(f"Trial {row['trial']} ({formatted_values}): {outcome}", self.verbose)

    def build_trial_row(self, trial: Any) -> dict[str, Any]:
        """Return the row of `trials.csv` for `trial`."""
        objective_name = self.hypermodel.objective.name
        column_types = {objective_name: float, **COST_COLUMNS}
        metrics = {
            name: column_type(trial.metrics.get_last_value(name))
            for name, column_type in column_types.items()
            if trial.metrics.exists(name)
        }
        if trial.status == "COMPLETED":
            status, message = "completed", ""
        else:
            is_rejected = "parameters" in metrics and self.hypermodel.find_exceeded_limit(metrics)
            status = "rejected" if is_rejected else "failed"
            message = self._read_failure_message(trial)
            metrics.pop(objective_name, None)
        values = trial.hyperparameters.values
        return {
            "trial": trial.trial_id,
            "status": status,
            **metrics,
            **{name: values.get(name) for name in self.hypermodel.space},
            "promoted_from": values.get("tuner/trial_id"),
            "message": message,
        }

    def _read_failure_message(self, trial: Any) -> str:
        failure_path = self._get_failure_path(trial)
        if failure_path.is_file():
            return failure_path.read_text("utf-8").strip()
        return (trial.message or "It did not finish.").strip()
