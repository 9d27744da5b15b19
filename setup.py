"""Reject a Python version that the dependencies do not support. pyproject.toml and setup.cfg configure the build."""

import sys

from setuptools import setup

if sys.version_info >= (3, 15):
    sys.exit(
        f"nin_keras needs Python 3.13 or 3.14, because TensorFlow, LiteRT and ONNX Runtime have no build for Python "
        f"{sys.version_info.major}.{sys.version_info.minor}. Install it in an environment from "
        "`python3.14 -m venv .venv`, or run `make install` in a clone, which finds or downloads Python 3.14."
    )

setup()
