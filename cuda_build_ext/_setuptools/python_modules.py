"""Write the Python modules from which a package learns what `supported-archs` has left out.

An extension that was left out becomes a module that raises `ImportError`, and its package gets the
module `_built_archs`, whose code is `_resources/built_archs.py`.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import SetupError

from .._binary import import_check
from .._files import write_atomically
from .._resources import built_archs as template
from .._toolchain.architectures import Arch, any_can_run
from .._toolchain.supported_archs import EVERY_GPU, SupportedArchs
from .extension import declaration_of

_BUILT_ARCHS = "_built_archs"


class LeftOut(NamedTuple):
    """An extension that supports none of the wanted architectures."""

    extension: Extension
    why: str


class Locations(NamedTuple):
    """The two places of a module's file."""

    built: str  # in the build directory
    in_place: str  # in the source tree


class PythonModules(build_ext):
    """The part of `BuildExtension` that writes Python modules beside the libraries."""

    built: Collection[str]  # the names of the extensions that this run has linked

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.left_out: dict[str, LeftOut] = {}
        self.built_archs: dict[str, Sequence[Arch]] = {}  # of each extension that we chose for
        super().__init__(*args, **kwargs)

    @property
    def all_extensions(self) -> list[Extension]:
        """The extensions, including those that were left out."""
        kept = [each for each in self.extensions or () if each.name not in self.left_out]
        return [*kept, *(each.extension for each in self.left_out.values())]

    def drop_left_out(self) -> None:
        """Take what was left out off the list, as setuptools and subclasses expect each library."""
        if self.left_out:
            self.extensions = [each for each in self.extensions if each.name not in self.left_out]

    def python_modules(self) -> dict[str, str]:
        """Return the code of each module, by its name."""
        modules = {}
        packages: dict[str, dict[str, Extension]] = {}
        for extension in self.all_extensions:
            module = self.get_ext_fullname(extension.name)
            package, _, name = module.rpartition(".")
            packages.setdefault(package, {})[name] = extension
            # A Python module of that name is the project's own fallback for the extension.
            if extension.name in self.left_out and not self._is_projects_own(module):
                modules[module] = _left_out_code(module, self.left_out[extension.name].why)
        for package, members in packages.items():
            if package and any(declaration_of(each).supported_archs for each in members.values()):
                module = f"{package}.{_BUILT_ARCHS}"
                if self._is_projects_own(module):
                    raise SetupError(f"the build writes {module}, so rename the project's own")
                described = {name: self._describe(each) for name, each in members.items()}
                modules[module] = _built_archs_code(described)
        return modules

    def _describe(self, extension: Extension) -> _Built:
        constraint = dict(declaration_of(extension).supported_archs).get("")
        supported = SupportedArchs.parse(constraint) if constraint else SupportedArchs()
        archs = self.built_archs.get(extension.name) if extension.name in self.built else ()
        return _Built(supported, archs)

    def _is_projects_own(self, module: str) -> bool:
        path = self.python_locations(module).in_place
        return os.path.exists(path) and not import_check.is_import_check(path)

    def write_python_modules(self, *, in_place: bool) -> None:
        """Write the modules, and remove what an earlier build wrote under the same names."""

        def path_of(locations: Locations) -> str:
            return locations.in_place if in_place else locations.built

        modules = self.python_modules()
        for extension in self.all_extensions:
            module = self.get_ext_fullname(extension.name)
            stand_in = path_of(self.python_locations(module))
            if module not in modules and import_check.is_import_check(stand_in):
                os.unlink(stand_in)
            if extension.name in self.left_out:
                Path(path_of(self._locations(extension))).unlink(missing_ok=True)
                if module not in modules:
                    import_check.remove(stand_in)
        for module, code in modules.items():
            path = path_of(self.python_locations(module))
            if in_place:
                self._remove_import_check(path)
            else:
                import_check.remove(path)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(Path(path), code.encode())
            # Python trusts bytecode if the source has the same size and time to the second.
            Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)

    def _remove_import_check(self, library: str) -> None:
        import_check.remove(library)

    def get_outputs(self) -> list[str]:
        written = [self.python_locations(module).built for module in self.python_modules()]
        return list(dict.fromkeys([*super().get_outputs(), *written]))

    def get_output_mapping(self) -> dict[str, str]:
        written = map(self.python_locations, self.python_modules() if self.inplace else ())
        return {**super().get_output_mapping(), **dict(written)}

    def python_locations(self, module: str) -> Locations:
        """Return where a Python module goes."""
        return self._locations_of(module, os.path.join(*module.split(".")) + ".py")

    def _locations(self, extension: Extension) -> Locations:
        """Return where an extension's library goes."""
        module = self.get_ext_fullname(extension.name)
        return self._locations_of(module, self.get_ext_filename(module))  # type: ignore[no-untyped-call]

    def _locations_of(self, module: str, filename: str) -> Locations:
        build_py: Any = self.get_finalized_command("build_py")
        package = build_py.get_package_dir(module.rpartition(".")[0])
        in_place = os.path.join(package, os.path.basename(filename))
        return Locations(os.path.join(self.build_lib, filename), in_place)


class _Built(NamedTuple):
    """What one extension supports, and what it was built for."""

    supported: SupportedArchs
    archs: Sequence[Arch] | None  # None if that wasn't ours to choose, as for ROCm

    def runs_on(self, gpu: Arch) -> bool:
        return self.archs is None or (self.supported.admits(gpu) and any_can_run(self.archs, gpu))


def _template() -> str:
    return Path(template.__file__).read_text(encoding="utf-8")


def _left_out_code(module: str, why: str) -> str:
    message = (
        f"{module} was left out of this build: {why}\n"
        "  fix:  for a GPU that it supports, build again with that in TORCH_CUDA_ARCH_LIST"
    )
    mark = _template().splitlines()[0]
    return f"{mark}\nraise ImportError({message!a}, name=__name__)\n"


def _built_archs_code(extensions: Mapping[str, _Built]) -> str:
    archs = {name: tuple(map(str, built.archs or ())) for name, built in extensions.items()}
    gpus = {}
    for name, built in extensions.items():
        runs = [list(run) for works, run in itertools.groupby(EVERY_GPU, built.runs_on) if works]
        gpus[name] = [(run[0].capability, run[-1].capability) for run in runs]
    start, middle, end = _template().split("{}")
    return f"{start}{archs!a}{middle}{gpus!a}{end}"
