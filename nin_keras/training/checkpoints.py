"""A run's checkpoint: one atomically written file with the weights, optimizer state, random state and history."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import keras
import numpy as np

from nin_keras.errors import NINError
from nin_keras.runs.directory import get_checkpoint_directory
from nin_keras.training import devices
from nin_keras.utils.csv_files import write_csv
from nin_keras.utils.files import write_atomically


class EpochRecord(TypedDict):
    """A row of `history.csv`. For a task with another primary metric, that metric's name replaces `accuracy`."""

    stage: str
    epoch: int
    loss: float
    accuracy: float
    val_loss: NotRequired[float]
    val_accuracy: NotRequired[float]
    images: int
    seconds: float


class Checkpoint:
    """Saves and restores the training state of a run. If the file exists, the constructor restores `variables`.

    The file has two groups of variables. `model` holds `variables`, and `phase` holds those of the latest phase only.

    Args:
        run_directory: The directory of the run.
        variables: The variables that are common to all phases.
        metric_name: The name of the task's primary metric, for the columns of `history.csv`.
    """

    def __init__(
        self, run_directory: Path, variables: Sequence[keras.Variable] = (), metric_name: str = "accuracy"
    ) -> None:
        self.metric_name = metric_name
        self.run_directory = run_directory
        self.path = get_checkpoint_directory(run_directory) / "latest.npz"
        self.variables = variables
        self.history = self._restore_variables("model", variables) if self.path.exists() else []

    def count_epochs(self, phase_name: str) -> int:
        return sum(record["stage"] == phase_name for record in self.history)

    def create_callback(
        self, phase_name: str, images_per_epoch: int, extra_variables: Sequence[keras.Variable] = ()
    ) -> keras.callbacks.Callback:
        """Return a callback that restores the variables of a phase when it starts, and saves after each epoch.

        Those are `extra_variables`, then the variables that the phase adds to the model, then the optimizer's.
        """
        phase_variables = list(extra_variables)

        def restore_phase(logs: Any) -> None:
            model, optimizer = callback.model, callback.model.optimizer
            common_variable_ids = set(map(id, self.variables))
            phase_variables.extend(variable for variable in model.variables if id(variable) not in common_variable_ids)
            non_optimizer_count = len(phase_variables)
            phase_variables.extend(optimizer.variables)
            if self.count_epochs(phase_name):
                inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
                self._restore_phase_variables(phase_variables, non_optimizer_count, inner_optimizer)

        def save_epoch(epoch: int, logs: Any) -> None:
            record = {"stage": phase_name, "epoch": epoch + 1, "images": images_per_epoch, **logs}
            self.record_epoch(record, phase_variables)

        callback = keras.callbacks.LambdaCallback(on_train_begin=restore_phase, on_epoch_end=save_epoch)
        return callback

    def record_epoch(self, record: Any, phase_variables: Sequence[keras.Variable] = ()) -> None:
        """Append `record` to the history. The chief process then saves the checkpoint, with `phase_variables`."""
        self.history.append(record)
        if devices.is_chief():
            self._save_state(model=self.variables, phase=phase_variables)

    def write_history(self) -> None:
        metric_columns = ("loss", self.metric_name, "val_loss", f"val_{self.metric_name}")
        columns = ("stage", "epoch", *metric_columns, "images", "seconds")
        write_csv(self.run_directory / "history.csv", self.history, columns)

    def _save_state(self, **variables_by_group: Sequence[keras.Variable]) -> None:
        arrays = {
            f"{group}_{index}": keras.ops.convert_to_numpy(variable)
            for group, variables in variables_by_group.items()
            for index, variable in enumerate(variables)
        }
        self.path.parent.mkdir(exist_ok=True)
        with write_atomically(self.path) as temporary_path:
            np.savez(temporary_path, history=json.dumps(self.history), **arrays)
        self.write_history()

    def _restore_phase_variables(
        self,
        variables: Sequence[keras.Variable],
        non_optimizer_count: int,
        inner_optimizer: keras.optimizers.Optimizer,
    ) -> None:
        """Restore `variables`, of which the first `non_optimizer_count` do not belong to the optimizer.

        In float16, the loss scaler's variables come between those and the variables of `inner_optimizer`. If a run
        resumes in another precision, they are missing from either the file or `variables`, and are skipped.
        """
        with np.load(self.path) as arrays:
            saved_count = sum(name.startswith("phase_") for name in arrays)
        if saved_count == len(variables):
            self._restore_variables("phase", variables)
        else:
            self._restore_variables("phase", variables[:non_optimizer_count])
            first_optimizer_index = saved_count - len(inner_optimizer.variables)
            self._restore_variables("phase", inner_optimizer.variables, first_optimizer_index)

    def _restore_variables(
        self, group: str, variables: Sequence[keras.Variable], first_index: int = 0
    ) -> list[EpochRecord]:
        """Assign the arrays of `group` to `variables`, starting at `first_index`, and return the saved history."""
        try:
            with np.load(self.path) as arrays:
                for index, variable in enumerate(variables, first_index):
                    variable.assign(arrays[f"{group}_{index}"])
                return json.loads(arrays["history"].item())
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise NINError(f"Cannot restore {self.path}: {error}. Delete it to restart this run.") from error
