"""The C++ namespaces that belong to torch, and how they start a mangled name."""

from __future__ import annotations

from collections.abc import Iterable

TORCH_NAMESPACES = ("at", "c10", "c10d", "torch", "caffe2", "pybind11")


def mangled_prefix(namespaces: Iterable[str]) -> str:
    """A regular expression for the start of any symbol in one of these top-level namespaces.

    That covers vtables, type information, guard variables and the statics of functions.
    """
    names = "|".join(f"{len(name)}{name}" for name in namespaces)
    return rf"_Z(?:GV|T[VHWIST])?Z*N[KRO]*(?:{names})"
