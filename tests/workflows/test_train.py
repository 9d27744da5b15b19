import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from nin_keras import NINError, Run, TrainingError, build_mpnin, evaluate, load, train
from nin_keras.config.settings import normalize_overrides
from nin_keras.data.sources import build_manifest
from nin_keras.models.graph import iterate_sublayers
from nin_keras.models.transfer import load_network, replace_head
from nin_keras.training import devices, memory_estimation, phases
from nin_keras.training.optimizers import SharedLossScale
from nin_keras.workflows.plan import create_plan
from nin_keras.workflows.run_directory import choose_run_directory
from tests.helpers import (
    CLASS_NAMES,
    FAST_SETTINGS,
    TWO_BLOCKS,
    are_weights_equal,
    load_weights,
    make_square_images,
    read_csv,
    write_image_directory,
)


@pytest.mark.core
def test_train_writes_record_history_and_float32_model(run):
    record = json.loads((run.path / "run.json").read_text())
    assert record["class_names"] == CLASS_NAMES and record["data"]["split"] == {"train": 96, "validation": 24}
    assert record["scores"]["validation"]["accuracy"] > 0.9 and record["versions"]["keras"] == keras.__version__
    assert [row["stage"] for row in read_csv(run.path / "history.csv")] == ["block_1", "block_2", *["fine-tune"] * 8]
    layers = list(iterate_sublayers(load_network(run)))
    assert {layer.compute_dtype for layer in layers} == {"float32"}
    assert not any("augmentation" in layer.name or "temporary" in layer.name for layer in layers)


@pytest.mark.core
def test_training_and_inference_modes_agree_for_forty_images_per_class(run):
    model, (x, y) = load_network(run), make_square_images(120)
    inference_outputs, training_outputs = np.array(model(x)), np.array(model(x, training=True))
    assert (inference_outputs.argmax(axis=1) == y).mean() > 0.95
    assert np.abs(inference_outputs - training_outputs).mean() < 0.03


def test_train_rejects_non_empty_output_directory(run, image_directory, tmp_path):
    with pytest.raises(NINError, match="already holds a run"):
        train(image_directory, run.path)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(NINError, match="not an empty directory"):
        train(image_directory, tmp_path, resume=True)


@pytest.mark.core
@pytest.mark.slow
def test_resume_gives_same_weights_after_interruption_in_each_phase(image_directory, tmp_path, monkeypatch):
    settings = {**FAST_SETTINGS, "pretrain_epochs": 2, "dropout": 0.2, "flip": True, "cutout": 0.2, "report": False}
    uninterrupted_run = train(image_directory, tmp_path / "uninterrupted", **settings)
    errors_by_call_number = {2: KeyboardInterrupt(), 4: OSError(28, "No space left"), 8: KeyboardInterrupt()}
    original_savez, saved_paths = np.savez, []

    def save_or_raise(path, **arrays):
        saved_paths.append(path)
        if len(saved_paths) in errors_by_call_number:
            path.write_bytes(b"half a file")
            raise errors_by_call_number[len(saved_paths)]
        original_savez(path, **arrays)

    monkeypatch.setattr(np, "savez", save_or_raise)
    for error in errors_by_call_number.values():
        with pytest.raises(type(error)):
            train(image_directory, tmp_path / "interrupted", resume=True, **settings)
    with pytest.raises(NINError, match="has not finished"):
        load(tmp_path / "interrupted")
    resumed_run = train(out=tmp_path / "interrupted", resume=True, report=False, verbose=False)
    epoch_count, failure_count, ood_file_count = 6, 3, 1
    assert len(saved_paths) == epoch_count + failure_count + ood_file_count
    assert are_weights_equal(load_weights(resumed_run), load_weights(uninterrupted_run))
    assert [path.name for path in (resumed_run.path / "checkpoints").iterdir()] == ["latest.npz"]


def test_resume_reports_changed_settings_and_data(run, image_directory, tmp_path):
    with pytest.raises(NINError, match="epochs was 8, now 9"):
        train(image_directory, run.path, resume=True, epochs=9)
    moved_directory = shutil.copytree(image_directory, tmp_path / "moved")
    assert train(moved_directory, run.path, resume=True, epochs=8, verbose=False).finished
    (moved_directory / "red" / "2.png").unlink()
    with pytest.raises(NINError, match=r"data has changed.*image counts"):
        train(moved_directory, run.path, resume=True)


def test_init_transfers_weights_and_skips_pretraining_for_different_classes(run, tmp_path):
    x, y = make_square_images(30, 24, seed=5)
    data_directory = write_image_directory(tmp_path / "images", x[y > 0], y[y > 0], ["", "lime", "red"])
    tuned_run = train(
        data_directory, tmp_path / "run", init=run, epochs=1, learning_rate=0.0, calibration_fraction=0, verbose=False
    )
    assert tuned_run.record["class_names"] == ["lime", "red"] and tuned_run.record["input_shape"] == [16, 16, 3]
    assert [row["stage"] for row in read_csv(tuned_run.path / "history.csv")] == ["fine-tune"]
    initial_weights, tuned_weights = load_weights(run), load_weights(tuned_run)
    np.testing.assert_allclose(tuned_weights[0], initial_weights[0], atol=1e-6)
    assert np.array_equal(tuned_weights[-2][..., 1], initial_weights[-2][..., 2])


@pytest.mark.slow
def test_init_accepts_rgb_input_and_resumes_after_grayscale_model_is_deleted(image_directory, tmp_path):
    grayscale_model = build_mpnin((16, 16, 1), 3, blocks=TWO_BLOCKS, class_names=CLASS_NAMES)
    model_path = tmp_path / "grayscale.keras"
    grayscale_model.save(model_path)
    x = make_square_images(3)[0][..., :1]
    rgb_model = replace_head(grayscale_model, CLASS_NAMES, (16, 16, 3))
    np.testing.assert_allclose(rgb_model(x.repeat(3, axis=-1)), grayscale_model(x), atol=1e-5)
    settings = {"init": model_path, "epochs": 2, "report": False, "verbose": False}
    train(image_directory, tmp_path / "run", until_epoch=1, **settings)
    model_path.unlink()
    assert train(image_directory, tmp_path / "run", resume=True, **settings).record["input_shape"] == [16, 16, 3]


def test_train_scales_loss_and_resumes_in_float16(image_directory, tmp_path):
    optimizer_types, initial_iterations = [], []

    class OptimizerRecorder(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            optimizer_types.append(type(self.model.optimizer))
            initial_iterations.append(int(self.model.optimizer.inner_optimizer.iterations.numpy()))

    settings = {**FAST_SETTINGS, "precision": "mixed_float16", "callbacks": [OptimizerRecorder()], "resume": True}
    for epoch in (1, 2):
        train(image_directory, tmp_path, until_epoch=epoch, **settings)
    assert optimizer_types == [SharedLossScale] * 2 and initial_iterations[0] == 0 < initial_iterations[1]


def test_train_raises_for_non_finite_loss_or_chance_accuracy(tmp_path):
    x, y = make_square_images(120)
    with pytest.raises(TrainingError, match="non-finite"):
        train((x, y), tmp_path / "a", **FAST_SETTINGS, model="nin", optimizer="sgd", learning_rate=1e30)
    settings = {**FAST_SETTINGS, "epochs": 60, "model": "nin", "kernel_stddev": 1e-9, "learning_rate": 0.0}
    with pytest.raises(TrainingError, match="stuck at chance"):
        train((x, y), tmp_path / "b", **settings)
    assert not list(tmp_path.glob("*/model.keras"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "dsn", "blocks": TWO_BLOCKS},
        {"model": "cnn", "width": 0.25, "head_dropconnect": 0.2, "whitening": "lcn"},
        {"model": "alexnet"},
        {"model": "maxout", "preset": "mnist", "image_size": 20, "epochs": 4},
        {"recipe": "paper", "blocks": [((32,), 5, "max"), ((32,), 3)], "image_size": 8, "epochs": 30},
        {"recipe": "best", "blocks": TWO_BLOCKS, "pretrain_epochs": 0},
    ],
    ids=lambda settings: settings.get("model") or settings["recipe"],
)
@pytest.mark.slow
def test_train_reaches_high_accuracy_for_each_network_and_recipe(image_directory, tmp_path, settings):
    run = train(image_directory, tmp_path / "run", **{"epochs": 8, "batch_size": 16, "verbose": False, **settings})
    assert run.accuracy > 0.8 and evaluate(run)["accuracy"] == run.accuracy


def test_preprocessing_is_fitted_on_training_images_only(tmp_path):
    (x, y), (x_test, y_test) = make_square_images(48), make_square_images(9, seed=1)
    run = train(((x, y), (255 - x_test, y_test)), tmp_path / "run", **FAST_SETTINGS, tensorboard=True)
    standardized = np.array(load_network(run).layers[1](x.astype("float32")))
    np.testing.assert_allclose(
        [standardized.mean((0, 1, 2)), standardized.std((0, 1, 2))], [[0] * 3, [1] * 3], atol=1e-3
    )
    assert list((run.path / "tensorboard" / phases.FINE_TUNING).rglob("events.*"))


def test_load_rejects_newer_format_version(run, tmp_path):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    (run_directory / "run.json").write_text(json.dumps({**run.record, "format_version": 99}))
    with pytest.raises(NINError, match="newer nin_keras"):
        load(run_directory)


def test_run_directory_has_single_writer_under_concurrency(image_directory, tmp_path, monkeypatch):
    def start_second_writer(epoch, logs):
        with pytest.raises(NINError, match="Another job is writing"):
            train(image_directory, tmp_path / "run", resume=True)

    callback = keras.callbacks.LambdaCallback(on_epoch_end=start_second_writer)
    assert train(image_directory, tmp_path / "run", callbacks=[callback], **FAST_SETTINGS)
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(choose_run_directory, [None] * 20, [image_directory] * 20))) == 20


def test_resume_rebuilds_missing_model_from_checkpoint(run, tmp_path):
    (shutil.copytree(run.path, tmp_path / "run") / "model.keras").unlink()
    with pytest.raises(NINError, match="Rebuild it"):
        load(tmp_path / "run")
    assert are_weights_equal(load_weights(train(out=tmp_path / "run", resume=True, verbose=False)), load_weights(run))


def test_validation_split_excludes_training_images_of_init(run, image_directory, tmp_path):
    tuned_run = train(image_directory, tmp_path / "run", init=run, validation_fraction=0.5, epochs=1, verbose=False)
    assert set(tuned_run.read_split_hashes()["validation"]) == set(run.read_split_hashes()["validation"])


def test_train_limits_batch_size_to_free_memory(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_estimation, "get_free_memory", lambda _: 1e6)
    settings = {**FAST_SETTINGS, "batch_size": None, "epochs": 1}
    assert 2 <= train(image_directory, tmp_path / "run", **settings).record["settings"]["batch_size"] < 16
    with pytest.raises(NINError, match=r"batches of 32 images.*needs about"):
        train(image_directory, tmp_path / "other", **{**settings, "batch_size": 32})


@pytest.mark.slow
def test_default_learning_rates_converge_for_thousand_classes(tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 200, (1000, 1, 4, 4, 3)).repeat(4, 2).repeat(4, 3)
    x = (patterns + rng.integers(0, 50, (1000, 5, 16, 16, 3))).reshape(-1, 16, 16, 3)
    assert train((x, np.arange(5000) // 5), tmp_path, report=False, verbose=False).accuracy > 0.95


def test_init_uses_default_for_setting_missing_from_record(run, image_directory, tmp_path):
    old_directory = shutil.copytree(run.path, tmp_path / "old")
    settings = {name: value for name, value in run.record["settings"].items() if name not in ("lrn", "cutout")}
    (old_directory / "run.json").write_text(json.dumps({**run.record, "settings": settings}))
    new_run = train(image_directory, tmp_path / "new", init=old_directory, epochs=1, report=False, verbose=False)
    assert new_run.settings.lrn is None


def test_init_reduces_learning_rate_and_inherits_augmentation(image_directory, tmp_path):
    initial_run = train(image_directory, tmp_path / "initial", **FAST_SETTINGS, flip=True, cutout=0.25, report=False)
    settings = create_plan(build_manifest(image_directory), normalize_overrides({"init": initial_run})).settings
    assert (settings.flip, settings.cutout, settings.learning_rate) == (True, 0.25, pytest.approx(0.01))


@pytest.mark.parametrize("has_label_digest", [True, False], ids=["format 3", "format 2"])
def test_resume_rejects_changed_table_labels(tmp_path, has_label_digest):
    def write_table(class_names):
        rows = [f"{index}.png,{class_names[index % 3]}\n" for index in range(30)]
        (tmp_path / "data/labels.csv").write_text("file,label\n" + "".join(rows))

    write_image_directory(tmp_path, *make_square_images(30), names=["data"] * 3)
    write_table(CLASS_NAMES)
    run = train(tmp_path / "data", tmp_path / "run", until_epoch=1, **FAST_SETTINGS)
    if not has_label_digest:
        run.record["format_version"] = 2
        for key in ("labels", "reader_options", "summary"):
            del run.record["data"][key]
        run.save()
    for class_names in (CLASS_NAMES[::-1], ["cyan", "lime", "rose"]):
        write_table(class_names)
        with pytest.raises(NINError, match="its data has changed"):
            train(tmp_path / "data", run.path, resume=True, verbose=False)


@pytest.mark.parametrize("precisions", [("mixed_float16", "float32"), ("mixed_bfloat16", "mixed_float16")])
def test_resume_adopts_precision_of_new_device_and_keeps_optimizer_state(
    image_directory, tmp_path, monkeypatch, capsys, precisions
):
    states = []

    class OptimizerRecorder(keras.callbacks.Callback):
        def record_state(self, logs=None):
            optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
            states.append([variable.numpy().copy() for variable in optimizer.variables])

        on_train_begin = on_train_end = record_state

    for epoch, precision in enumerate(precisions, start=1):
        monkeypatch.setattr(devices, "get_fastest_precision", lambda precision=precision: precision)
        options = {**FAST_SETTINGS, "verbose": True, "callbacks": [OptimizerRecorder()]}
        train(image_directory, tmp_path, resume=True, until_epoch=epoch, **options)
    assert are_weights_equal(states[1], states[2]) and "not be bit-identical" in capsys.readouterr().err
    assert Run.open(tmp_path).settings.precision == precisions[1] in Run.open(tmp_path).record["device"]


@pytest.mark.slow
def test_float16_fine_tuning_skips_no_step(tmp_path):
    step_counts = []

    class StepCounter(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            step_counts.append((int(self.model.optimizer.inner_optimizer.iterations.numpy()), self.params["steps"]))

    settings = {"backbone": "mobilenetv4", "image_size": 64, "precision": "mixed_float16", "batch_size": 4, "epochs": 1}
    images, labels = make_square_images(60, 64)
    train((images, labels[::-1] // 2), tmp_path, callbacks=[StepCounter()], report=False, verbose=False, **settings)
    assert step_counts == [(11, 11)]


@pytest.mark.core
def test_train_computes_in_full_precision_and_reports_out_of_memory(image_directory, tmp_path):
    def raise_out_of_memory(logs):
        if keras.backend.backend() == "jax":
            import jax

            assert jax.config.jax_default_matmul_precision == "highest"
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")
        import tensorflow as tf

        assert not tf.config.experimental.tensor_float_32_execution_enabled()
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    callback = keras.callbacks.LambdaCallback(on_train_begin=raise_out_of_memory)
    with pytest.raises(NINError, match=r"ran out of memory.*--batch-size"):
        train(image_directory, tmp_path, callbacks=[callback], **FAST_SETTINGS)
