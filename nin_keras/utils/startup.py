"""Setup that must run before or during the first import of Keras."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any


def configure_backend() -> None:
    """Set defaults for the environment variables that libraries read on import. Existing values are kept."""
    # oneDNN trains convolutions faster on every x86 processor, but TensorFlow enables it only for some.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if "keras" not in sys.modules and importlib.util.find_spec("tensorflow") is None:
        os.environ.setdefault("KERAS_BACKEND", "jax")


def call_after_keras_import(callback: Callable[[], None]) -> None:
    """Call `callback` now if Keras is imported, and otherwise after its first import.

    In the second case, the call is deferred until no `nin_keras` module is partially imported.
    """
    if "keras" in sys.modules:
        callback()
        return
    modules_in_progress: list[str] = []

    class ImportHook:
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            is_tracked = name == "keras" or name.startswith("nin_keras.")
            spec: Any = PathFinder.find_spec(name, path) if is_tracked else None
            if spec and spec.loader:
                spec.loader.exec_module = functools.partial(self.execute_module, spec.loader.exec_module)
            return spec

        def execute_module(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
            modules_in_progress.append(module.__name__)
            try:
                exec_module(module)
            finally:
                modules_in_progress.remove(module.__name__)
            if sys.modules.get("keras") and not modules_in_progress and self in sys.meta_path:
                sys.meta_path.remove(self)
                callback()

    sys.meta_path.insert(0, ImportHook())


def import_keras_quietly() -> None:
    """Import Keras with standard error redirected, since part of TensorFlow's startup log ignores the log level."""
    if "keras" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    original_stderr = os.dup(2)
    with open(os.devnull, "w") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 2)
        try:
            import keras

            if keras.backend.backend() == "tensorflow":
                import tensorflow as tf

                tf.config.list_physical_devices()
                tf.get_logger().setLevel("ERROR")
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
