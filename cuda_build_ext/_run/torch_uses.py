"""Read a setup.py, to tell whether it needs torch itself or only what `torch_stand_in.py` has."""

from __future__ import annotations

import ast
from importlib.machinery import PathFinder
from pathlib import Path

# What a setup.py may use without the real torch. `run` replaces the last four in any case.
KNOWN_NAMES = (
    "torch.__version__",
    "torch.version.cuda",
    "torch.version.hip",
    "torch.cuda.is_available",
    "torch.utils.cpp_extension.BuildExtension",
    "torch.utils.cpp_extension.CppExtension",
    "torch.utils.cpp_extension.CUDAExtension",
    "torch.utils.cpp_extension.CUDA_HOME",
)
KNOWN_MODULES = ("torch", "torch.version", "torch.cuda", "torch.utils", "torch.utils.cpp_extension")


def needs_real_torch(script: Path) -> bool:
    """Return whether running this setup.py may take more of torch than the known names."""
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return True
    imports = _imports(tree)
    if any(_is_in_project(path, script.parent) for _, _, path in imports):
        return True  # the project's own modules may import torch, or patch it
    bound: dict[str, str] = {}
    for name, meaning, path in imports:
        if path.partition(".")[0] != "torch":
            continue
        if path not in (*KNOWN_MODULES, *KNOWN_NAMES) or bound.setdefault(name, meaning) != meaning:
            return True
    if not bound:
        return False
    nodes = list(ast.walk(tree))
    attributes = {node.value: node for node in nodes if isinstance(node, ast.Attribute)}
    # A subclass may call private methods of torch's builder, and `sys.modules` would lack torch.
    if any(_is_private(node.attr) or node.attr == "modules" for node in attributes.values()):
        return True
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id in bound)
    return not all(_reads_a_known_name(use, bound[use.id], attributes) for use in uses)


def _imports(tree: ast.AST) -> list[tuple[str, str, str]]:
    """List each imported name, the dotted path that it stands for, and the path imported."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                meaning = alias.name if alias.asname else alias.name.partition(".")[0]
                imports.append((alias.asname or meaning, meaning, alias.name))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                path = f"{node.module}.{alias.name}"
                imports.append((alias.asname or alias.name, path, path))
    return imports


def _is_in_project(path: str, directory: Path) -> bool:
    return PathFinder.find_spec(path.partition(".")[0], [str(directory)]) is not None


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def _reads_a_known_name(
    use: ast.Name, path: str, attributes: dict[ast.expr, ast.Attribute]
) -> bool:
    """Follow a name through its attributes. `attributes` maps each `a` to its `a.b`."""
    node: ast.expr = use
    while path not in KNOWN_NAMES:
        attribute = attributes.get(node)
        if attribute is None or not isinstance(attribute.ctx, ast.Load):
            return False
        node, path = attribute, f"{path}.{attribute.attr}"
    return True
