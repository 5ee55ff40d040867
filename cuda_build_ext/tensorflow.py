"""Compile and load TensorFlow ops at run time."""

from ._jit.tensorflow import get_plugin

__all__ = ["get_plugin"]
