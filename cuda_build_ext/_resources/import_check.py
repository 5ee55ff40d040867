# Written by cuda-build-ext. Do not edit.
"""Import torch, check that the extension was built for it, and then become that extension.

In an editable install, also check that the extension was built from the present sources.
Python prefers this package to the library of the same name beside it.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import re
import sys

TYPE_CHECKING = False  # importing `typing` takes longer than all the checks
if TYPE_CHECKING:
    from typing import Any

    # The extension's own names are unknown here.
    def __getattr__(name: str) -> Any: ...


# A build writes its facts into the next line of its copy of this file.
BUILT: dict[str, object] = {}
SOURCE_CHECK = "source_check_v2.py"  # named after the format of the records that it reads


def mismatch(
    built: dict[str, object],
    version: str,
    cuda: str | None,
    cxx11_abi: bool,
    hip: str | None = None,
) -> str:
    """Return why a build can't be loaded under that torch, or an empty string if it can."""

    def release(text: object) -> list[int]:
        return [int(number) for number in re.findall(r"\d{1,9}", str(text))[:2]]

    if built["stable_abi"]:
        fits = release(version) >= release(built["stable_abi"])
        wanted = f"torch {built['stable_abi']} or newer"
    else:
        # Nightly and source builds change their ABI from one commit to the next. A local
        # label, which follows a plus sign, doesn't make a release one of them.
        is_snapshot = any(re.match(r"[^+]*(dev|a0)", str(v)) for v in (built["torch"], version))
        if is_snapshot:
            fits = version == built["torch"]
        else:
            fits = release(version) == release(built["torch"])
        wanted = f"torch {built['torch']}"
        if fits and cxx11_abi != built["cxx11_abi"]:
            return f"it was built for {wanted} with another C++ ABI than this torch {version} has"
    if built["torch_cuda"] and release(cuda)[:1] != release(built["torch_cuda"])[:1]:
        has = f"CUDA {cuda}" if cuda else "no CUDA"
        wanted += f" with CUDA {built['torch_cuda']}"
        return f"it was built for {wanted}, and this is torch {version} with {has}"
    if built.get("torch_hip") and release(hip)[:1] != release(built["torch_hip"])[:1]:
        has = f"ROCm {hip}" if hip else "no ROCm"
        wanted += f" with ROCm {built['torch_hip']}"
        return f"it was built for {wanted}, and this is torch {version} with {has}"
    return "" if fits else f"it was built for {wanted}, and this is torch {version}"


def choose(
    builds: list[dict[str, object]],
    version: str,
    cuda: str | None,
    cxx11_abi: bool,
    hip: str | None = None,
) -> tuple[int, str]:
    """Return the position of the build that fits that torch best, and an empty string.

    If no build fits, return 0 and the reason.
    """
    reasons = [mismatch(built, version, cuda, cxx11_abi, hip) for built in builds]
    # If the project has kernels and this torch could run them, a build without them doesn't fit.
    has_cuda_build = any(built["torch_cuda"] for built in builds)
    for key, running_with, name in (("torch_cuda", cuda, "CUDA"), ("torch_hip", hip, "ROCm")):
        if running_with and any(built.get(key) for built in builds):
            for position, built in enumerate(builds):
                if not built.get(key):
                    reasons[position] = f"it was built without {name}"

    def rank(position: int) -> tuple[bool, ...]:
        built = builds[position]
        return built["torch_cuda"] == cuda, bool(built["torch_cuda"]), not built["stable_abi"]

    fitting = [position for position, reason in enumerate(reasons) if not reason]
    if fitting:
        return max(reversed(fitting), key=rank), ""
    if len(builds) == 1:
        return 0, reasons[0]

    def describe(built: dict[str, object]) -> str:
        text = f"{built['stable_abi']} or newer" if built["stable_abi"] else str(built["torch"])
        if built["torch_cuda"]:
            text += f" with CUDA {built['torch_cuda']}"
        elif built.get("torch_hip"):
            text += f" with ROCm {built['torch_hip']}"
        elif has_cuda_build:
            text += " without CUDA"
        if not built["cxx11_abi"]:
            text += " and the old C++ ABI"
        return text

    available = ", ".join(map(describe, builds))
    running = f"torch {version} with CUDA {cuda}" if cuda else f"torch {version} without CUDA"
    return 0, f"it was built for torch {available}; and this is {running}"


def _load() -> None:
    """Make the checks, and replace this package in `sys.modules` by the extension."""
    builds: Any = BUILT.get("builds", [BUILT])
    if "project" in BUILT:
        path, why = _editable_library()
    else:
        position, why = _choose_for_torch(builds)
        directory = os.path.dirname(os.path.dirname(__file__))
        path = os.path.join(directory, builds[position]["library"])
    if why:
        raise ImportError(
            f"{__name__} can't be imported: {why}\n"
            f"  fix:  {_rebuild_command(builds[0]['distribution'])}",
            name=__name__,
        )
    spec = importlib.util.spec_from_file_location(__name__, path)
    assert spec and spec.loader
    sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _choose_for_torch(builds: list[dict[str, object]]) -> tuple[int, str]:
    """Import torch, whose libraries the extension needs, and choose among the builds for it."""
    import torch

    cxx11_abi = bool(getattr(torch._C, "_GLIBCXX_USE_CXX11_ABI", True))
    hip = getattr(torch.version, "hip", None)
    return choose(builds, str(torch.__version__), torch.version.cuda, cxx11_abi, hip)


def torch_mismatch(built: dict[str, object]) -> str:
    """Import torch, and return why this build doesn't fit it, or an empty string if it does."""
    return _choose_for_torch([built])[1]


def _editable_library() -> tuple[str, str]:
    """Return an editable install's library, rebuilt if need be, and why it doesn't fit torch."""
    here = os.path.dirname(os.path.realpath(__file__))
    root = os.path.normpath(os.path.join(here, str(BUILT["project"])))
    source_check = load_source_check(root)
    if source_check is not None:
        library, why = source_check.find_library(
            root, __name__, torch_mismatch, is_building=is_under_build(root)
        )
        return library, why
    # Another builder may have put this file into a wheel, where there are no sources to watch.
    is_installed = "/site-packages/" in here or "/dist-packages/" in here
    if not is_installed and not is_under_build(root):
        report_missing_records(root, __name__, is_error=bool(BUILT["rebuilds"]))
    if BUILT["uses_torch"]:
        importlib.import_module("torch")
    libraries = [here + suffix for suffix in importlib.machinery.EXTENSION_SUFFIXES]
    return next(filter(os.path.exists, libraries), libraries[0]), ""


def load_source_check(root: str) -> Any:
    """Import the project's copy of the source check. Return None if it is gone."""
    path = os.path.join(root, ".cuda-build-ext", SOURCE_CHECK)
    if not os.path.exists(path):
        return None
    spec = importlib.util.spec_from_file_location("source_check", path)
    assert spec and spec.loader
    source_check = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source_check)
    return source_check


def report_missing_records(root: str, module: str, *, is_error: bool) -> None:
    """Raise or warn that nothing shows whether the module was built from the present sources."""
    import shlex
    import warnings

    message = (
        f"{module} may be outdated: the records of its build in {root}/.cuda-build-ext are gone\n"
        f"  fix:  pip install -e {shlex.quote(root)}"
    )
    if is_error:
        raise ImportError(message, name=module)
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def is_under_build(root: str) -> bool:
    """Return whether setup.py or setuptools is importing the project, as for its version."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "setuptools.config.expand" and os.getcwd() == root:
            return True
        if module == "__main__":
            script = os.path.realpath(frame.f_globals.get("__file__") or os.sep)
            if script == os.path.join(root, "setup.py"):
                return True
        frame = frame.f_back
    return False


def _rebuild_command(name: str) -> str:
    """Return the command that builds the package again, with the tool that installed it."""
    import importlib.metadata

    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found is None or (found.read_text("INSTALLER") or "").strip() != "uv":
        return f"pip install --force-reinstall --no-deps --no-cache-dir {_requirement(name)}"
    if os.path.exists(os.path.join(sys.prefix, os.pardir, "uv.lock")):
        return f"uv cache clean {name} && uv sync --reinstall-package {name}"
    return f"uv cache clean {name} && uv pip install --reinstall --no-deps {_requirement(name)}"


def _requirement(name: str) -> str:
    """Return the arguments with which pip builds the package from its original source."""
    import importlib.metadata
    import json
    import urllib.request

    try:
        origin = json.loads(
            importlib.metadata.distribution(name).read_text("direct_url.json") or "{}"
        )
    except (ImportError, ValueError):
        origin = {}
    if "dir_info" in origin:
        directory = _quoted(urllib.request.url2pathname(origin["url"].removeprefix("file://")))
        return f"-e {directory}" if origin["dir_info"].get("editable") else directory
    vcs = origin.get("vcs_info")
    if vcs:
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return _quoted(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}")
    if origin.get("url", "").endswith((".tar.gz", ".zip")):
        return _quoted(origin["url"])
    return f"--no-binary {name} {name}"


def _quoted(argument: str) -> str:
    """Quote an argument for this platform's shell."""
    import shlex

    return f'"{argument}"' if os.name == "nt" else shlex.quote(argument)


if BUILT:
    _load()
