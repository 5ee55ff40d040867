"""What the cryptic messages of compilers, the loader and CUDA mean, and what to do about them."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from .._environment import read_environment
from .._errors import BuildError
from . import cxx_runtime
from .cxx_names import TORCH_NAMESPACES, mangled_prefix
from .elf import Elf, read_elf
from .system_packages import SYSTEM_PACKAGES

# Where the package is known, `_run/reinstall.py` puts its own command in the place of these.
REINSTALL = "cuda-build-ext install --no-deps PACKAGE"
REINSTALL_FOR_GPU = "cuda-build-ext install --arch native --no-deps PACKAGE"
_OR_ANOTHER_VERSION = "or use a newer version of the project, or the torch that it was written for"


class Diagnosis(NamedTuple):
    """The likely cause of a known error message, and what to do about it."""

    cause: str
    fix: str


ANOTHER_TORCH = Diagnosis(
    "it was built for another torch or C++ ABI; pip may be reusing a wheel that it cached",
    REINSTALL,
)
# A build puts the command for its own torch and toolkit in the place of this fix.
MIXED_TOOLKIT = Diagnosis(
    "the toolkit's compiler, tools and headers come from different releases",
    "cuda-build-ext doctor  (it gives the command that installs them all from one)",
)
DISK_FULL = Diagnosis(
    "the disk is full: that of the temporary directory, unless a path above says otherwise",
    "free some space, or export TMPDIR as a directory on another disk",
)
# The fields of `cudaDeviceProp` that CUDA 13 removed, with the attribute that replaces each.
_REMOVED_PROPERTIES = {
    "clockRate": "ClockRate",
    "memoryClockRate": "MemoryClockRate",
    "computeMode": "ComputeMode",
    "deviceOverlap": "GpuOverlap",
    "kernelExecTimeoutEnabled": "KernelExecTimeout",
    "maxTexture1DLinear": "MaxTexture1DLinearWidth",
    "singleToDoublePrecisionPerfRatio": "SingleToDoublePrecisionPerfRatio",
}
# By the regular expression of the message. The first that matches counts.
_HINTS = {
    r"No space left on device|Disk quota exceeded"
    # ptxas and fatbinary give no reason.
    r"|ptxas.*Internal error: writing file|fatbinary.*Could not write file": DISK_FULL,
    rf"undefined symbol: (?:{mangled_prefix(TORCH_NAMESPACES)}|_ZNK?St7__cxx11)": ANOTHER_TORCH,
    r"undefined symbol: _Z": Diagnosis(
        "the project declares it, and none of the extension's sources or libraries defines it",
        "cuda-build-ext inspect LIBRARY  (it demangles the name, and looks for a definition)",
    ),
    r"lib(?:c10|torch)\w*\.so: cannot open shared object": Diagnosis(
        "it was imported before torch, which loads that library", "import torch first"
    ),
    r"libcudart\.so\.\d+: cannot open shared object": Diagnosis(
        "it was built for another major version of CUDA than this torch has", REINSTALL
    ),
    r"libcuda\.so\.1: cannot open shared object": Diagnosis(
        "it calls the driver API, and this machine has no NVIDIA driver",
        "load it on a machine with a driver; for Docker, add --gpus all",
    ),
    r"no kernel image is available": Diagnosis(
        "the architectures that it was built for don't cover this GPU",
        REINSTALL_FOR_GPU,
    ),
    r"PTX was compiled with an unsupported toolchain": Diagnosis(
        "nvcc is newer than the driver, and no machine code in the binary fits this GPU",
        f"{REINSTALL_FOR_GPU}  (or: update the driver)",
    ),
    r"Unsupported \.version|CUDA compiler and CUDA toolkit headers are incompatible": MIXED_TOOLKIT,
    r'no suitable conversion function from "(?:const )?__nv_fp[468]x[24]\w*" to "float"': Diagnosis(
        "C++20, which torch needs, reads float2(x) as the initialisation of its first member",
        "write static_cast<float2>(x) in place of float2(x), and likewise for float4",
    ),
    r"error.*\bPFN_cu[A-Za-z0-9]+(?:_v\d)?\b": Diagnosis(
        "CUDA 13 has the driver's function types only with a version, and has changed some",
        "write the name that cudaTypedefs.h has, such as PFN_cuMemAdvise_v12020, and ask "
        "cudaGetDriverEntryPointByVersion for that version",
    ),
    r"guts::to_string\(.*unsafeGetTensorImpl": Diagnosis(
        "torch's optimizers now find a parameter's state by its address, not by a string",
        "write p.unsafeGetTensorImpl() without c10::guts::to_string around it",
    ),
    **{
        rf"[ '](?:{package.headers})(?:: No such file|' file not found)": Diagnosis(
            f"the project needs the headers of {package.name}, which are not installed",
            package.install_command,
        )
        for package in SYSTEM_PACKAGES
    },
    r"\bTHC?/TH\w+\.(?:h|cuh)\b.*(?:No such file|not found)"
    r"|\bTH(?:Cuda|Float|Double|Long|Int|Byte)\w*Tensor"
    r"|\bTHC(?:Numerics|DeviceTensor)": Diagnosis(
        "the source uses THC's tensors or kernels, an API that torch removed in 1.11",
        "take an at::Tensor, and write t.size(i), t.data_ptr<float>() and t.resize_(…) in place "
        f"of THCudaTensor_size, _data and _resize; {_OR_ANOTHER_VERSION}",
    ),
    # The toolkit's CUB is in an inline namespace, which an old copy lacks.
    r'(?s)^(?=.*"cub::CUB_\w+::(\w+)\()(?=.*function "cub::\1\()': Diagnosis(
        "the project has an old copy of CUB, which clashes with the one that torch includes",
        'write #include <cub/cub.cuh> in place of #include "cub/cub.cuh", and delete that copy',
    ),
    r"DeprecatedTypeProperties.*ScalarType": Diagnosis(
        "the source passes tensor.type() where torch now takes a dtype",
        "write tensor.scalar_type() in its place",
    ),
    r"\btexture\b.* (?:is not a template|does not name a type)"
    r"|error:.*\bcuda(?:Unb|B)indTexture": Diagnosis(
        "CUDA 12 removed texture references",
        "pass the kernel a cudaTextureObject_t from cudaCreateTextureObject, and write "
        "tex1Dfetch<float>(object, i); for plain memory, pass the pointer and write __ldg(p + i)",
    ),
    r"'(?:shfl|vote)\S*' without '\.sync'"
    r'|identifier "__(?:shfl(?:_up|_down|_xor)?|any|all|ballot)" is undefined': Diagnosis(
        "from compute capability 7.0 a warp's threads can diverge, so its intrinsics need a mask",
        "write __shfl_down_sync(mask, …), __ballot_sync(mask, …) and so on; the mask is "
        "0xffffffff only where all 32 threads reach the call",
    ),
    **{
        rf"cudaDeviceProp.* has no member (?:named )?.{field}\b": Diagnosis(
            f"CUDA 13 removed cudaDeviceProp.{field}",
            f"write int value; cudaDeviceGetAttribute(&value, cudaDevAttr{attribute}, device);",
        )
        for field, attribute in _REMOVED_PROPERTIES.items()
    },
    r"dynamic exception specifications": Diagnosis(
        "C++17 removed throw(…) from declarations, and torch needs that standard or a later one",
        "delete the throw(…)",
    ),
    r"(?:reference to .|\")"
    r"(?:byte|size|data|span|clamp|gcd|lcm|midpoint|any|apply). is ambiguous": Diagnosis(
        "the standard that torch needs has this name in std, whose names the source uses bare",
        "write :: before the project's own name, or remove `using namespace std`",
    ),
    r"\b(?:torch/(?:extension|torch|types|library|script|all|python)|ATen/ATen)\.h\b"
    r".*(?:No such file|file not found)": Diagnosis(
        "every torch has this header, so torch's include directories are missing from the command",
        "make the extension with CppExtension or CUDAExtension",
    ),
    r"\bpybind11/\w+\.h.*(?:No such file|file not found)": Diagnosis(
        "neither torch's include directories nor the project's have this header of pybind11",
        "correct the #include; or for conda's torch: conda install -c conda-forge pybind11",
    ),
    r"\b(?:cudnn\w*|nccl)\.h\b.*(?:No such file|file not found)": Diagnosis(
        "the extension doesn't use CUDA, or neither the toolkit nor NVIDIA's wheels have it",
        "use CUDAExtension or with_cuda=True; for conda's torch: "
        "conda install -c conda-forge cudnn nccl",
    ),
    r"\b(?:ATen|c10|torch)/[\w/]+\.(?:h|cuh)\b.*(?:No such file|file not found)": Diagnosis(
        "this torch has no such header: it is an API that torch removed, or added later",
        f"correct the #include; {_OR_ANOTHER_VERSION}",
    ),
    r'namespace "(?:at|c10|torch)(?:::[\w:]+)?" has no member'
    r"|is not a member of .(?:at|c10|torch)\b": Diagnosis(
        "torch declares no such name here: it is misspelled, its header isn't included, or it is "
        "an API that torch removed",
        f"correct the source; {_OR_ANOTHER_VERSION}",
    ),
    r'namespace "(?:cub|thrust)\b[\w:]*" has no member': Diagnosis(
        "its header isn't included, or it is one of the names that CUDA 13 removed from CUB and "
        "Thrust",
        "correct the source, or use a torch and a toolkit with CUDA 12",
    ),
    r"\bPython\.h.*(?:No such file|file not found)": Diagnosis(
        "Python's headers are not installed",
        "apt install python{}.{}-dev".format(*sys.version_info),
    ),
    r"\bcu(?:blas\w*|sparse|solver\w*)\.h.*(?:No such file|file not found)": Diagnosis(
        "neither the toolkit nor torch's NVIDIA wheels have the math libraries' headers",
        "conda install -c conda-forge cuda-libraries-dev  (or install the full toolkit)",
    ),
    r"unsupported (?:GNU|clang) version": Diagnosis(
        "the host compiler is too new for this nvcc",
        "cuda-build-ext doctor  (it names a compiler that fits)",
    ),
    r"out of memory allocating|virtual memory exhausted|LLVM ERROR: out of memory": Diagnosis(
        "the compiler ran out of memory", "export MAX_JOBS=1, or raise the memory limit"
    ),
}
_MISSING_VERSION = re.compile(
    r"version .((?:GLIBCXX|CXXABI)_[\d.]+). not found(?: \(required by (.+)\))?"
)


def diagnose(message: str) -> Diagnosis | None:
    """Return the first hint that matches this message, if any."""
    # A template's name can fill megabytes, and every pattern matches near a line's start.
    text = "\n".join(line[:1000] for line in message.splitlines()[:200])
    missing = _MISSING_VERSION.search(text)
    if missing:
        binary = None
        with contextlib.suppress(OSError, ValueError, BuildError):
            binary = read_elf(missing[2] or "")
        needed = binary.versions_needed().get(cxx_runtime.CXX_RUNTIME, []) if binary else []
        return old_cxx_runtime([missing[1], *needed], binary)
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, text)), None)


def old_cxx_runtime(versions: Iterable[str], binary: Elf | None) -> Diagnosis:
    """Explain that Python's libstdc++ lacks some of the symbol versions that a binary needs."""
    newer = cxx_runtime.find_with(versions, binary, read_environment())
    fixes = [cxx_runtime.preload_command(newer) if newer else REINSTALL]
    if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")):
        fixes.append("(or: conda install -c conda-forge libstdcxx)")
    return Diagnosis(
        "the libstdc++ that Python loaded, often conda's, is older than the compiler's",
        "  ".join(fixes),
    )


def format_diagnosis(found: Diagnosis) -> str:
    """Return the lines to add to an error's message."""
    return f"\n  cause: {found.cause}\n  fix:  {found.fix}"


def explanation(message: str) -> str:
    """Return the lines to add to an error at import or launch, or "" if it isn't a known one."""
    found = diagnose(message)
    return format_diagnosis(found) if found else ""
