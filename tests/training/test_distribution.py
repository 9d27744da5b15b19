import os
import subprocess
import sys
import time

import numpy as np
import pytest

from nin_keras.training import devices
from tests.helpers import ROOT, TWO_BLOCKS, are_weights_equal, find_free_port, read_csv, run_python

SETTINGS = {"blocks": TWO_BLOCKS, "batch_size": 32, "precision": "float32", "report": False}
ONE_AND_TWO_DEVICES_SCRIPT = """
import contextlib, sys, keras, numpy, nin_keras
from tests.training.test_hard_example_mining import check_recorded_losses
if keras.backend.backend() == "jax":
    import jax
    one_device_scope = keras.distribution.DataParallel(devices=jax.devices()[:1]).scope()
    two_device_scope = keras.distribution.DataParallel().scope()
else:
    import tensorflow as tf
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    one_device_scope = contextlib.nullcontext()
    two_device_scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
with one_device_scope:
    nin_keras.train(sys.argv[1], "one", **{settings})
with two_device_scope:
    print(nin_keras.train(sys.argv[1], "two", **{settings}).record["device"])
    model = nin_keras.build_mpnin((16, 16, 3), 3, blocks={blocks})
    model.compile(nin_keras.ConvMuon(), "sparse_categorical_crossentropy")
    x, y = numpy.random.default_rng(0).integers(0, 256, (32, 16, 16, 3)), numpy.arange(32) % 3
    model.fit(x, y, callbacks=[callback := nin_keras.StagewisePretraining(x, y)], verbose=0)
    print(*callback.histories)
    check_recorded_losses()
    assert numpy.allclose(nin_keras.load(model).predict(x[:6]), model(x[:6]), atol=1e-5)
"""


def read_checkpoint_variables(run_directory):
    with np.load(run_directory / "checkpoints/latest.npz") as arrays:
        return [arrays[name] for name in arrays if name.startswith("model")]


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
@pytest.mark.slow
def test_train_computes_same_updates_on_one_and_two_devices(image_directory, tmp_path, backend):
    settings = {**SETTINGS, "epochs": 1, "pretrain_epochs": 0.3, "shift": 0.0}
    script = ONE_AND_TWO_DEVICES_SCRIPT.format(settings=settings, blocks=TWO_BLOCKS)
    stdout = run_python(
        "-c",
        script,
        image_directory,
        cwd=tmp_path,
        KERAS_BACKEND=backend,
        JAX_NUM_CPU_DEVICES="2",
        PYTHONPATH=str(ROOT),
    ).stdout
    assert "2 replicas" in stdout and "block_1 block_2" in stdout
    run_directories = tmp_path / "one", tmp_path / "two"
    for one_device_value, two_device_value in zip(*map(read_checkpoint_variables, run_directories), strict=True):
        np.testing.assert_allclose(one_device_value, two_device_value, atol=2e-3)
    one_device_loss, two_device_loss = (
        float(read_csv(directory / "history.csv")[-1]["val_loss"]) for directory in run_directories
    )
    assert one_device_loss == pytest.approx(two_device_loss, rel=1e-3)


WORKER_SCRIPT = """
import os, signal, sys, keras, numpy, nin_keras
from nin_keras.training.devices import join_cluster
data, output_directory, port, process_id, kill_epoch = sys.argv[1:]
join_cluster(f"127.0.0.1:{{port}}", 2, int(process_id))
class WorkerCallback(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if process_id == "1" and epoch == int(kill_epoch):
            os.kill(os.getpid(), signal.SIGKILL)
    def on_train_end(self, logs=None):
        numpy.savez(f"{{output_directory}}-{{process_id}}", *self.model.get_weights())
schedule = dict(epochs=3, pretrain_epochs=1, skip_easy=0.3)
nin_keras.train(data, output_directory, resume=True, callbacks=[WorkerCallback()], **schedule, **{settings})
"""


@pytest.mark.slow
def test_train_resumes_to_identical_weights_after_one_of_two_processes_is_killed(image_directory, tmp_path):
    def run_workers(output_directory, kill_epoch):
        command = [
            sys.executable,
            "-c",
            WORKER_SCRIPT.format(settings=SETTINGS),
            str(image_directory),
            output_directory,
            str(find_free_port()),
        ]
        environment = {**os.environ, "KERAS_BACKEND": "jax"}
        chief, worker = (
            subprocess.Popen([*command, process_id, kill_epoch], cwd=tmp_path, env=environment) for process_id in "01"
        )
        try:
            if worker.wait(300) == 0:
                return chief.wait(300)
            time.sleep(1)  # for the chief's checkpoint
            return worker.returncode
        finally:
            chief.kill(), worker.kill()

    def load_final_weights(name):
        return list(np.load(tmp_path / f"{name}.npz").values())

    assert run_workers("uninterrupted", "-1") == 0
    assert run_workers("interrupted", "1") == -9
    history = read_csv(tmp_path / "interrupted/history.csv")
    assert [row["stage"] for row in history] == ["block_1", "block_2", "fine-tune"]
    assert run_workers("interrupted", "-1") == 0
    assert are_weights_equal(load_final_weights("interrupted-0"), load_final_weights("interrupted-1"))
    assert are_weights_equal(load_final_weights("interrupted-0"), load_final_weights("uninterrupted-1"))
    assert (tmp_path / "interrupted/model.keras").is_file()


TWO_ACCELERATORS_SCRIPT = """
import sys, keras, numpy, tensorflow as tf, nin_keras
from nin_keras.tasks import MULTICLASS
from nin_keras.training import devices
from nin_keras.training.optimizers import compile_for_logits
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
devices.list_accelerators = lambda: ["fake"] * 2
for width in (1, 2):
    print(nin_keras.train(sys.argv[1], str(width), width=width, **{settings}).record["device"])
with devices.use_all_devices():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, dtype="mixed_float16")])
    compile_for_logits(model, keras.optimizers.SGD(), MULTICLASS, 0.0, False)
    initial_kernel = model.get_weights()[0]
    model.fit(numpy.array([[0.01], [1e9]]), numpy.array([0, 1]), shuffle=False, verbose=0)
    print("skipped", (model.get_weights()[0] == initial_kernel).all(), model.optimizer.dynamic_scale.numpy())
"""


@pytest.mark.slow
def test_mirrored_strategy_trains_second_network_and_skips_step_when_one_replica_overflows(image_directory, tmp_path):
    script = TWO_ACCELERATORS_SCRIPT.format(settings={**SETTINGS, "epochs": 1, "pretrain_epochs": 0})
    stdout = run_python("-c", script, image_directory, cwd=tmp_path, KERAS_BACKEND="tensorflow").stdout
    assert stdout.count("2 replicas") == 2 and "skipped True 256.0" in stdout


@pytest.mark.parametrize(
    ("coordinator", "environment_address", "expected_address"),
    [("first:1234", None, None), ("first:1234", "eth:1234", "eth:1234"), ("localhost:1234", None, "localhost:1234")],
)
def test_join_cluster_chooses_bind_address_from_environment_or_local_coordinator(
    coordinator, environment_address, expected_address, monkeypatch
):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(devices, "_is_jax_backend", lambda: True)
    if environment_address:
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", environment_address)
    devices.join_cluster(coordinator, 2, 0)
    assert calls == [{"coordinator_bind_address": expected_address}]


SHARDED_AUGMENTATION_SCRIPT = """
import jax, numpy as np, nin_keras
layer = nin_keras.Augmentation(1 / 8, True, 0.25, 0.1, crop=0.3)
mesh = jax.sharding.Mesh(jax.devices(), "batch")
batch_sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
images = jax.device_put(np.zeros((8, 16, 16, 3), "float32"), batch_sharding)
layer(images)
state = [variable.value for variable in layer.non_trainable_variables]
step = jax.jit(lambda images: layer.stateless_call([], state, images, training=True)[0], out_shardings=batch_sharding)
print(step.lower(images).compile().as_text())
"""


@pytest.mark.slow
def test_augmentation_uses_no_collective_operation_on_sharded_batch():
    program = run_python("-c", SHARDED_AUGMENTATION_SCRIPT, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="2").stdout
    assert "gather(" in program
    assert not any(collective in program for collective in ("all-gather", "all-reduce", "all-to-all"))
