"""A JIT order for a TensorFlow op library."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._config.read import read_environment
from .._model.arch import Arch, canonical
from .._model.errors import BuildError, SettingError
from .._model.release import Release
from .._model.spec import CUDA_SUFFIXES, ExtensionSpec
from .._model.toolchain import Framework
from .request import JitRequest, build_or_load
from .torch import Flags, absolute, split_flags

if TYPE_CHECKING:
    from .._context import BuildContext

_STATIC_RUNTIME = "libcudart_static.a"
_loaded: dict[str, Any] = {}  # by the library's digest


def get_plugin(
    cuda_file: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    verbose: bool = False,
) -> Any:
    """Compile a .cu file, or .cc and .cu files, and return `tf.load_op_library`'s module."""
    try:
        import tensorflow
    except ImportError as error:
        raise BuildError(
            f"TensorFlow can't be imported: {error}", fix="pip install tensorflow"
        ) from error
    sources = absolute(cuda_file)
    if not sources:
        raise SettingError("get_plugin was given no file")
    name = re.sub(r"\W", "_", Path(sources[0]).name.partition(".")[0], flags=re.ASCII)
    flags = split_flags(extra_cflags), split_flags(extra_cuda_cflags)
    request = JitRequest(
        name=name,
        filename=f"{name}.so",
        identity=[
            flags,
            tensorflow.__version__,
            tensorflow.version.GIT_VERSION,
            tensorflow.__file__,
        ],
        sources=sources,
        inline={},
        framework=lambda *_: _framework(tensorflow),
        describe=lambda context, listed: _spec(name, listed, *flags, tensorflow, context),
        gpus=_visible_gpus,
        verbose=verbose,
    )

    def open_library(library: Path) -> Any:
        if library.parent.name not in _loaded:
            _loaded[library.parent.name] = tensorflow.load_op_library(str(library))
        return _loaded[library.parent.name]

    return build_or_load(request, open_library)


def _visible_gpus() -> list[tuple[str, Arch]]:
    from .._probe.gpus import visible_gpus

    return [(gpu.name, gpu.arch) for gpu in visible_gpus(read_environment())]


def _framework(tensorflow: Any) -> Framework:
    config = tensorflow.sysconfig
    flags = config.get_compile_flags()
    standard = re.search(r"std=c\+\+(\d+)", " ".join(flags))
    built_for = " ".join(config.get_build_info().get("cuda_compute_capabilities", ()))
    return Framework(
        name="tensorflow",
        version=tensorflow.__version__,
        root=config.get_lib(),
        cuda=_cuda_release(config),
        cxx_standard=int(standard[1]) if standard else 17,
        include_dirs=tuple(flag[2:] for flag in flags if flag.startswith("-I")),
        library_dirs=(config.get_lib(),),
        defines=(*(flag for flag in flags if flag.startswith("-D")), "-DNDEBUG"),
        nvcc_flags=("--expt-relaxed-constexpr",),
        archs=canonical(map(Arch.from_number, re.findall(r"_(\d{2,3})", built_for))),
        revision=tensorflow.version.GIT_VERSION,
        takes_any_cuda=True,
    )


def _cuda_release(config: Any) -> Release | None:
    """Recent releases leave it out of `get_build_info()`."""
    header = Path(config.get_include(), "third_party/gpus/cuda/cuda_config.h")
    text = header.read_text(errors="replace") if header.is_file() else ""
    found = re.search(r'#define TF_CUDA_VERSION "(\d+(?:\.\d+)?)', text)
    stated = found[1] if found else str(config.get_build_info().get("cuda_version", ""))
    return Release.parse(stated) if re.fullmatch(r"[\d.]+", stated) else None


def _spec(
    name: str,
    sources: tuple[str, ...],
    cflags: tuple[str, ...],
    cuda_cflags: tuple[str, ...],
    tensorflow: Any,
    context: BuildContext,
) -> ExtensionSpec:
    has_cuda = any(each.endswith(CUDA_SUFFIXES) for each in sources)
    libraries = [
        flag[2:] for flag in tensorflow.sysconfig.get_link_flags() if flag.startswith("-l")
    ]
    link_flags = []
    framework = context.framework
    if (
        has_cuda
        and framework
        and framework.cuda
        and context.toolkit.release.major != framework.cuda.major
    ):
        context.reporter.warn(
            f"nvcc is {context.toolkit.release}, and {framework} was built with CUDA "
            f"{framework.cuda}: linking the CUDA runtime statically. The driver must support both"
        )
        # First: TensorFlow's library exports the same functions, and would be bound silently.
        libraries = ["cudart_static", *libraries, "rt", "dl", "pthread"]
        link_flags = [f"-Wl,--exclude-libs,{_STATIC_RUNTIME}"]
    elif has_cuda:
        folders = (each for each in context.toolkit.library_dirs if "stubs" not in each)
        link_flags = [word for each in folders for word in ("-Xlinker", "-rpath", "-Xlinker", each)]
    return ExtensionSpec(
        name=name,
        output="",
        sources=sources,
        macros=("-DGOOGLE_CUDA=1",) if has_cuda else (),
        base_flags=("-fPIC", "-O2", *context.environment.words("CFLAGS")),
        cxx_flags=cflags,
        nvcc_flags=("-O2", *cuda_cflags),
        base_link_flags=("-shared", *context.environment.words("LDFLAGS")),
        libraries=tuple(libraries),
        link_flags=tuple(link_flags),
    )
