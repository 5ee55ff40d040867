"""Wait for a process under `run` to import torch's builder. Until then, load nothing of ours."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class _AfterImport:
    """An import finder that calls a function with a module as soon as that has been imported."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # A loader that is a class, or a zip file's, serves other modules too, so it is left alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            loader: Any = spec.loader
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self.actions[name](module)

            loader.exec_module = exec_module
        return spec


class _Lender:
    """Finds this package and what it needs, for a Python that doesn't have them."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folders[name]]) if name in self.folders else None


def install(settings: str, folder: str) -> None:
    """Install every hook. `settings` is the JSON from `run`, and `folder` holds this file."""

    def lend() -> None:
        import json

        # This package goes first, so that the command uses the same release as `run`. Its
        # dependencies go last, so that they are lent only if missing.
        if not any(isinstance(finder, _Lender) for finder in sys.meta_path):
            folders = json.loads(settings)["packages"]
            sys.meta_path.insert(0, _Lender({"cuda_build_ext": folders["cuda_build_ext"]}))
            sys.meta_path.append(_Lender(folders))

    def take_over(module: ModuleType) -> None:
        lend()
        from cuda_build_ext._run import shims

        shims.install(module)

    actions: dict[str, Callable[[ModuleType], None]] = {
        "torch.utils": _hush_torchs_guess,
        "torch.utils.cpp_extension": take_over,
        "subprocess": lambda module: _follow_children(module, folder),
    }
    sys.meta_path.insert(0, _AfterImport(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])
    _import_torch_when_needed()
    _explain_errors(lend)


def _hush_torchs_guess(_: ModuleType) -> None:
    """Drop the message in which torch announces a `CUDA_HOME` that we are about to replace."""
    import logging

    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(lambda record: "using CUDA_HOME=" not in str(record.msg))


def _follow_children(subprocess: Any, folder: str) -> None:
    """Keep this hook on the `PYTHONPATH` of children, which pip replaces for isolated builds."""
    start = subprocess.Popen.__init__

    def start_with_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        # Names and values may be bytes, as in `os.environb`.
        pairs = (os.environ if given is None else given).items()
        variables = {os.fsdecode(name): value for name, value in pairs}
        if len(args) < 11 and "CUDA_BUILD_EXT_RUN" in variables:  # the 11th is `env`
            paths = os.fsdecode(variables.get("PYTHONPATH", "")).split(os.pathsep)
            if paths[0] != folder:
                kept = [path for path in paths if path != folder] if any(paths) else []
                kwargs["env"] = {**variables, "PYTHONPATH": os.pathsep.join([folder, *kept])}
        start(self, *args, **kwargs)

    start_with_hook.__wrapped__ = start  # type: ignore[attr-defined]
    subprocess.Popen.__init__ = start_with_hook


def _import_torch_when_needed() -> None:
    """Retry the import of an extension after importing torch, if it lacked torch's libraries."""
    create = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        try:
            return create(self, spec)
        except ImportError as error:
            if "torch" in sys.modules or not str(error).startswith(("libc10", "libtorch")):
                raise
        __import__("torch")
        return create(self, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]


def _explain_errors(lend: Callable[[], None]) -> None:
    """Print a cause and a fix after the traceback of an uncaught error that we recognise."""
    show = sys.excepthook

    def show_and_explain(kind: Any, error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        advice = ""
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            lend()
            from cuda_build_ext._model.build_isolation import PIP_BUILD_FOLDER

            if PIP_BUILD_FOLDER in os.environ.get("PYTHONPATH", ""):
                advice = "\n  cause: pip hides torch from a build\n  fix:  add --no-build-isolation"
        elif isinstance(error, (ImportError, OSError, RuntimeError)):
            lend()
            from cuda_build_ext._model.errors import BuildError
            from cuda_build_ext._model.hints import explanation

            is_explained = isinstance(error, BuildError) or "\n  fix:" in str(error)
            advice = "" if is_explained else explanation(str(error))
        if advice:
            print(f"cuda-build-ext: about that error:{advice}", file=sys.stderr)

    sys.excepthook = show_and_explain
