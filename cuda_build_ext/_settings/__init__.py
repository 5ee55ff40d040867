"""Declare the settings, and read them from pyproject.toml, options and `CUDA_BUILD_EXT_<NAME>`.

To add a setting, add a field to `Settings`. Its variable, its `-C` option, its line in the manual
and its JSON schema all follow from that field. Its `role` says whether a JIT load's key holds it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from .._environment import Environment
from .._errors import SettingError
from .._version import Version
from .tables import (
    ARCHS,
    EXTENSIONS_KEY,
    SECONDS,
    SIZE,
    SWITCH,
    TABLE_PLACE,
    TEXT,
    VERSION,
    key,
    key_names,
    one_of,
    project_table,
    read_table,
    unknown_key,
)

VARIABLE_PREFIX = "CUDA_BUILD_EXT_"

# A setting may have one of these roles. A setting with no role is assumed to change the binary.
_ADDS_FLAGS = "adds flags"  # it stands for compiler flags that change the binary
_WRITES_REPORT = "writes a report"  # it asks for further output, and leaves the binary as it is
# A cached JIT library is right whatever the value is, so an image may be run without the setting.
_NOT_IN_JIT_KEY = "not in a JIT key"


@dataclass(frozen=True, eq=False, repr=False)  # generating these would slow a warm JIT load
class Settings:
    """Every setting, with its default, its type and its description in the manual."""

    # The toolchain. A JIT load compares its architectures and tools itself, outside its key.
    archs: str | None = key(
        None,
        ARCHS,
        "Build for these GPU architectures, and any that the project names. "
        "`TORCH_CUDA_ARCH_LIST` sets this too.",
        role=_NOT_IN_JIT_KEY,
    )
    force_archs: str | None = key(
        None,
        ARCHS,
        "Build for these GPU architectures, even if the project names others. "
        "`run --arch` sets this.",
    )
    min_cuda: Version | None = key(
        None, VERSION, "Refuse a CUDA toolkit that is older than this version."
    )
    system_toolkits: bool = key(
        True,
        SWITCH,
        "Also look for CUDA toolkits in system directories such as `/usr/local` and `/opt`.",
        role=_NOT_IN_JIT_KEY,
    )

    # Problems and messages.
    strict: bool = key(
        False,
        SWITCH,
        "Fail instead of warning when CUDA's minor version isn't torch's, an architecture is "
        "dropped or a symbol is undefined.",
    )
    repair: bool = key(
        False,
        SWITCH,
        "Repair sources that were written for an older torch or CUDA, unless `strict` is set. "
        "`install` and `run` set this.",
    )
    verbose: bool = key(
        False,
        SWITCH,
        "Print each command, and the reason why each file is rebuilt.",
        role=_NOT_IN_JIT_KEY,
    )

    # Debugging and tuning kernels.
    debug: bool = key(
        False,
        SWITCH,
        "Compile for a debugger: host code with `-g -O0`, and kernels with `-G`.",
        role=_ADDS_FLAGS,
    )
    lineinfo: bool = key(
        False,
        SWITCH,
        "Add line numbers to kernels, for ncu and compute-sanitizer.",
        role=_ADDS_FLAGS,
    )
    compress: bool = key(
        False,
        SWITCH,
        "Compress device code to make the library smaller. This needs CUDA 13.",
        role=_ADDS_FLAGS,
    )
    split_compile: bool = key(
        False,
        SWITCH,
        "Optimise the kernels of each source on 8 threads. This can change their machine code.",
        role=_ADDS_FLAGS,
    )
    resources: bool = key(
        False,
        SWITCH,
        "Print the registers, spills and shared memory that each kernel uses.",
        role=_WRITES_REPORT,
    )
    ptx: str | None = key(
        None,
        TEXT,
        "Write out the PTX of these sources. Separate their paths with `:`.",
        role=_WRITES_REPORT,
    )
    sass: str | None = key(
        None,
        TEXT,
        "Write out the GPU machine code of these sources. Separate their paths with `:`.",
        role=_WRITES_REPORT,
    )

    # The cache.
    cache: bool = key(
        True, SWITCH, "Reuse objects and libraries from earlier builds.", role=_NOT_IN_JIT_KEY
    )
    cache_dir: str | None = key(
        None,
        TEXT,
        "Store the cache in this directory. The default is `cuda-build-ext` in `XDG_CACHE_HOME` "
        "or `~/.cache`.",
        role=_NOT_IN_JIT_KEY,
    )
    cache_size: int = key(
        5 * 1024**3,
        SIZE,
        "Limit the cache to this size, by removing the least recently used entries.",
        role=_NOT_IN_JIT_KEY,
    )
    trust_cache: bool = key(
        False,
        SWITCH,
        "Use the cache even if other users can write to it, which lets them run code as you.",
        role=_NOT_IN_JIT_KEY,
    )

    # How sources are compiled.
    fast: bool = key(True, SWITCH, "Compile with the fast path where it applies.")
    fast_unchecked: bool = key(
        False,
        SWITCH,
        "Use the fast path even with a version of torch or a processor that it has not been "
        "checked with.",
    )
    verify: bool = key(
        False,
        SWITCH,
        "Build both with and without the fast path, and compare the code and the libraries.",
    )
    lazy: bool = key(
        False,
        SWITCH,
        "Compile each kernel when it is first used, which needs the CUDA toolkit at run time. "
        "A JIT load ignores this.",
        role=_NOT_IN_JIT_KEY,
    )
    compile: str = key(
        "auto",
        one_of("auto", "never"),
        "With `never`, a JIT load or a lazy kernel that would have to be compiled is an error.",
        role=_NOT_IN_JIT_KEY,
    )
    launcher: str | None = key(
        None,
        TEXT,
        "Run compilers through this executable, such as `sccache` or `ccache`. `off` uses none.",
        role=_NOT_IN_JIT_KEY,
    )
    launcher_timeout: float = key(
        30,
        SECONDS,
        "Compile locally if sccache leaves a tiny request unanswered for this many seconds.",
        role=_NOT_IN_JIT_KEY,
    )

    # Reports about the build.
    timeline: str | None = key(
        None,
        TEXT,
        "Write the build's timeline to this file, which Perfetto can open.",
        role=_WRITES_REPORT,
    )
    report: str | None = key(
        None,
        TEXT,
        "After each build, append a line of JSON to this file that says how each source was "
        "compiled.",
        role=_WRITES_REPORT,
    )
    compile_commands: bool = key(
        False, SWITCH, "Write `compile_commands.json` for clangd.", role=_WRITES_REPORT
    )

    # Packaging.
    torch_python: str | None = key(
        None,
        TEXT,
        "Build for the torch of this Python executable, or of the environment in this directory. "
        "Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    cpu_only: bool = key(
        False,
        SWITCH,
        "Build the `cpu` variant of each extension. Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    skip: bool = key(
        False,
        SWITCH,
        "Compile nothing, and package only the Python files. Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    import_check: bool = key(
        True,
        SWITCH,
        "When an extension is imported, first import torch and check that the two match. "
        "Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    rebuild_on_import: bool = key(
        True,
        SWITCH,
        "When an editable install is imported, rebuild what has changed. If this is off, the "
        "import only warns.",
        role=_NOT_IN_JIT_KEY,
    )
    local_version: bool = key(
        False,
        SWITCH,
        "Add a label such as `+cu130torch2.14` to the wheel's version. "
        "Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    manylinux: bool = key(
        False,
        SWITCH,
        "Repair and retag the wheel with auditwheel. Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )
    prebuilt: str | None = key(
        None,
        TEXT,
        "Look for a matching wheel at this URL or directory before compiling. `off` always "
        "compiles. Only the backend reads this.",
        role=_NOT_IN_JIT_KEY,
    )

    def updated(self, values: Mapping[str, object], place: Callable[[str], str]) -> Settings:
        """Return a copy with these values parsed. `place(key)` tells an error where a key is."""
        return replace(self, **read_table(Settings, values, place))


def _names_with_role(*roles: str) -> tuple[str, ...]:
    return tuple(field.name for field in fields(Settings) if field.metadata["role"] in roles)


FLAG_SETTINGS = _names_with_role(_ADDS_FLAGS)
REPORT_SETTINGS = _names_with_role(_WRITES_REPORT)
SETTINGS_NOT_IN_JIT_KEY = _names_with_role(_WRITES_REPORT, _NOT_IN_JIT_KEY)


def variable_of(setting: str) -> str:
    """Return the name of a setting's environment variable."""
    return VARIABLE_PREFIX + setting.upper().replace("-", "_")


def read_settings(
    environment: Environment,
    project: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Settings:
    """Read the settings. Variables override `options`, which override pyproject.toml.

    `project` is the directory that has pyproject.toml. A JIT load has none.
    """
    settings = Settings()
    if project is not None:
        settings = settings.updated(_from_project(project), lambda name: f"{TABLE_PLACE}.{name}")
    settings = settings.updated(options or {}, lambda name: f"the option {name}")
    settings = settings.updated(_from_variables(environment), variable_of)

    cache_dir = _cache_directory(settings, environment)
    writes_device_code = settings.ptx or settings.sass
    return replace(
        settings,
        # The fast path drops the unused parts of torch's API, which a debugger may want to call.
        fast=settings.fast and not settings.debug,
        cache=settings.cache and cache_dir is not None,
        cache_dir=os.path.abspath(os.path.join(project or "", cache_dir or os.devnull)),
        # A launcher discards the intermediate files that hold the device code.
        launcher="off" if writes_device_code else settings.launcher,
        timeline=_absolute_path("timeline", settings.timeline),
        report=_absolute_path("report", settings.report),
    )


def _from_project(project: str) -> dict[str, object]:
    """Return the settings in pyproject.toml, which share their table with the extensions."""
    values = dict(project_table(project))
    values.pop(EXTENSIONS_KEY, None)
    for name in values:
        if name.lower().startswith("ext"):  # such as `extension` or `ext-modules`
            raise unknown_key(f"{TABLE_PLACE}.{name}", name, [EXTENSIONS_KEY])
    return values


def _from_variables(environment: Environment) -> dict[str, object]:
    """Return the settings that environment variables give."""
    values: dict[str, object] = {}
    for name in key_names(Settings):
        value = environment.get(variable_of(name))
        if value:
            values[name] = value
    return values


def _absolute_path(setting: str, path: str | None) -> str | None:
    """Expand `~` in a setting's path, and make the path absolute."""
    if not path:
        return None
    path = os.path.expanduser(path)
    if _lacks_home(path):
        raise SettingError(f"{setting}: there is no home directory for {path}", fix="export HOME")
    return os.path.abspath(path)


def _lacks_home(expanded: str) -> bool:
    """Return whether `~` stayed unexpanded, as with no HOME and no entry in /etc/passwd."""
    return expanded == "~" or expanded.startswith("~/")


def _cache_directory(settings: Settings, environment: Environment) -> str | None:
    """Return the directory for the cache, or None if this user has nowhere to put one."""
    directory = settings.cache_dir
    if not directory:
        # Importing a library such as platformdirs would slow a warm JIT load down.
        parent = environment.get("XDG_CACHE_HOME") or ""
        directory = os.path.join(parent if os.path.isabs(parent) else "~/.cache", "cuda-build-ext")
    directory = os.path.expanduser(directory)
    return temporary_cache() if _lacks_home(directory) else directory


def temporary_cache() -> str | None:
    """Make a cache in the temporary directory. Return None if another user has taken its name."""
    import tempfile

    try:
        directory = os.path.join(tempfile.gettempdir(), f"cuda_build_ext_cache_{os.geteuid()}")
        with suppress(FileExistsError):
            os.mkdir(directory, 0o700)
        status = os.lstat(directory)
    except OSError:
        return None
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return directory if is_private else None
