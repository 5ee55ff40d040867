"""Find the CUDA toolkits, and run each nvcc to learn its version, files and architectures."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._environment import Environment
from .._errors import BuildError, SettingError
from .._log import Reporter
from .._process import CapturedOutput, read_text, run_capture
from .._proxies import behind_proxy, is_our_choice
from .._version import Version
from . import compilers
from .architectures import Arch
from .compilers import Unusable
from .locations import NVCC, TOOLKIT_VARIABLES, find_executables, nvcc_candidates
from .probes import deciding_variables, run_probe
from .torch_install import Framework


@dataclass(frozen=True)
class Toolkit:
    """An installed CUDA toolkit, as its nvcc describes it. `find_toolkit` returns one."""

    nvcc: str
    root: str
    release: Version  # named as `nvcc -V` names it, and part of the public API
    origin: str  # how it was found, such as "PATH" or "CUDA_HOME"
    archs: frozenset[Arch] = frozenset()
    include_dirs: tuple[str, ...] = ()
    system_include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    # The newest major version of GCC and Clang, or `_MSC_VER`, that its headers accept.
    newest_host: Mapping[str, int] = field(default_factory=dict, compare=False)
    # The files whose contents are its identity.
    executables: tuple[str, ...] = ()

    @property
    def runtime_dirs(self) -> list[str]:
        """Its library directories without the stubs, which can be linked to but not run."""
        return [directory for directory in self.library_dirs if "stubs" not in directory]


_VERSION_LINE = re.compile(r"\brelease (\d{1,3})\.(\d{1,3}),")
_LIBRARY_SUBDIRECTORIES = ("lib/x64",) if sys.platform == "win32" else ("lib64", "lib")
_query_cache: dict[object, CapturedOutput] = {}


def installed(
    environment: Environment,
    framework: Framework | None,
    in_system: bool = True,
    fetched_sites: Sequence[str] = (),
) -> list[Toolkit | Unusable]:
    """Describe each installed toolkit once, the most expected first."""
    framework_root = framework.root if framework else None
    seen: set[str] = set()
    found = []
    for path, origin in nvcc_candidates(environment, framework_root, in_system, fetched_sites):
        real = os.path.realpath(path)
        if real in seen or not os.path.isfile(path):
            continue
        seen.add(real)
        toolkit = describe(path, origin, environment)
        found.append(toolkit)
        if isinstance(toolkit, Toolkit):
            seen.update(toolkit.executables)  # the nvcc behind a wrapper script
    return found


def chosen_by_user(environment: Environment, reporter: Reporter) -> Toolkit | Unusable | None:
    """Describe the toolkit that `CUDACXX`, `CUDA_HOME` or `CUDA_PATH` names, if one is set."""
    for variable in TOOLKIT_VARIABLES:
        value = environment.get(variable)
        if value and not is_our_choice(value):
            path = _nvcc_named_by(variable, value, environment, reporter)
            return describe(path, variable, environment)
    return None


def _nvcc_named_by(variable: str, value: str, environment: Environment, reporter: Reporter) -> str:
    """Find the nvcc that a variable means, forgiving near misses. Raises `SettingError`."""
    if variable == "CUDACXX":
        executables = find_executables(value, environment)
        if executables:
            return executables[0]
    path = os.path.abspath(os.path.expanduser(value.strip("\"'")))
    usual = os.path.join(path, "bin", NVCC)
    if os.path.isfile(usual):
        return usual
    for nvcc in _near_misses(path, value):
        if os.path.isfile(nvcc):
            root = os.path.dirname(os.path.dirname(os.path.abspath(nvcc)))
            reporter.warn(f"{variable}={value} is not a toolkit's top directory; using {root}")
            return nvcc
    working = [found for found in installed(environment, None) if isinstance(found, Toolkit)]
    fix = f"unset {variable}"
    if working:
        right = working[0].nvcc if variable == "CUDACXX" else working[0].root
        fix += f", or export {variable}={right}"
    problem = "has no bin/nvcc" if os.path.isdir(path) else "does not exist"
    raise SettingError(f"{variable}={value} {problem}", fix=fix)


def _near_misses(path: str, value: str) -> Iterator[str]:
    """Yield where nvcc would be if `path` lay inside a toolkit, or if `value` were a list."""
    parent, name = os.path.split(path)
    if name in ("bin", NVCC):
        yield path
        yield os.path.join(path, NVCC)
    if os.path.basename(parent) == "targets":  # as in targets/x86_64-linux
        yield os.path.join(path, os.pardir, os.pardir, "bin", NVCC)
    elif name in ("include", "lib", "lib64"):
        yield os.path.join(path, os.pardir, "bin", NVCC)
    for part in value.split(os.pathsep):
        if part:
            yield os.path.join(part, "bin", NVCC)


def query_nvcc(nvcc: str, arguments: Sequence[str], environment: Environment) -> CapturedOutput:
    """Run nvcc for a fact about itself. The output is cached until the file or a variable changes.

    Each helper that a setup.py calls makes its own context, and would probe the toolkit again.
    """
    try:
        status = os.stat(nvcc)
    except OSError:
        return run_capture([nvcc, *arguments], environment)  # its output says what is wrong
    variables = {**deciding_variables(environment), "PATH": environment.get("PATH")}
    stat_signature = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = (os.path.abspath(nvcc), *arguments, stat_signature, frozenset(variables.items()))
    output = _query_cache.get(key) or run_probe([nvcc, *arguments], environment)
    if output.ok:
        _query_cache[key] = output
    return output


def clear_query_cache() -> None:
    """Forget nvcc's answers. In a long-lived process, the toolkit behind a script may change."""
    _query_cache.clear()


def parse_version_output(text: str) -> Version:
    """Read the version in the output of `nvcc -V`. Raises `BuildError`."""
    found = _VERSION_LINE.search(text)
    if found is None:
        shown = text.strip()[:200] or "nothing"
        raise BuildError("`nvcc -V` printed no line with `release X.Y,`", f"it printed: {shown}")
    return Version(int(found[1]), int(found[2]))


def describe(path: str, origin: str, environment: Environment) -> Toolkit | Unusable:
    """Run an nvcc to describe its toolkit, or to say why it is unusable."""
    # Through a symlink, nvcc doesn't find its own directories.
    nvcc = os.path.realpath(behind_proxy(path))
    version_output = query_nvcc(nvcc, ["-V"], environment)
    if not version_output.ok or not _VERSION_LINE.search(version_output.text):
        return Unusable(path, origin, f"`nvcc -V` failed: {version_output.last_line}")
    profile = _profile(nvcc, environment)
    bin_dir = os.path.realpath(profile.get("_HERE_") or os.path.dirname(nvcc))
    root = os.path.dirname(bin_dir)
    include_dir = _runtime_include_dir(nvcc, root, profile)
    if include_dir is None:
        return Unusable(path, origin, "its cuda_runtime.h is missing")

    math_libs = _nvhpc_math_libs(root)
    system_dirs = _directories_in(profile.get("SYSTEM_INCLUDES", ""), "")
    system_dirs += [f"{include_dir}/cccl", *(f"{base}/include" for base in math_libs)]
    library_dirs = _directories_in(profile.get("LIBRARIES", ""), "-L")
    for base in (root, *math_libs):
        library_dirs += [f"{base}/{name}" for name in _LIBRARY_SUBDIRECTORIES]
    stubs_last = sorted(_existing(library_dirs), key=lambda directory: "stubs" in directory)
    return Toolkit(
        nvcc=nvcc,
        root=root,
        release=parse_version_output(version_output.text),
        origin=origin,
        archs=_supported_archs(nvcc, environment),
        include_dirs=(include_dir,),
        system_include_dirs=_existing(system_dirs),
        library_dirs=tuple(stubs_last),
        newest_host=_host_limits(Path(include_dir, "crt", "host_config.h")),
        executables=_executables(nvcc, bin_dir, profile),
    )


def _profile(nvcc: str, environment: Environment) -> dict[str, str]:
    """Read the variables that nvcc sets for its tools, from a dry run."""

    def dry_run(*flags: str) -> dict[str, str]:
        output = query_nvcc(nvcc, [*flags, "--dryrun", "-E", "-x", "cu", os.devnull], environment)
        return dict(re.findall(r"^#\$ (\w+)=(.*?)\s*$", output.text, re.MULTILINE))

    profile = dry_run()
    if profile:
        return profile
    # nvcc first runs `gcc`, and prints nothing without one. conda's compilers have other names.
    beside = glob.glob(f"{glob.escape(os.path.dirname(nvcc))}/*-conda-linux-gnu-g++")
    host = min(beside) if beside else next(compilers.installed(environment, None), None)
    return dry_run("-ccbin", host) if host else {}


def _runtime_include_dir(nvcc: str, root: str, profile: Mapping[str, str]) -> str | None:
    """Return the directory that has cuda_runtime.h, if there is one."""
    named = _directories_in(profile.get("INCLUDES", ""), "-I")
    candidates = list(_existing([*named, f"{root}/include"]))
    if nvcc.startswith(("/usr/bin/", "/usr/lib/")):  # Debian's package
        candidates.append("/usr/include")
    for directory in candidates:
        if os.path.isfile(f"{directory}/cuda_runtime.h"):
            return directory
    return None


def _directories_in(value: str, flag: str) -> list[str]:
    """List the directories that follow `flag` in a variable of nvcc's profile."""
    arguments = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', value)]
    return [argument.removeprefix(flag) for argument in arguments if argument.startswith(flag)]


def _existing(directories: Iterable[str]) -> tuple[str, ...]:
    """Return the real path of each absolute directory that exists, without duplicates."""
    found = (os.path.realpath(directory) for directory in directories if os.path.isabs(directory))
    return tuple(dict.fromkeys(directory for directory in found if os.path.isdir(directory)))


def _nvhpc_math_libs(root: str) -> list[str]:
    """Return the `math_libs/X.Y` directory that NVHPC has beside `cuda/X.Y`, or an empty list."""
    parent, version = os.path.split(root)
    directory = os.path.join(os.path.dirname(parent), "math_libs", version)
    return [directory] if os.path.basename(parent) == "cuda" and os.path.isdir(directory) else []


def _supported_archs(nvcc: str, environment: Environment) -> frozenset[Arch]:
    """List the architectures that this nvcc can compile for."""
    # --list-gpu-code leaves out the `a` and `f` variants, and is missing before CUDA 11.1.
    listing = query_nvcc(nvcc, ["--list-gpu-code"], environment).text
    help_text = query_nvcc(nvcc, ["--help"], environment).text
    listed = re.findall(r"\bsm_(\d{2,3})\b", listing)
    in_help = re.findall(r"'sm_(\d{2,3}[af]?)'", help_text)
    variants = [number for number in in_help if not listed or number.rstrip("af") in listed]
    return frozenset(map(Arch.from_number, listed + variants))


def _host_limits(header: Path) -> dict[str, int]:
    """Read from `host_config.h` the newest version of each compiler that nvcc accepts."""
    text = read_text(header)
    limits = {}
    gcc = re.search(r"#\s*if __GNUC__ > (\d+)", text)
    if gcc:
        limits["gcc"] = int(gcc[1])
    # The header has several checks of Clang. The general one has this message.
    clang = re.search(r"unsupported clang version! clang version must be less than (\d+)", text)
    if clang:
        limits["clang"] = int(clang[1]) - 1
    msvc = re.search(r"#\s*if _MSC_VER < \d+ \|\| _MSC_VER >= (\d+)", text)
    if msvc and sys.platform == "win32":
        limits["msvc"] = int(msvc[1]) - 1
    return limits


def _executables(nvcc: str, bin_dir: str, profile: Mapping[str, str]) -> tuple[str, ...]:
    """List the files that identify a toolkit: nvcc, the tools that it runs, and libdevice."""
    nvvm = profile.get("CICC_PATH") or f"{bin_dir}/../nvvm/bin"
    libdevice = profile.get("NVVMIR_LIBRARY_DIR") or f"{bin_dir}/../nvvm/libdevice"
    names = ("nvcc", "nvcc.profile", "cudafe++", "ptxas", "fatbinary", "nvlink", "crt/link.stub")
    paths = [nvcc, f"{nvvm}/cicc", *(f"{bin_dir}/{name}" for name in names)]
    paths += sorted(glob.glob(f"{glob.escape(libdevice)}/*.bc"))
    return tuple(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.isfile(path)))


def versioned_libraries(directories: Iterable[str]) -> dict[str, str]:
    """Map `name` to `libname.so.N` where there is no `libname.so`, as in NVIDIA's wheels."""
    files = []
    for directory in filter(os.path.isdir, directories):
        files += os.listdir(directory)
    found: dict[str, str] = {}
    for file in files:
        versioned = re.fullmatch(r"lib(.+)\.so\.\d+", file)
        if versioned and f"lib{versioned[1]}.so" not in files:
            found.setdefault(versioned[1], file)
    return found
