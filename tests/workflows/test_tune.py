import errno
import os
import subprocess
import sys
from pathlib import Path

import keras_tuner
import numpy as np
import pytest
from keras_tuner.src.distribute.oracle_client import OracleClient

from nin_keras import NINError, NINHyperModel, Run, evaluate, tune
from nin_keras.training.phases import FitPhase
from nin_keras.training.trainer import Trainer
from nin_keras.utils.files import lock_directory
from nin_keras.workflows.hyperband import plan_rounds
from nin_keras.workflows.tuner import NINTuner
from tests.helpers import find_free_port, make_square_images, read_csv

SMALL_MODEL_SETTINGS = {"blocks": [((4,), 3)], "batch_size": 32, "depth": 1}
ONE_EPOCH_SETTINGS = {**SMALL_MODEL_SETTINGS, "epochs": 1, "pretrain_epochs": 0.0}


def test_hypermodel_trains_sampled_values_for_each_execution_with_random_search(tmp_path):
    data = make_square_images(60), make_square_images(9, seed=1)
    hypermodel = NINHyperModel(data, space={"width": [2.0, 3.0]}, **ONE_EPOCH_SETTINGS)
    hyperparameters, sampled_values = keras_tuner.HyperParameters(), []
    hyperparameters.Fixed("dropout", 0.1)
    hyperparameters.Float("label_smoothing", 0.3, 0.4)
    tuner = keras_tuner.RandomSearch(
        hypermodel, "val_accuracy", 1, 1, hyperparameters, directory=tmp_path, executions_per_trial=2
    )
    tuner.on_trial_begin = lambda trial: sampled_values.append(dict(trial.hyperparameters.values))
    tuner.search(verbose=0)
    runs = [Run.open(path) for path in sorted(tmp_path.glob("*/runs/*"))]
    assert [run.settings.seed for run in runs] == [0, 1]
    assert sampled_values[0]["width"] in (2, 3) and sampled_values[0]["dropout"] == 0.1
    for name in ("width", "learning_rate", "label_smoothing"):
        assert getattr(runs[0].settings, name) == sampled_values[0][name]
    scores = [float(read_csv(run.path / "history.csv")[-1]["val_accuracy"]) for run in runs]
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(np.mean(scores))
    dataset = hypermodel.dataset
    validation_indices = dataset.splits["validation"]
    predicted_labels = np.argmax(tuner.get_best_models()[0](dataset.images.read(validation_indices)), axis=1)
    assert (predicted_labels == dataset.labels[validation_indices]).mean() == pytest.approx(max(scores))
    assert validation_indices.max() < 60 and not list(tmp_path.rglob("model.keras"))


@pytest.mark.slow
def test_hyperband_resumes_promoted_trials(image_directory, tmp_path, monkeypatch):
    trained_epochs, original_run = [], FitPhase.run

    def run_and_record_epochs(phase, trainer):
        start_index = len(trainer.checkpoint.history)
        history = original_run(phase, trainer)
        new_records = trainer.checkpoint.history[start_index:]
        trained_epochs.extend((trainer.run_directory, record["stage"], record["epoch"]) for record in new_records)
        return history

    monkeypatch.setattr(FitPhase, "run", run_and_record_epochs)
    best_run = tune(
        image_directory,
        tmp_path,
        algorithm="hyperband",
        trials=4,
        epochs=3,
        pretrain_epochs=0.5,
        **SMALL_MODEL_SETTINGS,
    )
    rows = read_csv(tmp_path / "trials.csv")
    assert [row["epochs"] for row in rows] == ["1", "1", "1", "3"] and rows[3]["promoted_from"]
    assert len(trained_epochs) == len(set(trained_epochs))
    # Each of the three candidates is pre-trained once, and so is the final run with the best settings.
    assert sum(stage != "fine-tune" for _, stage, _ in trained_epochs) == 3 + 1
    assert best_run.record["settings"]["epochs"] == 3 and evaluate(tmp_path / "best")["accuracy"] == best_run.accuracy


def test_bayesian_search_resumes_after_interruption(image_directory, tmp_path, monkeypatch):
    started_directories, original_fit = [], Trainer.fit

    def interrupt_third_fit(self, *arguments):
        started_directories.append(self.run_directory)
        if len(started_directories) == 3:
            raise KeyboardInterrupt
        return original_fit(self, *arguments)

    monkeypatch.setattr(Trainer, "fit", interrupt_third_fit)
    with pytest.raises(KeyboardInterrupt):
        tune(image_directory, tmp_path, algorithm="bayesian", trials=4, **ONE_EPOCH_SETTINGS)
    best_run = tune(image_directory, tmp_path, algorithm="bayesian", trials=4, **ONE_EPOCH_SETTINGS)
    rows = read_csv(tmp_path / "trials.csv")
    assert [row["status"] for row in rows] == ["completed"] * 4 and (tmp_path / "trials.png").stat().st_size
    assert (rows[0]["width"], rows[0]["learning_rate"], rows[0]["cutout"]) == ("1.0", "0.1", "0.0")
    assert len(started_directories) == 4 + 1 + 1 and started_directories[2] == started_directories[3]
    trial_runs = [Run.open(path) for path in tmp_path.glob("tuner/runs/*") if "whole" not in path.name]
    assert best_run.record["held_out"] == "test" and evaluate(best_run)["count"] == 24
    test_hashes = set(best_run.read_split_hashes()["test"])
    for trial_hashes in map(Run.read_split_hashes, trial_runs):
        assert not test_hashes & {*trial_hashes["train"], *trial_hashes["validation"]}
    with pytest.raises(NINError, match="algorithm was bayesian, now random"):
        tune(image_directory, tmp_path, **ONE_EPOCH_SETTINGS)


def test_tune_raises_without_training_when_all_trials_exceed_cost_limit(image_directory, tmp_path):
    with pytest.raises(NINError, match=r"No trial succeeded.*over the limit of 10"):
        tune(image_directory, tmp_path, trials=1, max_multiply_adds=10, **ONE_EPOCH_SETTINGS)
    assert {row["status"] for row in read_csv(tmp_path / "trials.csv")} == {"rejected"}
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.slow
def test_tune_resamples_candidates_over_limit_and_retrains_best_on_all_training_images(tmp_path):
    space = {"width": [1.0, 20.0, 30.0, 40.0], "dropout": (0.0, 0.5), "kernel_size": (1, 3)}
    data = make_square_images(60), make_square_images(9, seed=1)
    best_run = tune(data, tmp_path, trials=3, space=space, max_parameters=300, **ONE_EPOCH_SETTINGS)
    assert [(row["status"], row["width"]) for row in read_csv(tmp_path / "trials.csv")] == [("completed", "1.0")] * 3
    assert best_run.record["data"]["split"] == {"train": 60, "test": 9}
    with pytest.raises(NINError, match="Cannot search epochs"):
        NINHyperModel(make_square_images(9), space={"epochs": [2, 8]})


@pytest.mark.slow
def test_tune_records_worker_trials_in_distributed_search(image_directory, tmp_path):
    options = {
        **ONE_EPOCH_SETTINGS,
        "space": {"learning_rate": [0.1, 1e30], "cutout": [0.0], "shift": [0.0], "dropout": [0.0]},
    }
    options |= {"width": 1.0, "kernel_size": 3, "optimizer": "sgd", "model": "nin"}
    script = f"import nin_keras; nin_keras.tune({str(image_directory)!r}, {str(tmp_path)!r}, trials=3, **{options})"
    environment = {**os.environ, "KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(find_free_port())}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env={**environment, "KERASTUNER_TUNER_ID": name})
        for name in ("chief", "tuner0")
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    completed_row, failed_row = read_csv(tmp_path / "trials.csv")
    assert (completed_row["status"], failed_row["status"]) == ("completed", "failed")
    assert "non-finite" in failed_row["message"]
    assert (tmp_path / "best" / "model.keras").is_file()


def test_tune_rejects_locked_output_directory(image_directory, tmp_path):
    with lock_directory(tmp_path), pytest.raises(NINError, match="Another job is writing"):
        tune(image_directory, tmp_path, **ONE_EPOCH_SETTINGS)


@pytest.mark.parametrize("name", ["lr", "epochs", "batch_size", "lrn"])
def test_hypermodel_rejects_inapplicable_tuner_hyperparameter(name, tmp_path):
    hyperparameters = keras_tuner.HyperParameters()
    hyperparameters.Choice(name, [1, 2])
    with pytest.raises(NINError, match=f"'{name}'"):
        hypermodel = NINHyperModel(make_square_images(30), **ONE_EPOCH_SETTINGS)
        keras_tuner.RandomSearch(hypermodel, "val_accuracy", hyperparameters=hyperparameters, directory=tmp_path)


@pytest.mark.parametrize("max_epochs", [1, 2, 8, 20, 81])
def test_plan_rounds_uses_every_trial_and_ends_each_bracket_at_max_epochs(max_epochs):
    for trial_count in (1, 3, 4, 10, 13, 100, 1000):
        rounds = plan_rounds(max_epochs, trial_count)
        assert sum(planned_round.trial_count for planned_round in rounds) == trial_count
        for current_round, next_round in zip(rounds, [*rounds[1:], None], strict=True):
            if next_round and next_round.is_promotion:
                assert 1 <= next_round.trial_count < current_round.trial_count
                assert next_round.epochs > current_round.epochs
            else:
                assert current_round.epochs == max_epochs


def test_plan_rounds_matches_hyperband_paper():
    rounds = plan_rounds(81)  # the first bracket of Table 1 in Li et al.
    assert [planned_round[:2] for planned_round in rounds[:5]] == [(81, 1), (27, 3), (9, 9), (3, 27), (1, 81)]
    assert plan_rounds(20, 10) == [(8, 7, False), (2, 20, True)]


def test_hyperband_promotes_top_trials_extends_search_and_selects_best_at_max_epochs(
    image_directory, tmp_path, monkeypatch
):
    def compute_fake_metrics(hypermodel, hp, *_):
        epochs = hp.values["tuner/epochs"]
        return {"val_accuracy": hp.values["learning_rate"] / epochs, "epochs": epochs, "seconds": 0}

    hypermodel = NINHyperModel(image_directory, epochs=20, **SMALL_MODEL_SETTINGS)
    monkeypatch.setattr(NINHyperModel, "run_trial", compute_fake_metrics)
    for trial_count in (10, 14):
        tuner = NINTuner(hypermodel, "hyperband", trial_count, tmp_path, verbose=False)
        tuner.search(verbose=0)
    trials = sorted(tuner.oracle.trials.values(), key=lambda trial: int(trial.trial_id))
    rows = [tuner.build_trial_row(trial) for trial in trials]
    assert [row["epochs"] for row in rows] == [7] * 8 + [20] * 2 + [7] * 3 + [20]
    learning_rates = [row["learning_rate"] for row in rows]
    assert learning_rates[8:10] == sorted(learning_rates[:8], reverse=True)[:2]
    assert learning_rates[13] == max(learning_rates[10:13])
    best_hyperparameters = tuner.select_best_hyperparameters()
    assert (best_hyperparameters["learning_rate"], best_hyperparameters["tuner/epochs"]) == (max(learning_rates), 20)


@pytest.mark.parametrize("failing_file_name", ["latest.npz", "oracle.json"])
@pytest.mark.slow
def test_tune_stops_and_resumes_after_full_disk(image_directory, tmp_path, monkeypatch, failing_file_name):
    original_replace = Path.replace

    def replace_or_raise(source, target):
        if target.name == failing_file_name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises((NINError, OSError), match="No space left"):
        patch.setattr(Path, "replace", replace_or_raise)
        tune(image_directory, tmp_path, trials=2, **ONE_EPOCH_SETTINGS)
    assert tune(image_directory, tmp_path, trials=2, **ONE_EPOCH_SETTINGS).finished
    assert [row["status"] for row in read_csv(tmp_path / "trials.csv")] == ["completed"] * 2


def test_worker_uses_hyperband_max_epochs(tmp_path):
    tuner = keras_tuner.Hyperband(
        NINHyperModel(make_square_images(30), pretrain_epochs=0, **SMALL_MODEL_SETTINGS),
        "val_accuracy",
        3,
        directory=tmp_path,
    )
    trial = tuner.oracle.create_trial("tuner0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
        patch.setenv("KERASTUNER_ORACLE_PORT", str(find_free_port()))
        patch.setenv("KERASTUNER_TUNER_ID", "tuner0")
        tuner.oracle = OracleClient(tuner.oracle)
    tuner.run_trial(trial)
    (run_directory,) = tmp_path.glob("*/runs/*")
    assert Run.open(run_directory).settings.epochs == 3


def test_stock_search_takes_data_and_later_tuner_loads_best_model(tmp_path):
    def create_tuner(trial_count=1):
        hypermodel = NINHyperModel(pretrain_epochs=0.0, learning_rate=0.1, **SMALL_MODEL_SETTINGS)
        return keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=trial_count, directory=tmp_path, seed=1)

    (x, y), (x_val, y_val) = make_square_images(60), make_square_images(30, seed=1)
    tuner = create_tuner()
    tuner.search(x, y, epochs=2, validation_data=(x_val, y_val), verbose=0)
    (trial,), (model,) = tuner.oracle.get_best_trials(), create_tuner().get_best_models()
    assert model.evaluate(x_val, y_val, verbose=0)[1] == pytest.approx(trial.score)
    expected = tuner.get_best_models()[0].predict_on_batch(x_val)
    np.testing.assert_allclose(model.predict_on_batch(x_val), expected)
    with pytest.raises(ValueError, match="other data"):
        create_tuner(2).search(x[1:], y[1:], validation_split=0.2, verbose=0)
    with pytest.raises(ValueError, match="0-1"):
        create_tuner(2).search(x / 255, y, validation_split=0.2, verbose=0)
