"""The layers of torch's headers that many sources include and never run.

These are guesses, which are checked: a wrong one costs a second compile and nothing else.
"""

from __future__ import annotations

import bisect
import enum
import functools
import re

from .declaration import Kind
from .references import References
from .symbol_table import SymbolTable


class Layer(enum.Enum):
    """Each has the pattern of its headers' paths. The first that matches counts."""

    KERNELS = r"\.cuh\"|/ATen/(?:native|cuda)/"  # only these launch any, also through Thrust
    PYTHON = r"/pybind11/|/torch/csrc/(?:utils/(?!variadic|python_stub)|Exceptions)"
    FRONT_END = (
        r"/torch/csrc/(?:jit|dynamo|profiler|distributed|autograd(?!/(?:generated|variable|edge|forward_grad)\b)"
        r"|api/include/torch/(?:nn|optim|data|serialize|ordered_dict))\b"
    )
    DISPATCHER = (
        r"/ATen/core/(?:ivalue|\w*type(?:_base|_factory|_ptr)?\.h|\w*function|alias_info|List|Dict"
        r"|boxing/|dispatch/|op_registration/|stack|blob|qualified_name|operator_name)"
        r"|/ATen/(?:record_function|ThreadLocalState)|/torch/(?:library|custom_class)"
    )
    TENSORS = ""


_LINE_MARKER = re.compile(r'\n# \d+ ("[^\n]*")')


class Layers:
    """The layer at each offset of a translation unit."""

    def __init__(self, unit: str) -> None:
        self._offsets, self._layers = [0], [Layer.TENSORS]
        for marker in _LINE_MARKER.finditer(unit):
            if (layer := _layer_of(marker[1])) is not self._layers[-1]:
                self._offsets.append(marker.start())
                self._layers.append(layer)

    def at(self, offset: int) -> Layer:
        return self._layers[bisect.bisect(self._offsets, offset) - 1]

    def used_by(self, user: References, table: SymbolTable) -> set[Layer]:
        """The layers that hold something which the user's code names, and those beneath them."""
        used = {Layer.TENSORS, Layer.KERNELS}
        visible = table.visible_from({"", *user.namespaces()[0]})
        for chain in user.chains():
            for entity in table.resolve(chain, visible):
                classes = [d for d in entity.declarations if d.is_class and d.is_definition]
                first = (classes or entity.declarations)[0]
                if first.kind is not Kind.ALIAS or not first.aliased.endswith("Tensor"):
                    used.add(self.at(first.end - 1))
        return used | {Layer.DISPATCHER} if Layer.FRONT_END in used else used


@functools.cache
def _layer_of(path: str) -> Layer:
    return next(layer for layer in Layer if re.search(layer.value, path))
