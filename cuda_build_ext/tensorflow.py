"""Compile and load TensorFlow ops at run time."""

from .fronts.jit.tensorflow_order import get_plugin

__all__ = ["get_plugin"]
