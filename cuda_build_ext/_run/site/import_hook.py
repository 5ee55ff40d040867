"""The import hook of every Python under `cuda-build-ext run`.

It waits for a process to import torch, setuptools or pip, and then patches that module. Most
processes import none of them, so the hook imports nothing of ours until it is needed.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

TYPE_CHECKING = False  # importing `typing` would slow down the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

    Patch = Callable[[ModuleType], None]

_RUN_VARIABLE = "CUDA_BUILD_EXT_RUN"
_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_SETTINGS = os.environ.get(_RUN_VARIABLE, "")  # the JSON from `_run/command.py`
_POSITION_OF_ENV = 11  # among the arguments of `subprocess.Popen`


def install() -> None:
    """Install every patch, now for a module that is imported already, and otherwise later."""
    patches: dict[str, Patch] = {
        "pip._internal.cache": _disable_wheel_cache,
        "setuptools.dist": _watch_setup_commands,
        "subprocess": _pass_hook_to_children,
        "torch": _fake_gpus_for_setup_py,
        "torch.utils": _silence_cuda_home_guess,
        "torch.utils.cpp_extension": _replace_builder,
    }
    is_under_install = '"requirements":' in _SETTINGS  # this test spares importing `json`
    if is_under_install:
        patches["pip._internal.commands.install"] = _protect_torch
    if sys.version_info >= (3, 13):
        patches["setuptools.build_meta"] = _keep_old_locals_in_backend
        _keep_old_locals_in_script()
    sys.meta_path.insert(0, AfterImport(patches))
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
    _import_torch_when_needed()
    _explain_uncaught_errors()
    if is_under_install and _is_a_backend_hook():
        _make_package_importable()
        from cuda_build_ext._run import backend_hooks

        backend_hooks.prepare(_SETTINGS)


class AfterImport:
    """An import finder that patches certain modules as soon as they have been imported."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self.patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.patches:
            return None
        spec = self._ask_other_finders(name, path, target)
        # A loader that is a class, or a zip file's, serves other modules too, so it is left alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            loader: Any = spec.loader
            original = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                original(module)
                self.patches[name](module)

            loader.exec_module = exec_module
        return spec

    def _ask_other_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if not isinstance(finder, AfterImport):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None


class _FallbackFinder:
    """Finds this package and its dependencies, for a Python that doesn't have them."""

    def __init__(self, directories: dict[str, str]) -> None:
        self.directories = directories

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.directories:
            return None
        return PathFinder.find_spec(name, [self.directories[name]])


def _make_package_importable() -> None:
    """Let this Python import `cuda_build_ext` from the environment that started `run`."""
    import json

    if any(isinstance(finder, _FallbackFinder) for finder in sys.meta_path):
        return
    directories = json.loads(_SETTINGS)["packages"]
    # This package goes first, so that the command uses the same release as `run`. Its dependencies
    # go last, so that the command's own copies win.
    sys.meta_path.insert(0, _FallbackFinder({"cuda_build_ext": directories["cuda_build_ext"]}))
    sys.meta_path.append(_FallbackFinder(directories))


def _is_a_backend_hook() -> bool:
    """Return whether pip or uv has started this Python to call a project's build backend."""
    arguments = sys.orig_argv
    is_from_pip = any(argument.endswith("_in_process.py") for argument in arguments)
    is_from_uv = "-c" in arguments and any(" as backend" in argument for argument in arguments)
    return is_from_pip or is_from_uv


def _running_setup_py() -> str | None:
    """Return the path of the setup.py that this thread is running, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = str(frame.f_globals.get("__file__"))
        if frame.f_globals.get("__name__") == "__main__" and os.path.basename(path) == "setup.py":
            return os.path.abspath(path)
        frame = frame.f_back
    return None


# Patches of torch


def _replace_builder(cpp_extension: ModuleType) -> None:
    _make_package_importable()
    from cuda_build_ext._run import shims

    shims.install(cpp_extension)


def _fake_gpus_for_setup_py(torch: ModuleType) -> None:
    script = _running_setup_py()
    if script:
        _make_package_importable()
        from cuda_build_ext._run import setup_script

        setup_script.fake_gpus(torch, script)


def _silence_cuda_home_guess(_torch_utils: ModuleType) -> None:
    """Drop the message in which torch announces a `CUDA_HOME` that we are about to replace."""
    import logging

    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(is_not_a_cuda_home_guess)


def is_not_a_cuda_home_guess(record: Any) -> bool:
    """Return whether a record of torch's logger is any other than that message."""
    return "using CUDA_HOME=" not in str(record.msg)


# Patches of setuptools and pip


def _watch_setup_commands(setuptools_dist: Any) -> None:
    """Have `setup_script` see each distribution that is about to run its commands."""
    original = setuptools_dist.Distribution.run_commands

    def run_commands(distribution: Any) -> None:
        script = _running_setup_py()
        if script:
            _make_package_importable()
            from cuda_build_ext._run import setup_script

            setup_script.before_commands(distribution, script)
        original(distribution)

    setuptools_dist.Distribution.run_commands = run_commands


def _protect_torch(pip_install: Any) -> None:
    _make_package_importable()
    from cuda_build_ext._run import pip_resolver

    pip_resolver.patch(pip_install.InstallCommand)


def _disable_wheel_cache(pip_cache: Any) -> None:
    """Stop pip from storing or reusing the wheels that it builds. It still caches downloads.

    pip would reuse a wheel whichever torch and architectures that wheel was built for.
    """
    original = pip_cache.WheelCache.__init__
    pip_cache.WheelCache.__init__ = lambda self, cache_dir, *args: original(self, "", *args)


# Patches of Python


def _pass_hook_to_children(subprocess: Any) -> None:
    """Keep this hook on the `PYTHONPATH` of children, which pip replaces for isolated builds."""
    original = subprocess.Popen.__init__

    def start_with_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        environment = os.environ if given is None else given
        # Names and values may be bytes, as in `os.environb`.
        variables = {os.fsdecode(name): value for name, value in environment.items()}
        if len(args) < _POSITION_OF_ENV and _RUN_VARIABLE in variables:
            paths = os.fsdecode(variables.get("PYTHONPATH", "")).split(os.pathsep)
            if paths[0] != _DIRECTORY:
                others = [path for path in paths if path != _DIRECTORY] if any(paths) else []
                kwargs["env"] = {**variables, "PYTHONPATH": os.pathsep.join([_DIRECTORY, *others])}
        original(self, *args, **kwargs)

    start_with_hook.__wrapped__ = original  # type: ignore[attr-defined]
    subprocess.Popen.__init__ = start_with_hook


def _old_locals_for(script: str) -> dict[str, Any]:
    """Return the globals that a setup.py with this text needs under Python 3.13."""
    _make_package_importable()
    from cuda_build_ext._run import older_python

    return older_python.names_for(script)


def _keep_old_locals_in_backend(build_meta: Any) -> None:
    """Add those globals where setuptools' backend runs a setup.py, which it does with `exec`."""

    def exec_script(script: str, names: dict[str, Any]) -> None:
        names.update(_old_locals_for(script))
        exec(compile(script, "<string>", "exec", dont_inherit=True), names)

    build_meta.exec = exec_script


def _keep_old_locals_in_script() -> None:
    """Add those globals if this Python is about to run a setup.py, as an older pip has it do."""
    is_from_pip = any("pip-setuptools-caller" in argument for argument in sys.orig_argv)
    path = "setup.py" if is_from_pip else sys.argv[0]
    if os.path.basename(path) == "setup.py" and os.path.isfile(path):
        with open(path, encoding="utf-8", errors="replace") as file:
            vars(sys.modules["__main__"]).update(_old_locals_for(file.read()))


def _import_torch_when_needed() -> None:
    """If an extension fails to import for lack of torch's libraries, import torch and retry."""
    original = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        try:
            return original(self, spec)
        except ImportError as error:
            if "torch" in sys.modules or not str(error).startswith(("libc10", "libtorch")):
                raise
        __import__("torch")
        return original(self, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]


def _explain_uncaught_errors() -> None:
    """Print a cause and a fix after the traceback of an uncaught error that we recognise."""
    original = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
        original(kind, error, traceback)
        if not isinstance(error, (AttributeError, ImportError, KeyError, OSError, RuntimeError)):
            return
        _make_package_importable()
        from cuda_build_ext._run.uncaught_errors import advice_for

        advice = advice_for(error)
        if advice:
            print(f"cuda-build-ext: about that error:{advice}", file=sys.stderr)

    sys.excepthook = excepthook
