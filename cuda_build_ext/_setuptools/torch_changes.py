"""Find what a project has changed in `torch.utils.cpp_extension`, and in torch's variables.

The rule is that a function that isn't torch's own is a patch, and so is a constant that doesn't
have torch's value. A project may patch the module before it imports this package, so the module's
source file is what says which names torch defines. After any patch, torch's builder runs the build,
and its compiler calls come back to us.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from .. import _patches
from .._build.context import BuildContext
from .._build.other_builder import torch_original
from .._environment import initial_environment
from .._toolchain.locations import NVCC, find_executables, is_compiler_cache

MODULE = "torch.utils.cpp_extension"
# A project calls these names itself, so its replacement runs whichever builder compiles.
_ENTRY_POINTS = ("CppExtension", "CUDAExtension", "load", "load_inline")
# Every build reads COMMON_NVCC_FLAGS from the module. The other names here hold torch's own
# state, or serve the platforms where torch's builder compiles anyway.
_NOT_COMPARED = re.compile(
    r"COMMON_NVCC_FLAGS|__.*|_BUILD_EXTENSION.*|(?!IS_).*(?i:msvc|hip|rocm|sycl|vcvars|windows).*"
)
_DIRECTORIES = ("CUDA_HOME", "CUDNN_HOME")
_PLAIN_DATA = (str, int, list, tuple, dict, set, type(None))
_UNUSED_VARIABLES = {
    "TORCH_DONT_CHECK_COMPILER_ABI": "-allow-unsupported-compiler lifts nvcc's limit",
    "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "headers are always tracked",
}
set_by_run: dict[str, object] = {}  # the values that `cuda-build-ext run` itself gave the module


@dataclass
class TorchChanges:
    """A project's changes to torch's module, sorted by what a build does about them."""

    patches: list[str] = field(default_factory=list)  # only torch's own code can carry these out
    variables: dict[str, str] = field(default_factory=dict)  # exporting these has the same effect


def find_changes() -> TorchChanges:
    """Return the changes to torch's module. There are none if nothing has imported it."""
    changes = TorchChanges()
    module = sys.modules.get(MODULE)
    if module is None:
        return changes
    try:
        definitions = _definitions_in(module)
    except OSError:  # without the module's source, any of its names may have been patched
        return TorchChanges(patches=["*"])
    for name in sorted(_changed_names(module, definitions)):
        value = getattr(module, name, None)
        if name not in _DIRECTORIES:
            changes.patches.append(name)
        elif value and (name == "CUDNN_HOME" or _has_nvcc(value)):
            changes.variables[name] = os.fspath(value)
    return changes


def _has_nvcc(directory: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(directory, "bin", NVCC))


def report_unused_variables(context: BuildContext) -> None:
    """Tell the user of torch's variables that have no effect on our own builds."""
    for name, why in _UNUSED_VARIABLES.items():
        if context.environment.get(name) not in (None, "0"):
            context.reporter.notice(f"{name} has no effect here: {why}")
    module = sys.modules.get(MODULE)
    home = getattr(module, "CUDA_HOME", None)
    if module and home and not _has_nvcc(home):
        if not _is_original_directory("CUDA_HOME", home, module):
            why = "it has no bin/nvcc"
            context.reporter.warn(
                f"the project's change to {MODULE}.CUDA_HOME has no effect: {why}"
            )


def with_nvcc_launcher(context: BuildContext) -> BuildContext:
    """Make the `ccache` of `PYTORCH_NVCC="ccache nvcc"` the launcher, unless one is set."""
    command = context.environment.arguments("PYTORCH_NVCC")
    if len(command) == 2 and is_compiler_cache(command[0]) and context.settings.launcher is None:
        return replace(context, settings=replace(context.settings, launcher=command[0]))
    return context


def names_another_nvcc(context: BuildContext) -> bool:
    """Return whether `PYTORCH_NVCC` runs anything but the chosen nvcc, perhaps behind a cache."""
    command = context.environment.arguments("PYTORCH_NVCC")
    if len(command) == 2 and is_compiler_cache(command[0]):
        command = command[1:]
    if len(command) != 1:
        return bool(command)
    found = find_executables(command[0], context.environment)
    return not (found and os.path.samefile(found[0], context.toolkit.nvcc))


@functools.cache
def _definitions_in(module: ModuleType) -> dict[str, ast.AST]:
    """Map each top-level name in the module's source to its definition, value or import."""
    definitions: dict[str, ast.AST] = {}
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            definitions[statement.name] = statement
        elif isinstance(statement, ast.Import):
            for alias in statement.names:
                definitions[alias.asname or alias.name.partition(".")[0]] = alias
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and statement.value:
                definitions[target.id] = statement.value
    return definitions


def _changed_names(module: ModuleType, definitions: Mapping[str, ast.AST]) -> Iterator[str]:
    """Yield the names whose values are not the ones that torch's source gives them."""
    for name, definition in definitions.items():
        if name in _ENTRY_POINTS or _NOT_COMPARED.fullmatch(name):
            continue
        value = vars(module).get(name)
        if name in _DIRECTORIES:
            if not _is_original_directory(name, value, module):
                yield name
        elif name in set_by_run:
            if value is not set_by_run[name]:
                yield name
        elif isinstance(definition, ast.FunctionDef):
            if not _is_original_function(value, definition, module):
                yield name
        elif isinstance(definition, ast.alias):
            if value is not sys.modules.get(definition.name if definition.asname else name):
                yield name
        elif isinstance(definition, ast.expr):
            if not _is_original_constant(value, definition, module):
                yield name
        elif isinstance(definition, ast.ClassDef) and name == "BuildExtension":
            for method in _changed_methods(torch_original(name), definition, module):
                yield f"{name}.{method}"


def _changed_methods(cls: type, definition: ast.ClassDef, module: ModuleType) -> Iterator[str]:
    """Yield the names of the methods that were replaced in torch's class, or added to it."""
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    for name, method in methods.items():
        if not _is_original_function(vars(cls).get(name), method, module):
            yield name
    for name, value in vars(cls).items():
        if name not in methods and callable(value) and not name.startswith("__"):
            yield name


def _is_original_function(value: object, definition: ast.FunctionDef, module: ModuleType) -> bool:
    """Return whether a value is the function that torch's file defines at that place.

    Only the code object can tell, because `functools.wraps` copies a function's name and module.
    """
    for _ in definition.decorator_list:
        value = getattr(value, "__wrapped__", value)
    if not isinstance(value, FunctionType):
        return False
    decorators = definition.decorator_list
    first_line = decorators[0].lineno if decorators else definition.lineno
    code = value.__code__
    return code.co_filename == module.__file__ and code.co_firstlineno == first_line


def _is_original_constant(value: object, expression: ast.expr, module: ModuleType) -> bool:
    """Return whether a constant still has the value of the expression that defines it."""
    code = compile(ast.Expression(expression), MODULE, "eval")
    try:
        original = eval(code, dict(vars(module)))
    except Exception:  # a patch has broken a name that the expression uses
        return False
    return not isinstance(original, _PLAIN_DATA) or value == original


def _is_original_directory(name: str, value: object, module: ModuleType) -> bool:
    """Return whether `CUDA_HOME` or `CUDNN_HOME` still has the value that it got on import."""
    if name in set_by_run:
        return value == set_by_run[name]
    if not value or value == _first_guess(name, module):
        return True
    # setup.py may have changed the variables after it imported the module.
    initial = initial_environment()
    if initial is None:
        return False
    with _patches.temporary_environment(initial.variables):
        return value == _guess(name, module)


@functools.cache
def _first_guess(name: str, module: ModuleType) -> object:
    """Return torch's guess as it was on the first call, since variables may change later."""
    return _guess(name, module)


def _guess(name: str, module: Any) -> object:
    """Return the value that torch would give `CUDA_HOME` or `CUDNN_HOME` if it was imported now."""
    if name == "CUDNN_HOME":
        return os.environ.get("CUDNN_HOME") or os.environ.get("CUDNN_PATH")
    # torch warns if there is no GPU. New releases log the warning, and old ones print it.
    with _patches.silenced_logger(MODULE), contextlib.redirect_stderr(io.StringIO()):
        return module._find_cuda_home()
