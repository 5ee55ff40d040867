# Written by cuda-build-ext. Do not edit.
"""Import torch, check that the extension was built for it, and then become that extension.

Python prefers this package to the library of the same name beside it.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys

BUILT: dict[str, object] = {}


def mismatch(built: dict[str, object], version: str, cuda: str | None, cxx11_abi: bool) -> str:
    """Say why binaries with this build record can't load under that torch. Empty if they can."""

    def release(text: object) -> list[int]:
        return [int(number) for number in re.findall(r"\d{1,9}", str(text))[:2]]

    if built["stable_abi"]:
        fits = release(version) >= release(built["stable_abi"])
        wanted = f"torch {built['stable_abi']} or newer"
    else:
        # Nightly and source builds change their ABI from one commit to the next.
        is_snapshot = any(re.search(r"dev|a0", str(text)) for text in (built["torch"], version))
        fits = (
            version == built["torch"]
            if is_snapshot
            else release(version) == release(built["torch"])
        )
        wanted = f"torch {built['torch']}"
        if fits and cxx11_abi != built["cxx11_abi"]:
            return f"it was built for {wanted} with another C++ ABI than this torch {version} has"
    if built["torch_cuda"] and release(cuda)[:1] != release(built["torch_cuda"])[:1]:
        has = f"CUDA {cuda}" if cuda else "no CUDA"
        wanted += f" with CUDA {built['torch_cuda']}"
        return f"it was built for {wanted}, and this is torch {version} with {has}"
    return "" if fits else f"it was built for {wanted}, and this is torch {version}"


def _load() -> None:
    """Check torch, and replace this package in `sys.modules` by the extension."""
    import torch

    cxx11_abi = bool(getattr(torch._C, "_GLIBCXX_USE_CXX11_ABI", True))
    if why := mismatch(BUILT, str(torch.__version__), torch.version.cuda, cxx11_abi):
        raise ImportError(
            f"{__name__} can't be imported: {why}\n  fix:  {_rebuild_command()}",
            name=__name__,
        )
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), str(BUILT["library"]))
    spec = importlib.util.spec_from_file_location(__name__, path)
    assert spec and spec.loader
    sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _rebuild_command() -> str:
    """Say how to build the package again, with the tool that installed it."""
    import importlib.metadata

    name = str(BUILT["distribution"])
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found is None or (found.read_text("INSTALLER") or "").strip() != "uv":
        return f"pip install --force-reinstall --no-deps --no-cache-dir {_requirement()}"
    is_project = os.path.exists(os.path.join(sys.prefix, os.pardir, "uv.lock"))
    command = (
        "uv sync --reinstall-package" if is_project else "uv pip install --reinstall --no-deps"
    )
    return f"uv cache clean {name} && {command} {name if is_project else _requirement()}"


def _requirement() -> str:
    """What to hand to pip: where the package came from, if that was source code."""
    import importlib.metadata
    import json
    import shlex
    import urllib.parse

    name = str(BUILT["distribution"])
    try:
        origin = json.loads(
            importlib.metadata.distribution(name).read_text("direct_url.json") or "{}"
        )
    except (ImportError, ValueError):
        origin = {}
    if "dir_info" in origin:
        folder = shlex.quote(urllib.parse.unquote(origin["url"].removeprefix("file://")))
        return f"-e {folder}" if origin["dir_info"].get("editable") else folder
    if vcs := origin.get("vcs_info"):
        inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}")
    if origin.get("url", "").endswith((".tar.gz", ".zip")):
        return shlex.quote(origin["url"])
    return f"--no-binary {name} {name}"


if BUILT:
    _load()
