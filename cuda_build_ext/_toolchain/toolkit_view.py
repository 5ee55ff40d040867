"""A toolkit view: a directory of links that has the layout of a full CUDA toolkit.

CMake, Makefiles and many a setup.py expect `include`, `lib64`, `libcudart.so` and the driver's
stub, which NVIDIA's wheels lack. A view has them, and its `bin` has the compilers' proxies:

    bin/        the proxies, and links to the toolkit's other tools
    include, lib64, lib, nvvm, targets
    real-bin/   only over wheels: nvcc itself, which from here takes the view for its toolkit
    view.json   the real directories behind the view, `include` and `lib64`

A view's name is a digest of its contents, so it never changes once it is made.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .._proxies import NAMED_SUFFIX, VIEWS_DIRECTORY
from .toolkits import Toolkit, versioned_libraries
from .torch_install import Framework
from .view_paths import FACTS_FILE, REAL_BIN

_FORMAT = 1
# A toolkit's top directory may be a whole conda environment, so only these parts of it are linked.
_TOP_ENTRIES = "nvvm extras compute-sanitizer version.json version.txt".split()
_TOOLS = """
    __nvcc_device_query bin2c compute-sanitizer crt cu++filt cuda-gdb cudafe++ cuobjdump fatbinary
    nvdisasm nvlink nvprune ptxas
""".split()
_STUB = "lib64/stubs/libcuda.so"


class ViewContents:
    """The links and files of a view, by their paths inside it."""

    def __init__(self, toolkit: Toolkit | None, framework: Framework | None) -> None:
        self.links: dict[str, str] = {}
        self.scripts: dict[str, str] = {}
        self.include_dirs: list[str] = []
        self.library_dirs: list[str] = []
        self.needs_stub = False
        self.roots = [toolkit.root] if toolkit else []
        self.is_named = False  # by a variable of the user's
        if toolkit is None:
            return
        self._link_existing("", toolkit.root, _TOP_ENTRIES)
        self._link_existing("bin", f"{toolkit.root}/bin", _TOOLS)
        self.links["lib"] = "lib64"
        headers, libraries = _beside_framework(toolkit, framework)
        linkable = [each for each in toolkit.runtime_dirs if os.path.exists(f"{each}/libcudart.so")]
        if not linkable:
            self._complete(toolkit, headers, libraries)
            # nvcc looks for its toolkit around the path by which it was started. Only the wheels'
            # nvcc is known to look in the places that a view has.
            if toolkit.nvcc == f"{toolkit.root}/bin/nvcc":
                names = ["nvcc", "nvcc.profile", *_TOOLS]
                self._link_existing(REAL_BIN, f"{toolkit.root}/bin", names)
        elif _has_math_headers(headers) and not _has_math_headers(toolkit.include_dirs):
            self._complete(toolkit, headers, libraries)  # as with only apt's or conda's cuda-nvcc
        else:
            self._mirror(toolkit, linkable[0])

    def _mirror(self, toolkit: Toolkit, library_dir: str) -> None:
        """Link to the directories of a toolkit that lacks nothing."""
        self.include_dirs, self.library_dirs = [toolkit.include_dirs[0]], [library_dir]
        self.links.update(include=toolkit.include_dirs[0], lib64=library_dir)
        self._link_existing("", toolkit.root, ["targets"])

    def _complete(self, toolkit: Toolkit, headers: Sequence[str], libraries: Sequence[str]) -> None:
        """Join a toolkit with these directories of the wheels that came with the framework."""
        self.include_dirs = _distinct([*toolkit.include_dirs, *headers])
        self.library_dirs = _distinct([*toolkit.runtime_dirs, *libraries])
        if len(self.include_dirs) == 1:
            self.links["include"] = self.include_dirs[0]
        else:
            for directory in self.include_dirs:
                self._link_existing("include", directory, os.listdir(directory))
        for directory in self.library_dirs:
            self._link_existing("lib64", directory, os.listdir(directory))
        for name, file in versioned_libraries(self.library_dirs).items():
            self.links[f"lib64/lib{name}.so"] = file
        machine = "sbsa" if platform.machine() == "aarch64" else platform.machine()
        self.links[f"targets/{machine}-linux/include"] = "../../include"  # Meson looks only here
        self.links[f"targets/{machine}-linux/lib"] = "../../lib64"
        self.needs_stub = "lib64/stubs" not in self.links

    def _link_existing(self, place: str, directory: str, names: Iterable[str]) -> None:
        """Link to each of a directory's entries that exists, unless its name is taken."""
        for name in names:
            target = os.path.join(directory, name)
            if os.path.exists(target):
                self.links.setdefault(os.path.join(place, name), target)

    @property
    def name(self) -> str:
        """The name of the view's directory."""
        contents = json.dumps([_FORMAT, self.links, self.scripts], sort_keys=True)
        digest = hashlib.sha256(contents.encode()).hexdigest()[:16]
        return digest + NAMED_SUFFIX if self.is_named else digest

    def write(self, parent: str, make_stub: Callable[[], str]) -> str:
        """Make the view under `parent` unless it is there, and return its path.

        `make_stub` returns a directory that has the driver's stub. Raises `OSError`.
        """
        views = Path(parent, VIEWS_DIRECTORY)
        view = views / self.name
        if view.is_dir():
            return str(view)
        views.mkdir(mode=0o755, parents=True, exist_ok=True)
        staged = Path(tempfile.mkdtemp(dir=views, suffix=".part"))
        try:
            self._fill(staged, make_stub)
            staged.chmod(0o755)
            staged.rename(view)
        except OSError:
            if not view.is_dir():  # another process may just have made it
                raise
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return str(view)

    def _fill(self, top: Path, make_stub: Callable[[], str]) -> None:
        def place(name: str) -> Path:
            for directory in reversed(Path(name).parents):
                (top / directory).mkdir(mode=0o755, exist_ok=True)
            return top / name

        for name, target in self.links.items():
            place(name).symlink_to(target)
        for name, text in self.scripts.items():
            place(name).write_bytes(os.fsencode(text))
            place(name).chmod(0o755)
        if self.needs_stub:
            shutil.copy(os.path.join(make_stub(), "libcuda.so"), place(_STUB))
        facts = {
            "format": _FORMAT,
            "top": self.roots,
            "include": self.include_dirs,
            "lib64": self.library_dirs,
        }
        place(FACTS_FILE).write_text(json.dumps(facts))


def _beside_framework(
    toolkit: Toolkit, framework: Framework | None
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the header and library directories of the framework's CUDA, if they fit a toolkit."""
    if framework and framework.cuda and framework.cuda.major == toolkit.release.major:
        return framework.cuda_include_dirs, framework.cuda_library_dirs
    return (), ()


def _has_math_headers(directories: Iterable[str]) -> bool:
    return any(os.path.exists(f"{directory}/cublas_v2.h") for directory in directories)


def _distinct(directories: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(os.path.realpath, directories)))
