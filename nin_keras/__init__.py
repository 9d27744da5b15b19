"""Network in Network and MPNIN for Keras 3.

The public names are listed in `__init__.pyi`. They are imported on first use, so that a command that does not need
Keras starts without importing it.
"""

import importlib

import lazy_loader

from nin_keras.utils.startup import call_after_keras_import, configure_backend

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _prepare_keras() -> None:
    """Register this package's classes for `keras.saving.load_model`, and keep convolutions on oneDNN's fast kernels."""
    for module_name in ("layers", "training.muon", "training.optimizers", "models.supervision"):
        importlib.import_module(f"nin_keras.{module_name}")
    importlib.import_module("nin_keras.layers.onednn").reroute_single_image_convolutions()


configure_backend()
call_after_keras_import(_prepare_keras)
