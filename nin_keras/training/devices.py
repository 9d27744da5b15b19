"""Detecting the available devices, choosing their fastest settings, and distributing training over them."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import keras

from nin_keras.errors import NINError
from nin_keras.layers.onednn import is_limited_to_avx2
from nin_keras.utils.files import open_cache_directory

UNLIMITED_MEMORY_BYTES = 1e15


def _is_jax_backend() -> bool:
    return keras.backend.backend() == "jax"


def list_accelerators() -> list[str]:
    """Return the name of each GPU or TPU."""
    if _is_jax_backend():
        import jax

        return [device.device_kind for device in jax.devices() if device.platform != "cpu"]
    return [details.get("device_name", "GPU") for details in _list_tensorflow_gpus()]


def _list_tensorflow_gpus() -> list[dict[str, Any]]:
    import tensorflow as tf

    return [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]


def get_fastest_precision() -> str:
    """Return the name of the fastest dtype policy that the first device supports."""
    if _is_jax_backend():
        import jax

        device = jax.devices()[0]
        if device.platform == "cpu":
            return "float32"
        compute_capability = float(getattr(device, "compute_capability", 8))  # a TPU has none, and supports bfloat16
    elif gpus := _list_tensorflow_gpus():
        compute_capability = gpus[0].get("compute_capability", (0, 0))[0]
    else:
        return "mixed_bfloat16" if _has_native_cpu_bfloat16() else "float32"
    if compute_capability >= 8:
        return "mixed_bfloat16"
    return "mixed_float16" if compute_capability >= 7 else "float32"


def _has_native_cpu_bfloat16() -> bool:
    cpu_info_path = Path("/proc/cpuinfo")
    is_onednn_enabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    has_instructions = cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()
    return is_onednn_enabled and has_instructions and not is_limited_to_avx2()


def should_use_xla() -> bool:
    """Return whether to compile steps with XLA, which is always the case on JAX.

    On TensorFlow, XLA is slower on a CPU, and cannot compile a step in which replicas exchange batch statistics.
    """
    return _is_jax_backend() or (bool(list_accelerators()) and count_replicas() == 1)


def use_all_devices() -> AbstractContextManager[Any]:
    """Return a scope that distributes training over all devices, unless a distribution scope is already active."""
    if _is_jax_backend():
        import jax

        if keras.distribution.distribution() is None and jax.device_count() > 1:
            # Each process already receives only its shard of each batch, so Keras must not shard the data again.
            return keras.distribution.DataParallel(auto_shard_dataset=False).scope()
    else:
        import tensorflow as tf

        if not tf.distribute.has_strategy() and len(list_accelerators()) > 1:
            return _get_mirrored_strategy().scope()
    return nullcontext()


@contextmanager
def use_one_device() -> Iterator[None]:
    """Suspend the Keras distribution on JAX.

    This does not affect `tf.distribute`, under which `predict_on_batch` returns the outputs once per replica.
    """
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)


@functools.cache
def _get_mirrored_strategy() -> Any:
    """Return the process's only `MirroredStrategy`.

    A second one would reuse the first one's collective keys, and fail on a network of another shape.
    """
    import tensorflow as tf

    return tf.distribute.MirroredStrategy()


def get_accelerator_memory() -> float:
    """Return the total bytes of all accelerators. TensorFlow does not report them, so they count as unlimited."""
    if not _is_jax_backend():
        return UNLIMITED_MEMORY_BYTES
    import jax

    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit", UNLIMITED_MEMORY_BYTES) * jax.device_count()


@contextmanager
def report_out_of_memory() -> Iterator[None]:
    """Convert either backend's out-of-memory error to a `NINError`."""
    try:
        yield
    except Exception as error:
        # JAX uses one exception type for all runtime errors, so only the message identifies this one.
        if type(error).__name__ != "ResourceExhaustedError" and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise NINError(
            "The device ran out of memory. Stop other programs that use it and resume, or start a run with a smaller "
            "--batch-size, --image-size or --width."
        ) from error


def count_replicas() -> int:
    """Return the number of devices that a batch is split over in the current scope."""
    if _is_jax_backend():
        distribution = keras.distribution.distribution()
        return distribution.device_mesh.devices.size if distribution else 1
    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync


def get_process_rank() -> tuple[int, int]:
    """Return the index of this process and the number of processes. The process with index 0 is the chief."""
    if _is_jax_backend():
        import jax

        return jax.process_index(), jax.process_count()
    return 0, 1


def is_chief() -> bool:
    return get_process_rank()[0] == 0


def check_checkpoints_match(completed_epochs: int) -> None:
    """Raise `NINError` if the processes restored checkpoints with different values of `completed_epochs`."""
    _, process_count = get_process_rank()
    if process_count > 1:
        from jax.experimental.multihost_utils import process_allgather

        if len(set(process_allgather(completed_epochs).tolist())) > 1:
            raise NINError("The processes restored different checkpoints. Set --out to a shared file system.")


def join_cluster(coordinator_address: str, process_count: int, process_id: int) -> None:
    """Join a multi-process JAX job whose coordinator listens at `coordinator_address`, in the form `host:port`."""
    if not _is_jax_backend():
        raise NINError("Training on several machines requires JAX. Install the `jax` extra and set KERAS_BACKEND=jax.")
    import jax

    # The coordinator listens on every interface, unless JAX_COORDINATOR_BIND_ADDRESS is set. Binding to the host name
    # would not work, since Debian maps it to loopback. A job whose processes are all local binds to loopback only.
    is_local = coordinator_address.startswith(("localhost:", "127.", "[::1]:"))
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator_address if is_local else None)
    jax.distributed.initialize(coordinator_address, process_count, process_id, coordinator_bind_address=bind_address)


def enable_compilation_cache() -> None:
    """Cache JAX's compiled steps between runs, unless the user has already set a cache directory."""
    if _is_jax_backend():
        import jax

        if not jax.config.jax_compilation_cache_dir:
            with suppress(NINError), open_cache_directory("jax") as cache_directory:  # the cache is optional
                jax.config.update("jax_compilation_cache_dir", str(cache_directory))


def describe_device(precision: str) -> str:
    """Return a one-line summary of the hardware, the backend, `precision`, and any use of XLA or replicas."""
    accelerator_names = list_accelerators()
    if accelerator_names:
        hardware = f"{len(accelerator_names)} × {accelerator_names[0]}"
    else:
        hardware = f"CPU, {os.cpu_count()} cores"
    details = [keras.backend.backend(), precision]
    if should_use_xla():
        details.append("XLA")
    if (replica_count := count_replicas()) > 1:
        details.append(f"{replica_count} replicas")
    return f"{hardware} ({', '.join(details)})"
