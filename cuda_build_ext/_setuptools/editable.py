"""The part of the `build_ext` command that lets an import notice an outdated editable install.

It writes a record of all that the build read, and an import check for each extension.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from setuptools import Extension

from .._binary import import_check
from .._binary.build_record import unstable_symbols
from .._binary.elf import read_elf
from .._build.context import BuildContext
from .._cache.manifest import Manifest
from .._environment import exported
from .._files import publish, write_atomically
from .._isolation import isolated_root
from .._plan.commands import ExtensionPlan
from .._request import uses_cuda
from .._resources import import_check as import_check_template
from .._resources import package_check, source_check
from .._resources.import_check import SOURCE_CHECK
from . import build_inputs, setup_run, torch_fallback
from .outputs import LibraryFiles
from .setup_run import SetupRun
from .source_files import all_flags


class EditableInstall(LibraryFiles):
    """Records the inputs of an editable build, and puts import checks beside its libraries."""

    # `BuildExtension` provides these attributes and `context`.
    built: Mapping[str, ExtensionPlan | None]
    manifests: Mapping[str, Sequence[Manifest] | None]
    failures: Mapping[str, str]

    @property
    def context(self) -> BuildContext:
        raise NotImplementedError

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._setup_run: SetupRun | None = None
        # A subclass's `run` may read files before it calls ours, and change the libraries after.
        # So the record is made around the outermost `run`.
        vars(self)["run"] = functools.partial(self._run_and_record, self.run)

    def _run_and_record(self, run: Callable[[], None]) -> None:
        """Call the command's `run`. For an editable build, trace the call and write the record."""
        if not self._is_editable_build():
            # `find_packages` takes the import check of an editable install for a package, so
            # the check may have been copied into the build directory.
            for extension in self.extensions or ():
                if isinstance(extension, Extension):
                    import_check.remove(self._locations(extension)[0])
            run()
            return
        self.check_extensions_list(self.extensions)
        with (
            exported(source_check.while_building(os.getcwd())),
            setup_run.traced(self.distribution, self.context.reporter) as self._setup_run,
        ):
            started_ns = time.time_ns()
            self._build_c_libraries(self._setup_run, started_ns)
            self._setup_run.inputs.before_compiling()
            run()
            self._record(self._setup_run, started_ns)

    def _is_editable_build(self) -> bool:
        if not (self.extensions and self.inplace and torch_fallback.PLATFORM == "linux"):
            return False
        if setup_run.current() or self.editable_mode or "develop" in self.distribution.commands:
            return True
        # `python setup.py build_ext --inplace` must keep an editable install's record current.
        self.check_extensions_list(self.extensions)
        checks = (import_check.path_for(self._locations(ext)[1]) for ext in self.extensions)
        is_setup_py = os.path.relpath(str(self.distribution.script_name)) == "setup.py"
        return is_setup_py and any(map(import_check.is_import_check, checks))

    def _build_c_libraries(self, run: SetupRun, started_ns: int) -> None:
        """Build the `libraries` of `setup()`. `build_ext` alone would link outdated ones."""
        if self.distribution.has_c_libraries():
            command: Any = self.get_finalized_command("build_clib")
            if not self.distribution.have_run.get("build_clib"):
                shutil.rmtree(command.build_temp, ignore_errors=True)  # it doesn't track headers
                self.run_command("build_clib")
            for name, build_info in command.libraries:
                directories = list(build_info.get("include_dirs") or ())
                library = Extension(name, list(build_info["sources"]), include_dirs=directories)
                run.inputs.add(library, None, None, self.context, started_ns)

    @contextlib.contextmanager
    def _recording_inputs(self, extensions: Sequence[Extension]) -> Iterator[None]:
        """In an editable build, record the inputs of the extensions that this block compiles."""
        if self._setup_run is None:
            yield
            return
        inputs = self._setup_run.inputs
        started_ns = time.time_ns()
        inputs.before_compiling()
        yield
        for extension in extensions:
            plan, manifests = self.built.get(extension.name), self.manifests.get(extension.name)
            inputs.add(extension, plan, manifests, self.context, started_ns)

    def copy_extensions_to_source(self) -> None:
        """Copy the libraries in place, after saving those that other environments still use."""
        if self._setup_run:
            own = _record_name(self.context)
            modules = [self.get_ext_fullname(ext.name) for ext in self.all_extensions]
            paths = list(map(self._locations, self.all_extensions))
            paths += map(self.python_locations, [*modules, *self.python_modules()])
            replaced = {os.path.normpath(each.in_place) for each in paths}
            for record in source_check.read_records(os.curdir):
                for entry in record["modules"].values():
                    if record["name"] != own and entry.get("library") in replaced:
                        _set_aside(entry, record["name"])
        super().copy_extensions_to_source()

    def _remove_import_check(self, library: str) -> None:
        """In an editable build, do nothing: `_record` replaces the import check atomically.

        Deleting the check now would let another process import the old library unchecked.
        """
        if not self._setup_run:
            super()._remove_import_check(library)

    def get_output_mapping(self) -> dict[str, str]:
        """Add the import checks, because a strict editable install links only the listed files."""
        mapping: dict[str, str] = super().get_output_mapping()
        for built, in_place in list(mapping.items()):
            check = import_check.path_for(in_place)
            if import_check.is_import_check(check):
                mapping[str(import_check.path_for(built))] = str(check)
        return mapping

    def python_files(self) -> list[str]:
        """List the project's Python modules."""
        build_py: Any = self.get_finalized_command("build_py")
        return [path for _, _, path in build_py.find_all_modules()]

    def _record(self, run: SetupRun, started_ns: int) -> None:
        """Write the import checks, and then the record, which says that the build is current."""
        context, directory = self.context, Path(source_check.DIRECTORY)
        write_atomically(directory / SOURCE_CHECK, Path(source_check.__file__).read_bytes())
        write_atomically(directory / ".gitignore", b"*\n")
        for extension in self.extensions:
            module = self.get_ext_fullname(extension.name)
            if extension.name not in self.built and extension.name not in self.failures:
                # A subclass has built this extension without calling our command.
                run.inputs.add(extension, None, None, context, started_ns)
            run.modules[module] = self._module_entry(extension)
            run.configuration += map(str, (*all_flags(extension), *vars(extension).values()))
            self._write_import_check(extension, run.modules[module])
        for module in self.python_modules():
            run.modules[module] = self._watch_python_module(module)
        self._write_package_check(run)
        libraries = [entry["library"] for entry in run.modules.values() if "library" in entry]
        outputs = [*libraries, *(str(import_check.path_for(path).parent) for path in libraries)]
        name = _record_name(context)
        record = {
            "format": source_check.FORMAT,
            "name": name,
            "python": _extension_suffix(),
            "environment": _environment(context),
            "time": time.time_ns(),
            "rebuilds": context.settings.rebuild_on_import,
            "command": run.command,
            "install": run.install,
            "modules": run.modules,
            **build_inputs.choose_variables(
                run.variables, run.inputs.reads, " ".join(run.configuration)
            ),
            **run.inputs.for_record(context, outputs, [self.build_temp, self.build_lib]),
        }
        write_atomically(directory / f"inputs-{name}.json", json.dumps(record).encode())
        for library in libraries:
            Path(source_check.set_aside_path(library, name)).unlink(missing_ok=True)
        for file in ("inputs.json", "source_check.py"):  # the files of a record of format 1
            (directory / file).unlink(missing_ok=True)

    def _module_entry(self, extension: Extension) -> dict[str, Any]:
        """Describe an extension's library for the record, or say why there is none."""
        library = os.path.normpath(self._locations(extension)[1])
        if not os.path.exists(library):
            return {"error": self.failures.get(extension.name, f"the build wrote no {library}")}
        contents = source_check.digest(library)
        # A library is replaced by renaming, so every change shows in its stat signature.
        known = source_check.signature(library)
        torch = None
        by_path = True  # such a library has no import check of its own
        if self.context.settings.import_check:
            module = self.get_ext_fullname(extension.name)
            torch = self._built_for(extension, library)
            by_path = not import_check.can_watch(library, module, self.python_files())
        return {"library": library, "state": [known, contents], "torch": torch, "by_path": by_path}

    def _watch_python_module(self, module: str) -> dict[str, Any]:
        """Give a module that the build wrote an import check, and return its record's entry."""
        path = os.path.normpath(self.python_locations(module).in_place)
        settings = self.context.settings
        if settings.import_check:
            name, rebuilds = self.distribution.get_name(), settings.rebuild_on_import
            import_check.write_editable(path, name, uses_torch=False, rebuilds=rebuilds)
        else:
            import_check.remove(path)
        state = [source_check.signature(path), source_check.digest(path)]
        return {
            "library": path,
            "state": state,
            "torch": None,
            "by_path": not settings.import_check,
        }

    def _built_for(self, extension: Extension, library: str) -> dict[str, object] | None:
        """Return what the import check compares with torch, or None if torch isn't needed."""
        torch = self.context.framework
        links_to_torch = any(name.startswith(("torch", "c10")) for name in extension.libraries)
        if torch is None or not links_to_torch:
            return None
        plan = self.built.get(extension.name)
        stable_abi = None
        if plan and plan.record and not unstable_symbols(read_elf(library)):
            stable_abi = plan.record.stable_abi
        has_cuda = uses_cuda(extension.sources, extension.libraries)
        return {
            "torch": torch.version,
            "torch_cuda": str(torch.cuda) if torch.cuda and has_cuda else None,
            "torch_hip": torch.hip if has_cuda or "amdhip64" in extension.libraries else None,
            "cxx11_abi": torch.has_cxx11_abi,
            "stable_abi": stable_abi,
        }

    def _write_import_check(self, extension: Extension, entry: Mapping[str, Any]) -> None:
        library, settings = self._locations(extension)[1], self.context.settings
        if entry.get("by_path") or not settings.import_check:
            import_check.remove(library)
        # After an error an earlier check stays, to raise that error and to try again after an edit.
        elif "error" not in entry:
            import_check.write_editable(
                library,
                self.distribution.get_name(),
                uses_torch=entry["torch"] is not None,
                rebuilds=settings.rebuild_on_import,
            )

    def _write_package_check(self, run: SetupRun) -> None:
        """Add a package check to the wheel, for the libraries that can't have an import check."""
        modules = [name for name, entry in run.modules.items() if entry.get("by_path")]
        if not modules or not self.context.settings.rebuild_on_import:
            return
        if self.editable_mode:
            install: Any = self.get_finalized_command("install")
            _add_package_check(self.distribution, install.install_lib)
        elif not _has_package_check(self.distribution):
            self.context.reporter.warn(
                f"{modules[0]} has no import check, so only an editable install can tell when it "
                f"is outdated\n  fix:  {run.install} -e {shlex.quote(os.getcwd())}"
            )


def _extension_suffix() -> str:
    """Return the suffix of a library's name, which says which Python it is built for."""
    return os.environ.get("SETUPTOOLS_EXT_SUFFIX") or str(sysconfig.get_config_var("EXT_SUFFIX"))


def _environment(context: BuildContext) -> str | None:
    """Return the prefix of the environment that the build is for, or None if it is unknown."""
    isolated = isolated_root()
    if isolated is None or not sys.prefix.startswith(isolated):
        return os.path.realpath(sys.prefix)
    # uv builds in an environment of its own, and the backend has found the target's torch.
    if context.framework and not context.framework.root.startswith(isolated):
        for directory in Path(context.framework.root).parents:
            if (directory / "pyvenv.cfg").exists() or (directory / "conda-meta").exists():
                return os.path.realpath(directory)
    return None


def _record_name(context: BuildContext) -> str:
    """Return a name that differs from one environment or Python to the next."""
    place = _environment(context) or str(context.framework)
    return hashlib.sha256(os.fsencode(f"{place} {_extension_suffix()}")).hexdigest()[:12]


def _set_aside(entry: Mapping[str, Any], record_name: str) -> None:
    """Copy another environment's library to a name of its own, unless it has been overwritten."""
    library = entry["library"]
    if source_check.is_unchanged(library, entry["state"]):
        publish(library, source_check.set_aside_path(library, record_name))


def _package_check_name(distribution: Any) -> str:
    name = re.sub(r"\W", "_", distribution.get_name())
    return f"__editable___{name}_check"


def _add_package_check(distribution: Any, unpacked_wheel: str) -> None:
    """Add the package check to a wheel, with a `.pth` file that installs it when Python starts."""
    name = _package_check_name(distribution)
    directory = Path(unpacked_wheel, name)
    directory.mkdir(exist_ok=True)
    shutil.copyfile(package_check.__file__, directory / "__init__.py")
    shutil.copyfile(import_check_template.__file__, directory / "import_check.py")
    modules = [*(distribution.packages or ()), *(distribution.py_modules or ())]
    modules += [distribution.ext_package or ext.name for ext in distribution.ext_modules]
    packages = sorted({module.partition(".")[0] for module in modules})
    line = f"import {name}; {name}.install({os.getcwd()!a}, {packages!a})\n"
    directory.with_suffix(".pth").write_text(line, encoding="ascii")


def _has_package_check(distribution: Any) -> bool:
    """Return whether this Python's environment has the project's package check."""
    return _package_check_name(distribution) in sys.modules
