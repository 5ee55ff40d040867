"""Put proxies for the compilers where a build system looks for them."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._build.context import BuildContext
from .._cache import permissions
from .._cache.store import digest_of
from .._errors import BuildError
from .._proxies import (
    BYPASS_VARIABLE,
    VIEWS_DIRECTORY,
    behind_proxy,
    link_to_compiler,
    view_containing,
)
from .._settings import FLAG_SETTINGS, temporary_cache, variable_of
from .._toolchain import nvidia_libraries
from .._toolchain.compilers import split_command
from .._toolchain.locations import TOOLKIT_VARIABLES, find_executables, search_path
from .._toolchain.toolkit_view import ViewContents
from .._toolchain.toolkits import Toolkit
from .._toolchain.view_paths import REAL_BIN
from . import outputs
from .session import Session

# The C compilers are here because they link, and because older setuptools gives them C++ too.
_HOST_COMPILERS = ("c++", "g++", "cc", "gcc")
_ANY_COMPILER = "cuda-build-ext-compile"  # a script that takes the compiler as its first argument
_SCRIPT = Path(__file__).with_name("script.py")
_PATH_SETTINGS = ("cache_dir", "report")
# Meson and many projects use any sccache that they find. It would run nvcc's steps itself.
_PAST_SCCACHE = f"""\
#!/bin/sh
case $(command -v -- "$1") in */{VIEWS_DIRECTORY}/*) exec "$@";; esac
exec {{}} "$@"
"""


def can_intercept(context: BuildContext) -> bool:
    """Return whether our pipeline can compile for this platform and torch."""
    return sys.platform == "linux" and not (context.framework and context.framework.is_rocm)


def make_view(
    context: BuildContext, toolkit: Toolkit | None, parents: Iterable[str] = ()
) -> str | None:
    """Make a view of the toolkit with the proxies in it, or warn that there is no place for one.

    It goes into the first of `parents` that works, by default into the cache's directory.
    """
    contents = ViewContents(toolkit, context.framework)
    contents.is_named = toolkit is not None and toolkit.origin in TOOLKIT_VARIABLES
    compilers = _host_compilers(context)
    if toolkit:
        compilers["nvcc"] = toolkit.nvcc
    named_cxx = _cxx_named_by_path(context)
    if named_cxx:  # apart, since PATH may have another compiler of that name
        compilers[f"cxx/{os.path.basename(named_cxx)}"] = named_cxx
    start = shlex.join([sys.executable, "-I", "-S", str(_SCRIPT), _import_path(context)])
    for name, compiler in compilers.items():
        contents.links[link_to_compiler(f"bin/{name}")] = compiler
        direct = shlex.quote(compiler)
        if f"{REAL_BIN}/{name}" in contents.links:
            direct = f'"${{0%/*}}/../{REAL_BIN}/{name}"'
        contents.scripts[f"bin/{name}"] = _script(start, '"$0"', direct)
    contents.scripts[f"bin/{_ANY_COMPILER}"] = _script(start, "", "")
    sccache = shutil.which("sccache", path=os.pathsep.join(_path_without_views(context)))
    if sccache:
        contents.scripts["bin/sccache"] = _PAST_SCCACHE.format(shlex.quote(sccache))

    def make_stub() -> str:
        assert toolkit
        linker = context.compiler_chooser.cxx(None, 11)
        places = context.script_directories()
        return nvidia_libraries.stub_directory(toolkit, linker, context.environment, places)

    for parent in parents or _lasting_directories(context):
        # Makefiles don't quote `$(CUDA_HOME)`, and PATH is split at colons.
        if shlex.quote(parent) != parent or {":", ",", "=", "%"} & set(parent):
            continue
        with contextlib.suppress(OSError, BuildError):
            view = contents.write(parent, make_stub)
            if os.access(f"{view}/bin/{_ANY_COMPILER}", os.X_OK):
                return view
    context.reporter.warn(
        "CMake, make and a patched builder won't get our architectures, cache and fast path, as "
        f"no directory can hold the compilers' proxies; check {tempfile.gettempdir()} and g++"
    )
    return None


def view_of_run(toolkit: Toolkit | None, context: BuildContext) -> str | None:
    """Return the view that an enclosing `run` has made, if it is of this toolkit."""
    view = view_containing(context.environment.get("CUDA_HOME") or "")
    if view is None or not os.path.isdir(view):
        return None
    return view if toolkit is None or behind_proxy(f"{view}/bin/nvcc") == toolkit.nvcc else None


def _script(start: str, called: str, compiler: str) -> str:
    """Return a proxy's text. A build directory may remember it for longer than our Python lasts."""
    python = shlex.quote(sys.executable)
    return (
        "#!/bin/sh\n"
        f'if [ -n "${BYPASS_VARIABLE}" ] || [ ! -x {python} ]; then exec {compiler} "$@"; fi\n'
        f'exec {start} {called} "$@"\n'
    )


def _host_compilers(context: BuildContext) -> dict[str, str]:
    """Map each name by which a build may look for a host compiler on PATH to that compiler."""
    names = list(_HOST_COMPILERS)
    for variable in ("CC", "CXX"):
        for value in (context.environment.get(variable), sysconfig.get_config_var(variable)):
            if value and value.split():
                names.append(split_command(value.split()).compiler)
    compilers = {}
    for name in names:
        found = find_executables(name, context.environment)
        if found and not os.path.dirname(name):
            compilers[name] = found[0]
    return compilers


def _cxx_named_by_path(context: BuildContext) -> str | None:
    """Return the compiler that `CXX` names, if it does so by a path and nothing else."""
    value = context.environment.get("CXX") or ""
    found = find_executables(value, context.environment) if os.path.isabs(value) else []
    return found[0] if found else None


def proxy_for_cxx(view: str, context: BuildContext) -> str | None:
    """Return a view's proxy for a `CXX` that is a path, which no search of PATH would reach."""
    compiler = _cxx_named_by_path(context)
    proxy = f"{view}/bin/cxx/{os.path.basename(compiler or '')}"
    return proxy if behind_proxy(proxy) == compiler else None


def _import_path(context: BuildContext) -> str:
    """Return the directories in which a proxy's Python finds what it needs."""
    directories = [str(Path(__file__).parents[2])]
    psutil = importlib.util.find_spec("psutil")
    if psutil and psutil.origin:
        directories.append(str(Path(psutil.origin).parents[1]))
    if context.framework:
        directories.append(os.path.dirname(context.framework.root))
    return os.pathsep.join(dict.fromkeys(directories))


def _lasting_directories(context: BuildContext) -> Iterator[str]:
    """Yield the places for a view. A build directory may keep its path for the next command."""
    settings = context.settings
    if settings.cache and settings.cache_dir and not permissions.unsafe_reason(settings.cache_dir):
        yield settings.cache_dir
    fallback = temporary_cache()
    if fallback:
        yield fallback


def proxy_variables(view: str, context: BuildContext) -> dict[str, str]:
    """Return the variables under which make, CMake, Meson and a setup.py find a view's proxies."""
    environment = context.environment
    variables = {
        "PATH": os.pathsep.join([f"{view}/bin", *_path_without_views(context)]),
        # A ccache in front of a proxy would answer with an object for other architectures.
        "CCACHE_DISABLE": "1",
    }
    if os.path.exists(f"{view}/bin/nvcc"):
        variables.update(CUDA_HOME=view, CUDA_PATH=view)
        if environment.get("CUDACXX"):
            variables["CUDACXX"] = f"{view}/bin/nvcc"
        # CMake's old FindCUDA takes no launcher. It asks the proxy where its toolkit is, and runs
        # the nvcc in there. Only over wheels is that the view.
        if not os.path.exists(f"{view}/{REAL_BIN}"):
            named = environment.get("CUDA_NVCC_EXECUTABLE")
            if not named or view_containing(named):
                variables["CUDA_NVCC_EXECUTABLE"] = f"{view}/bin/nvcc"
    # These reach a project that names its compilers by their paths.
    for name in ("CMAKE_CUDA_COMPILER_LAUNCHER", "CMAKE_CXX_COMPILER_LAUNCHER"):
        variables[name] = environment.get(name) or any_compiler_script(view)
    for setting in _PATH_SETTINGS:  # a call may run in any directory
        if environment.get(variable_of(setting)):
            variables[variable_of(setting)] = getattr(context.settings, setting)
    return variables


def _path_without_views(context: BuildContext) -> list[str]:
    return [each for each in search_path(context.environment) if not view_containing(each)]


def any_compiler_script(view: str) -> str:
    """Return the path of a view's script that does what `cuda-build-ext compile --` does."""
    return f"{view}/bin/{_ANY_COMPILER}"


def start_session(
    context: BuildContext, forced: str | None, directory: str | None, build_dirs: Iterable[str]
) -> Session:
    """Return a command's session, and outdate what other choices have left in `build_dirs`."""
    settings = context.settings
    lists = [forced, context.requested_architectures]
    gpus = [] if any(lists) else [str(gpu.arch) for gpu in context.gpus]
    flags = [getattr(settings, name) for name in FLAG_SETTINGS]
    # `verify` must see every source, even after an earlier command with `verify`.
    unique = os.urandom(8).hex() if settings.verify else ""
    session = Session(directory, digest_of([lists, gpus, flags, unique])[:16])
    if context.store:
        outputs.outdate(context.store, session.choices, build_dirs)
    return session
