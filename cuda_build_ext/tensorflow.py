"""Compile and load TensorFlow ops at run time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import BuildError, SettingError
from ._jit.finding import find_or_build
from ._jit.request import JitRequest, Strings, absolute, split_flags
from ._request import ExtensionSpec, rpath_flags, uses_cuda
from ._toolchain.architectures import Arch, canonical
from ._toolchain.torch_install import Framework
from ._version import Version

if TYPE_CHECKING:
    from ._build.context import BuildContext

__all__ = ["get_plugin"]


def get_plugin(
    cuda_file: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    extra_cflags: Strings = None,
    extra_cuda_cflags: Strings = None,
    verbose: bool = False,
) -> Any:
    """Compile TensorFlow ops, and load them. It needs no torch, and no GPU to build.

    TensorFlow refuses to register an op twice, so an edited source needs a new process.

    Args:
        cuda_file: A `.cu` file, or a list of C++ and CUDA files.
        extra_cflags: Flags for C++ sources.
        extra_cuda_cflags: Flags for nvcc.
        verbose: Print progress and the compilers' warnings.

    Returns:
        The module that `tf.load_op_library` gives.

    Raises:
        CompileError: A compiler or the linker failed.
        BuildError: TensorFlow, a source or a compiler is missing.
    """
    try:
        import tensorflow as tf
    except ImportError as error:
        raise BuildError(
            f"TensorFlow can't be imported: {error}", fix="pip install tensorflow"
        ) from error
    sources = absolute(cuda_file)
    if not sources:
        raise SettingError("get_plugin was given no file")
    name = re.sub(r"\W", "_", Path(sources[0]).name.partition(".")[0], flags=re.ASCII)
    cflags, cuda_cflags = split_flags(extra_cflags), split_flags(extra_cuda_cflags)
    request = JitRequest(
        name=name,
        kind="tensorflow",
        framework_id=f"tensorflow {tf.__version__} {tf.version.GIT_VERSION} {tf.__file__}",
        options={"extra_cflags": cflags, "extra_cuda_cflags": cuda_cflags},
        sources=sources,
        inline={},
        describe_framework=lambda environment, settings: _describe_tensorflow(tf),
        make_spec=partial(_make_spec, name, cflags, cuda_cflags, tf.sysconfig.get_link_flags()),
        verbose=verbose,
    )
    return find_or_build(request).load()


def _describe_tensorflow(tf: Any) -> Framework:
    """Describe the imported TensorFlow."""
    config = tf.sysconfig
    flags = config.get_compile_flags()
    standard = re.search(r"std=c\+\+(\d+)", " ".join(flags))
    built_for = " ".join(config.get_build_info().get("cuda_compute_capabilities", ()))
    return Framework(
        name="tensorflow",
        version=tf.__version__,
        root=config.get_lib(),
        cuda=_cuda_version(config),
        cxx_standard=int(standard[1]) if standard else 17,
        include_dirs=tuple(flag[2:] for flag in flags if flag.startswith("-I")),
        library_dirs=(config.get_lib(),),
        defines=(*(flag for flag in flags if flag.startswith("-D")), "-DNDEBUG"),
        nvcc_flags=("--expt-relaxed-constexpr",),
        archs=canonical(map(Arch.from_number, re.findall(r"_(\d{2,3})", built_for))),
        revision=tf.version.GIT_VERSION,
        takes_any_cuda=True,
    )


def _cuda_version(config: Any) -> Version | None:
    """Return TensorFlow's CUDA version, which recent ones leave out of `get_build_info()`."""
    header = Path(config.get_include(), "third_party/gpus/cuda/cuda_config.h")
    text = header.read_text(errors="replace") if header.is_file() else ""
    found = re.search(r'#define TF_CUDA_VERSION "(\d+(?:\.\d+)?)', text)
    stated = found[1] if found else str(config.get_build_info().get("cuda_version", ""))
    return Version.parse(stated) if re.fullmatch(r"[\d.]+", stated) else None


def _make_spec(
    name: str,
    cflags: tuple[str, ...],
    cuda_cflags: tuple[str, ...],
    tf_link_flags: list[str],
    sources: tuple[str, ...],
    context: BuildContext,
) -> ExtensionSpec:
    """Describe the op library. It gets its own CUDA runtime if TensorFlow's major differs."""
    has_cuda = uses_cuda(sources)
    tf = context.framework
    libraries = [flag[2:] for flag in tf_link_flags if flag.startswith("-l")]
    link_flags = rpath_flags(context.toolkit.runtime_dirs if has_cuda else ())
    if has_cuda and tf and tf.cuda and context.toolkit.release.major != tf.cuda.major:
        context.reporter.warn(
            f"nvcc is {context.toolkit.release}, and {tf} was built with CUDA "
            f"{tf.cuda}: linking the CUDA runtime statically. The driver must support both"
        )
        # TensorFlow's library exports the runtime's functions too, so ours must come before it.
        libraries = ["cudart_static", *libraries, "rt", "dl", "pthread"]
        link_flags = ("-Wl,--exclude-libs,libcudart_static.a",)
    return ExtensionSpec(
        name=name,
        output="",
        sources=sources,
        macros=("-DGOOGLE_CUDA=1",) if has_cuda else (),
        base_flags=("-O2",),
        cxx_flags=cflags,
        nvcc_flags=("-O2", *cuda_cflags),
        libraries=tuple(libraries),
        link_flags=link_flags,
    )
