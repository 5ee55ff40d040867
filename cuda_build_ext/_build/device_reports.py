"""Show what nvcc made of a source: each kernel's resources, and its PTX and machine code."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .._binary.cxx_names import demangled
from .._errors import BuildError, SettingError
from .._plan.commands import BuildPlan, CompileCommand
from .._process import run_capture
from .._toolchain.locations import find_executables
from .context import BuildContext
from .state import SourceState

DIRECTORY = "build/device-code"
_KERNEL = re.compile(
    r"Compiling entry function '(?P<name>[^']+)' for '(?P<arch>\w+)'.*?"
    r"Function properties for (?P=name)\s+(?P<stack>\d+) bytes stack frame, "
    r"(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads.*?"
    r"Used (?P<registers>\d+) registers(?:[^\n]*? (?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)
_FROM_PTXAS = re.compile(r"^(?:ptxas info|\s+\d+ bytes stack frame).*\n?", re.MULTILINE)
_MANGLED = re.compile(r"\b_Z\w+")
_ARCHITECTURE = re.compile(r"\.target\s+(\w+)|EF_CUDA_(SM\d+)")  # in PTX, and in SASS
# The table's titles, and the group of `_KERNEL` that each column shows.
_COLUMNS = {
    "target": "arch",
    "registers": "registers",
    "stack": "stack",
    "spill stores": "stores",
    "spill loads": "loads",
    "shared": "shared",
}
_DISASSEMBLY_TIMEOUT = 600  # seconds


def without_resources(output: str) -> str:
    """Return a compile's output without the lines of `ptxas -v`."""
    return _FROM_PTXAS.sub("", output)


def kernel_resources(output: str) -> list[dict[str, str]]:
    """Return what `ptxas -v` says of each kernel and architecture, by the groups of `_KERNEL`."""
    return [kernel.groupdict("0") for kernel in _KERNEL.finditer(output)]


class DeviceReports:
    """Carries out the settings `resources`, `ptx` and `sass`."""

    def __init__(self, plan: BuildPlan, context: BuildContext) -> None:
        self._plan = plan
        self._environment = context.environment
        self._reporter = context.reporter
        self._wants_resources = context.settings.resources
        # The real paths of the sources that get each kind of listing.
        self._wanted = {
            "ptx": self._real_paths(context.settings.ptx),
            "sass": self._real_paths(context.settings.sass),
        }

    def check_settings(self) -> None:
        """Check, before any compile, that the named files are CUDA sources that can be listed."""
        cuda_commands = []
        for extension in self._plan.extensions:
            cuda_commands += [command for command in extension.compiles if command.toolkit]
        for command in cuda_commands:
            if "sass" in self.listings_for(command):
                self._find_nvdisasm(command)
        for kind, paths in self._wanted.items():
            for path in paths:
                if not os.path.isfile(path):
                    raise SettingError(f"{kind}: there is no file {path}")
                if not any(self._real_path(command.source) == path for command in cuda_commands):
                    self._reporter.warn(f"{kind}: {path} is not a CUDA source of this build")

    def listings_for(self, command: CompileCommand) -> list[str]:
        """Return the kinds of listing to write for a source: "ptx", "sass", both or neither."""
        if command.toolkit is None:
            return []
        path = self._real_path(command.source)
        return [kind for kind, paths in self._wanted.items() if path in paths]

    def write_listings(self, source: SourceState) -> None:
        """Write a compiled source's listings, one of each kind for each architecture."""
        name = source.command.source.replace(os.pardir, "__").lstrip(os.sep)
        for kind in self.listings_for(source.command):
            written = []
            for text in self._listings(source, kind):
                found = _ARCHITECTURE.search(text)
                if found:
                    path = Path(DIRECTORY, f"{name}.{found[1] or found[2].lower()}.{kind}")
                    (self._plan.root / path).parent.mkdir(parents=True, exist_ok=True)
                    (self._plan.root / path).write_text(self._demangle_all(text), "utf-8")
                    written.append(str(path))
            if written:
                self._reporter.notice(f"wrote {', '.join(written)}")
            else:
                self._reporter.notice(f"{source.command.source} has no {kind}")

    def with_resource_table(self, output: str, source: str) -> str:
        """Return a compile's output with a table in place of `ptxas -v`'s lines, if asked for."""
        if not self._wants_resources:
            return output
        other_output = without_resources(output)
        kernels = kernel_resources(output)
        if not kernels:
            return other_output
        names = demangled((kernel["name"] for kernel in kernels), self._environment)
        lines = [
            other_output.strip("\n"),
            f"{source} (bytes, and registers for each thread)",
            "  ".join([*_COLUMNS, "kernel"]),
        ]
        for kernel in sorted(kernels, key=lambda kernel: (names[kernel["name"]], kernel["arch"])):
            cells = [kernel[group].rjust(len(title)) for title, group in _COLUMNS.items()]
            lines.append("  ".join([*cells, names[kernel["name"]]]))
        return "\n".join(lines).lstrip("\n") + "\n"

    def _real_paths(self, setting: str | None) -> list[str]:
        return [self._real_path(path) for path in (setting or "").split(os.pathsep) if path]

    def _real_path(self, path: str) -> str:
        return os.path.realpath(os.path.join(self._plan.root, path))

    def _listings(self, source: SourceState, kind: str) -> list[str]:
        """Return the text of a source's listings, from the intermediate files of its compile."""
        directory = Path(source.directory)
        if kind == "ptx":
            return [path.read_text("latin-1") for path in sorted(directory.glob("*.ptx"))]
        cubins = sorted(directory.glob("*.cubin"))
        return [self._disassemble(cubin, source.command) for cubin in cubins]

    def _demangle_all(self, text: str) -> str:
        names = demangled(dict.fromkeys(_MANGLED.findall(text)), self._environment)
        return _MANGLED.sub(lambda found: names[found[0]], text)

    def _disassemble(self, cubin: Path, command: CompileCommand) -> str:
        argv = [self._find_nvdisasm(command), "--print-code", "--print-line-info", str(cubin)]
        result = run_capture(argv, self._environment, _DISASSEMBLY_TIMEOUT)
        if not result.ok:
            raise BuildError(f"nvdisasm can't read {command.source}'s code: {result.last_line}")
        return result.text

    def _find_nvdisasm(self, command: CompileCommand) -> str:
        """Return the path of nvdisasm: the toolkit's, a wheel's beside torch, or one on PATH."""
        assert command.toolkit
        candidates = [os.path.join(command.toolkit.root, "bin", "nvdisasm")]
        if self._plan.framework:
            site_packages = Path(self._plan.framework.root).parent
            candidates += map(str, site_packages.glob("nvidia/*/bin/nvdisasm"))
        for candidate in (*candidates, "nvdisasm"):
            found = find_executables(candidate, self._environment)
            if found:
                return found[0]
        raise BuildError("sass needs nvdisasm", fix="pip install nvidia-cuda-nvdisasm")
