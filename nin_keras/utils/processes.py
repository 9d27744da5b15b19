"""Support for child processes: model converters, and workers that a server forks after loading a model."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nin_keras.errors import NINError


def build_converter_command(module_name: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run `module_name` with TensorFlow on the CPU, in full float32."""
    package_parent_directory = str(Path(__file__).parents[2])
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_parent_directory]))
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": python_path}
    # -P prevents a `random.py` or `onnx.py` in the working directory from being imported.
    return [sys.executable, "-P", "-m", module_name, *map(str, arguments)], environment


class PerProcess[Runtime]:
    """Holds a multithreaded runtime. A forked process does not inherit the threads, so it creates a new runtime."""

    def __init__(self, create_runtime: Callable[[], Runtime]) -> None:
        self._create_runtime = create_runtime
        self._runtime: Runtime | None = create_runtime()
        _PER_PROCESS_HOLDERS.add(self)

    def get_runtime(self) -> Runtime:
        if self._runtime is None:
            self._runtime = self._create_runtime()
        return self._runtime

    def abandon_runtime(self) -> None:
        """Leak the runtime, since its destructor would wait for the missing threads, even at exit."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._runtime))
        self._runtime = None


_PER_PROCESS_HOLDERS: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()


def _abandon_runtimes() -> None:
    for holder in _PER_PROCESS_HOLDERS:
        holder.abandon_runtime()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_abandon_runtimes)


@functools.cache
def _get_backend_process_id() -> int:
    """Return the ID of the process that first called this function. A forked process inherits the cached value."""
    return os.getpid()


def claim_backend() -> None:
    """Record that this process uses TensorFlow or JAX, or raise `NINError` if a parent did so before forking it.

    Call this before any computation. Both backends deadlock in a process that was forked after they started.
    """
    if _get_backend_process_id() != os.getpid():
        raise NINError(
            "This process was forked after its parent started TensorFlow or JAX, so neither can run in it. Load every "
            "model after the fork, or load an exported ONNX or TFLite file, which can be used across a fork."
        )
