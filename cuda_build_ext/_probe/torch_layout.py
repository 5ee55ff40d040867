"""Find the folders in which an installation of torch keeps its headers and libraries."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

# What torch puts into an include folder that it shares with other packages.
_OWN_SUBFOLDERS = ("ATen", "c10", "caffe2", "torch")
_API = "torch/csrc/api/include"


class Layout(NamedTuple):
    """Where one torch's built files are."""

    package: Path  # the `torch` folder that has `lib`
    headers: Path  # the folder that has `ATen`

    @property
    def include_dirs(self) -> tuple[str, ...]:
        folders = (self.headers, self.headers / _API, self.package / "include")
        return tuple(dict.fromkeys(map(str, folders)))

    @property
    def library_dir(self) -> Path:
        return self.package / "lib"

    @property
    def own_subfolders(self) -> tuple[str, ...]:
        """The subfolders of `headers` that are torch's. Empty where all of it is."""
        return () if self.headers == self.package / "include" else _OWN_SUBFOLDERS


def layout_of(folder: Path) -> Layout:
    """Locate the built files of the torch whose Python code is in `folder`."""
    package = _built_package(folder)
    return Layout(package, _headers(package))


def _built_package(folder: Path) -> Path:
    """An editable install may run its code from the checkout, and put the rest in site-packages."""
    if _has_libraries(folder):
        return folder
    # pip's isolation takes site-packages off sys.path, and sysconfig still names it.
    for site in (*sys.path, sysconfig.get_path("platlib")):
        built = Path(site, "torch").absolute()
        # With an __init__.py, it would be another torch.
        if _has_libraries(built) and not (built / "__init__.py").exists():
            return built
    return folder


def _has_libraries(package: Path) -> bool:
    return any((package / "lib").glob("*c10.*"))


def _headers(package: Path) -> Path:
    """conda-forge moves torch's headers to PREFIX/include, and some of its builds leave links."""
    own, real = package / "include", Path(os.path.realpath(package))
    # A package lies in PREFIX/lib/python3.N/site-packages.
    for prefix in (*package.parents[3:4], *real.parents[3:4]):
        shared = prefix / "include"
        if (shared / "ATen").is_dir():
            if not (own / "ATen").is_dir() or (own / "ATen").samefile(shared / "ATen"):
                return shared
    return own
