"""What the fast path has been shown to be safe for. All else is compiled the plain way."""

from __future__ import annotations

import re

from .._model.nvcc_args import host_flags, parse_nvcc_args
from .._model.plan import CompileCommand
from .._model.release import Release

CHECKED_RELEASES = frozenset(
    map(Release.parse, ("12.8", "12.9", "13.0", "13.1", "13.2", "13.3", "13.4", "13.5"))
)
CXX_SUFFIXES = (".cpp", ".cc", ".cxx")

_NVCC_OPTIONS = frozenset(
    """
    -D -U -I -isystem -include -O -std -gencode -arch -code -ccbin -t -Xcompiler -Xptxas -Xfatbin
    -maxrregcount -ftz -prec-div -prec-sqrt -fmad -default-stream -compress-mode -diag-suppress
    -static-global-template-stub -Werror -w --disable-warnings -m64 -g --debug
    --expt-relaxed-constexpr -expt-relaxed-constexpr --expt-extended-lambda -expt-extended-lambda
    --extended-lambda -extended-lambda --use_fast_math -use_fast_math -lineinfo --generate-line-info
    --resource-usage -res-usage --restrict -restrict --extra-device-vectorization
    -Wno-deprecated-gpu-targets --Wno-deprecated-gpu-targets -Wno-deprecated-declarations
    --Wno-deprecated-declarations
    """.split()
)
_HOST_FLAG = re.compile(
    r"""-[DUI].* | -isystem.* | -iquote.* | -include | -B.* | -O\w* | -std=.* | -m[\w=.+-]+
      | -W(?![alp],).* | -Wp,-[DU][^,]* | -w | -pedantic | -pthread | -pipe | -g[012]?
      | -f(?:no-)?(?: PIC | pic | openmp | fast-math | math-errno | wrapv | strict-overflow
          | strict-aliasing | visibility.* | stack-protector.* | stack-clash-protection
          | cf-protection.* | diagnostics-.* | message-length=.* | omit-frame-pointer | plt
          | function-sections | data-sections | unroll-loops | tree-vectorize
          | semantic-interposition | asynchronous-unwind-tables
          | (?:debug|file|macro)-prefix-map=.*)
      | -fexceptions | [^-@].*
    """,
    re.VERBOSE | re.DOTALL,
)


def objection(compile: CompileCommand) -> str | None:
    if compile.compiler.family != "gcc":
        return "the host compiler is not GCC"
    flags = list(compile.flags)
    if compile.toolkit is None:
        if not compile.source.endswith(CXX_SUFFIXES):
            return "it is not a C++ source"
    else:
        if compile.toolkit.release not in CHECKED_RELEASES:
            return f"it has not been checked with nvcc {compile.toolkit.release}"
        options = parse_nvcc_args(flags)
        for option in options:
            is_diagnostic = option.name == "-Xcudafe" and re.fullmatch(
                r"--d(?:iag|isplay)\S*", option.value
            )
            if option.name not in _NVCC_OPTIONS and not is_diagnostic:
                return f"it has not been checked with {' '.join(option.words)}"
        flags = host_flags(options)
    unknown = next((flag for flag in flags if not _HOST_FLAG.fullmatch(flag)), None)
    return unknown and f"it has not been checked with {unknown}"
