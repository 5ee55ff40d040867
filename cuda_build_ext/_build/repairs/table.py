"""Every repair. `matching.py` finds those that fit an error.

Each repair keeps the meaning that the source had when it was written. The headers that repairs
name are in `include/`. An error that can't be repaired so belongs in `_binary/hints.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..._plan.commands import CompileCommand
from . import driver_typedefs


@dataclass(frozen=True)
class Repair:
    """A known error, the change to the commands that fixes it, and the edit to recommend."""

    name: str  # stored in the cache and in build records
    cause: str
    edit: str  # what the project should change, so that it needs no repair
    # It fits an error that says one of these names is undeclared, or that matches this message.
    undeclared: str = ""
    message: str = ""
    includes: tuple[str, ...] = ()  # headers to add; see placement.py
    directory: str = ""  # under `include/`; its headers are used where the real ones are missing
    generate: Callable[[CompileCommand], str] | None = None  # makes a header that is read first
    defines: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    cuda_13_flags: tuple[str, ...] = ()  # for nvcc, from the version that changed their defaults
    drops: str = ""  # a pattern for the arguments to take out of each command
    at_link: bool = False  # the link reports it, so it applies to all of an extension
    is_for_toolkit: bool = False  # the source isn't at fault, so it applies with repairs off too


def _not_found(header: str) -> str:
    """Return a pattern for a compiler's message that it can't find a header."""
    return rf"[ '\"](?:{header})(?:: No such file|' file not found)"


def _renamed(old: str, new: str, owner: str) -> Repair:
    """Make a repair that defines an old name as its new one."""
    cause = f"the source uses {old}, an API that {owner} removed"
    return Repair(old, cause, f"write {new} in its place", old, defines=(f"{old}={new}",))


def _includes(owner: str, prefix: str, headers: dict[str, str]) -> Iterator[Repair]:
    """Make a repair for each header, from the names that it declares."""
    for header, names in headers.items():
        yield Repair(
            f"include-{header}",
            f"the source relies on {owner} to include <{header}> for it",
            f"add #include <{header}>",
            undeclared=f"{prefix}(?:{'|'.join(names.split())})",
            includes=(header,),
        )


def _now_in_std(name: str, header: str) -> Repair:
    """Make a repair for something that `c10::guts` had until C++17 brought it."""
    return Repair(
        f"guts-{name}",
        f"the source uses c10::guts::{name}, an API that torch removed",
        f"write std::{name} in its place",
        f"(?:c10::)?guts::{name}",
        generate=lambda _: f"#include <{header}>\nnamespace c10::guts {{ using std::{name}; }}\n",
    )


_THC_NAMES = (
    r"THCState\w*|THCudaCheck(?:Warn)?|THCublasCheck|THCuda(?:Malloc|Free)"
    r"|THCudaBlas_[SD](?:gemm(?:(?:Strided)?Batched)?|gemv|ger)|TH(?:Assert|ArgCheck|Error)"
)
_HALF = r"\b__(?:half2?|nv_bfloat162?)\b"
_NEW_IN_GLIBC = r"\b(?:cospi|sinpi|rsqrt)f?\b"
_COMPARISONS = ("EQ", "NE", "LE", "LT", "GE", "GT")
_CHECK_MACROS = (
    *(f"CHECK_{comparison}" for comparison in _COMPARISONS),
    *(f"DCHECK_{comparison}" for comparison in _COMPARISONS),
    "CHECK_NOTNULL",
)

_LANGUAGE = (
    # It is first, as its macro must end before any other header is read.
    Repair(
        "lerp",
        "C++20, which torch needs, has a lerp() of its own that clashes with the project's",
        "rename the project's lerp, or move it into a namespace",
        message=r"\blerp\b.*(?:conflicts|already been|redecl|ambiguous)"
        r"|(?:ambiguous|overloaded|redefinition|conflict).*\blerp\b",
        includes=("repairs/lerp.h",),
        defines=("lerp=lerp_of_cxx20",),
    ),
    Repair(
        "char8_t",
        'in C++20, which torch needs, u8"…" is no longer made of char',
        "take the u8 off the literal",
        message=r"(?:conver|initializ|incompatible).*char8_t|char8_t.*(?:conver|initializ|incompat)",
        cxx_flags=("-fno-char8_t",),
    ),
)
_TORCH = (
    Repair(
        "dispatch-type",
        "the source passes tensor.type() to AT_DISPATCH, an API that torch removed",
        "write tensor.scalar_type() in its place",
        message=r"(?s)DeprecatedTypeProperties.*ScalarType.*(?:the_type|DISPATCH|scalar_type\()",
        includes=("repairs/dispatch_type.h",),
    ),
    _renamed("AT_CHECK", "TORCH_CHECK", "torch"),
    _renamed("AT_WARN", "TORCH_WARN", "torch"),
    *(_renamed(old, f"TORCH_{old}", "torch") for old in _CHECK_MACROS),
    *(
        Repair(
            old,
            f"the source uses {old}, an API that torch removed",
            f"write {new} in its place",
            old,
            includes=(f"repairs/{old.lower()}.h",),
        )
        for old, new in (
            ("AT_ASSERTM", "TORCH_INTERNAL_ASSERT"),
            ("AT_ERROR", "TORCH_CHECK(false, …)"),
            ("AT_INDEX_ERROR", "TORCH_CHECK_INDEX(false, …)"),
        )
    ),
    Repair(
        "thc-headers",
        "the source includes THC, an API that torch removed in 1.11",
        "include ATen/cuda/CUDAContext.h in its place",
        message=_not_found(
            r"THC/THC(?:General|Blas)?\.h|THC/THC(?:Atomics|DeviceUtils)\.cuh|TH/TH(?:Blas)?\.h"
        ),
        directory="thc",
    ),
    Repair(
        "thc-names",
        "the source calls THC, an API that torch removed in 1.11",
        "use C10_CUDA_CHECK, at::cuda::getCurrentCUDAStream and c10::cuda::CUDACachingAllocator",
        _THC_NAMES,
        includes=("THC/THC.h",),
        directory="thc",
    ),
    Repair(
        "thc-ceil-div",
        "the source uses THCCeilDiv or THCRoundUp, which torch removed in 1.11",
        "write at::ceil_div or at::round_up, from ATen/ceil_div.h",
        "THCCeilDiv|THCRoundUp",
        includes=("repairs/thc_ceil_div.h",),
    ),
    Repair(
        "th-blas",
        "the source calls TH's BLAS, an API that torch removed",
        "write the tensors' addmm_, addmv_, addr_, add_ or copy_",
        "TH(?:Float|Double)Blas_(?:gemm|gemv|ger|axpy|copy)",
        includes=("repairs/th_blas.h",),
    ),
    Repair(
        "torch-linalg",
        "the source uses torch::linalg, an API that torch removed in 2.6",
        "write torch::linalg_NAME for torch::linalg::NAME",
        r"torch::linalg(?:::\w+)?",
        message=_not_found(r"torch/linalg\.h"),
        includes=("torch/linalg.h",),
        directory="linalg",
    ),
    Repair(
        "guts-to_string",
        "the source uses c10::guts::to_string, an API that torch removed",
        "write std::to_string for a number, and c10::str for anything else",
        "(?:c10::)?guts::to_string",
        includes=("repairs/guts_to_string.h",),
    ),
    *(
        _now_in_std(name, "type_traits")
        for name in ("bool_constant", "conjunction", "disjunction", "negation", "void_t")
    ),
    _now_in_std("apply", "tuple"),
    _now_in_std("invoke", "functional"),
    Repair(
        "moved-headers",
        "the source includes a header that torch has moved",
        "include ATen/cuda/CUDAGeneratorImpl.h, c10/cuda/CUDAGuard.h or c10/cuda/CUDAStream.h",
        message=_not_found(r"ATen/(?:CUDAGeneratorImpl|cuda/CUDA(?:Guard|Stream))\.h"),
        directory="moved",
    ),
    Repair(
        "removed-headers",
        "the source includes a header that torch removed",
        "delete the #include of ATen/NamedTensorUtils.h or ATen/cudnn/Exceptions.h",
        message=_not_found(r"ATen/(?:NamedTensorUtils|cudnn/Exceptions)\.h"),
        directory="moved",
    ),
    Repair(
        "half-operators",
        "torch's flags, such as -D__CUDA_NO_HALF_OPERATORS__, switch off the operators and "
        "conversions of __half and __nv_bfloat16",
        "add -U__CUDA_NO_HALF_OPERATORS__, -U__CUDA_NO_HALF2_OPERATORS__, "
        "-U__CUDA_NO_HALF_CONVERSIONS__ and -U__CUDA_NO_BFLOAT16_CONVERSIONS__ to nvcc's flags",
        message=rf"no operator .*\n\s*operand types are: .*{_HALF}"
        rf"|no (?:suitable (?:conversion function|constructor)|instance of constructor) .*{_HALF}",
        drops=r"-D__CUDA_NO_(?:HALF2?|BFLOAT162?)_(?:OPERATORS|CONVERSIONS)__",
    ),
)
_CUDA = (
    Repair(
        "template-kernels",
        "a template kernel is probably launched in one file and instantiated in another, which "
        "CUDA 13 refuses by default",
        "add -static-global-template-stub=false to nvcc's flags",
        # The symbol is a template's that returns void. GNU ld gives it mangled, and lld doesn't.
        message=r"(?:hidden|internal) symbol (?:.*_Z\w+I\w+Ev|.*void .*<).* isn't defined"
        r"|undefined hidden symbol: (?:_Z\w+I\w+Ev|void .*<)",
        cuda_13_flags=("-static-global-template-stub=false",),
        at_link=True,
    ),
    _renamed("cudaThreadSynchronize", "cudaDeviceSynchronize", "CUDA 13"),
    _renamed("cudaThreadExit", "cudaDeviceReset", "CUDA 13"),
    Repair(
        "driver-typedefs",
        "CUDA 13 removed the driver's PFN_ types that have no version in their names",
        "write the name that cudaTypedefs.h has, such as PFN_cuTensorMapEncodeTiled_v12000, or "
        "update the project's copy of CUTLASS",
        "PFN_cu[A-Za-z0-9]+",
        generate=driver_typedefs.header_for,
    ),
    Repair(
        "glibc-math",
        "this toolkit's math headers clash with those of a newer C library",
        "use CUDA 13.0 or newer with glibc 2.41, and 13.2 or newer with a later glibc",
        message=rf"exception specif.*{_NEW_IN_GLIBC}|{_NEW_IN_GLIBC}.*exception specif",
        directory="glibc",
        is_for_toolkit=True,
    ),
    Repair(
        "nvtx-of-cccl",
        "Thrust and CUB now include NVTX 3, which clashes with the project's own copy of NVTX",
        "add -DCCCL_DISABLE_NVTX to the flags",
        message=r"^(?!.*(?:No such file|file not found)).*(?:nvtx3|NVTX version 3)",
        defines=("CCCL_DISABLE_NVTX",),
    ),
    Repair(
        "nvtx-headers",
        "NVTX 2 left the toolkit in CUDA 12.9",
        "include the header from nvtx3/",
        message=_not_found(r"nvToolsExt(?:Cuda|CudaRt|Sync)?\.h"),
        directory="nvtx",
    ),
    Repair(
        "nvtx-library",
        "NVTX 2 left the toolkit in CUDA 12.9, and NVTX 3 has no library",
        "take nvToolsExt out of the libraries",
        message=r"(?:cannot find|unable to find library) -lnvToolsExt\b",
        drops="-lnvToolsExt",
        at_link=True,
    ),
)
_CCCL = (
    Repair(
        "cub-operators",
        "CCCL 3, in CUDA 13, removed cub::Sum, cub::Max and the other function objects",
        "write cuda::std::plus<> and its kin; for Min and Max, write a function object that "
        "returns b < a ? b : a or b > a ? b : a, as cuda::minimum and cuda::maximum differ on NaN",
        "cub::(?:Sum|Difference|Division|Max|Min|Equality|Inequality)",
        includes=("repairs/cub_operators.h",),
    ),
    Repair(
        "cub-intrinsics",
        "CCCL 3, in CUDA 13, removed cub::LaneId, cub::CTA_SYNC and the other intrinsics",
        "write cuda::ptx::get_sreg_laneid, __syncthreads, __syncwarp and so on; __any_sync and its "
        "kin take the mask first",
        "cub::(?:LaneId|WarpId|LaneMask[LG][te]|CTA_SYNC(?:_AND|_OR)?"
        "|WARP_(?:SYNC|ANY|ALL|BALLOT)|SHFL_IDX_SYNC)",
        includes=("repairs/cub_intrinsics.h",),
    ),
    Repair(
        "cub-iterators",
        "CCCL 3, in CUDA 13, removed CUB's iterators",
        "write thrust::counting_iterator, thrust::transform_iterator<Op, Input, Value, Value> and "
        "so on, and pass thrust::device to any Thrust algorithm that takes one",
        "cub::(?:(?:Counting|Constant|Transform)Input|DiscardOutput)Iterator",
        includes=("repairs/cub_iterators.h",),
    ),
    Repair(
        "cub-utilities",
        "CCCL 3, in CUDA 13, removed CUB_MAX, cub::FpLimits and the other small utilities",
        "write out the expression, such as b > a ? b : a for CUB_MAX(a, b); for FpLimits, write "
        "max() and lowest() of cuda::std::numeric_limits",
        "CUB_(?:MAX|MIN|QUOTIENT_(?:FLOOR|CEILING)|ROUND_(?:UP|DOWN)_NEAREST)"
        "|cub::(?:FpLimits|DivideAndRoundUp)",
        includes=("repairs/cub_utilities.h",),
    ),
    Repair(
        "thrust-functional",
        "CCCL 3, in CUDA 13, removed thrust::unary_function, binary_function and identity",
        "drop the base class, and let operator() return its result type; for identity<T>, write a "
        "function object that converts to T",
        "thrust::(?:unary_function|binary_function|identity)",
        includes=("repairs/thrust_functional.h",),
    ),
)
# It comes before the other headers, which may call what its macro holds back.
_ATOMIC_ADD = Repair(
    "atomic-add",
    "the project defines atomicAdd for double, which CUDA has from compute capability 6.0",
    "put that definition under #if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600",
    message=r'"atomicAdd\(double \*, double\)" has already been defined',
    includes=("repairs/atomic_add.h",),
    defines=("__SM_60_ATOMIC_FUNCTIONS_H__",),
)
_C_HEADERS = {
    "cstdint": r"u?int(?:_least|_fast)?\d+_t u?int(?:ptr|max)_t U?INT\d+_(?:MAX|MIN|C) SIZE_MAX",
    "cstddef": "size_t ptrdiff_t nullptr_t offsetof",
    "cstdio": "f?printf sn?printf stderr stdout FILE",
    "cstring": "mem(?:cpy|set|cmp|move) str(?:len|n?cmp|n?cpy)",
    "cstdlib": "getenv atoi exit abort EXIT_(?:FAILURE|SUCCESS)",
    "cassert": "assert",
    "cfloat": "(?:FLT|DBL)_(?:MAX|MIN|EPSILON)",
    "climits": "U?(?:INT|L?LONG|SHRT|CHAR)_(?:MAX|MIN) CHAR_BIT",
}
_CXX_HEADERS = {
    "algorithm": r"(?:stable_)?sort (?:find|count|copy|remove)(?:_if)? (?:all|any|none)_of "
    r"(?:min|max)_element (?:lower|upper)_bound transform fill(?:_n)? copy_n reverse unique clamp "
    "for_each",
    "array": "array",
    "atomic": "atomic",
    "chrono": "chrono",
    "functional": "function bind reference_wrapper",
    "iomanip": "setw setprecision setfill",
    "iostream": "cout cerr endl",
    "limits": "numeric_limits",
    "map": "map",
    "memory": "(?:unique|shared|weak)_ptr make_(?:unique|shared)",
    "mutex": "mutex lock_guard unique_lock once_flag call_once",
    "numeric": "accumulate iota partial_sum",
    "optional": "optional nullopt",
    "random": r"mt19937\w* random_device \w+_distribution",
    "set": "set",
    "sstream": "[io]?stringstream",
    "stdexcept": "(?:runtime|logic|length|domain)_error invalid_argument out_of_range",
    "string": "string to_string",
    "thread": "thread this_thread",
    "tuple": "tuple make_tuple tie",
    "unordered_map": "unordered_map",
    "unordered_set": "unordered_set",
    "utility": "pair make_pair exchange as_const",
    "vector": "vector",
}
_THRUST_HEADERS = {
    "thrust/binary_search.h": "(?:lower|upper)_bound binary_search",
    "thrust/copy.h": "copy(?:_if|_n)?",
    "thrust/count.h": "count(?:_if)?",
    "thrust/device_ptr.h": "device_ptr device_pointer_cast",
    "thrust/device_vector.h": "device_vector",
    "thrust/execution_policy.h": "device host seq cuda(?:::par)?",
    "thrust/extrema.h": "(?:min|max|minmax)_element",
    "thrust/fill.h": "fill(?:_n)?",
    "thrust/for_each.h": "for_each(?:_n)?",
    "thrust/functional.h": "plus minus multiplies less greater equal_to maximum minimum",
    "thrust/gather.h": "gather",
    "thrust/host_vector.h": "host_vector",
    "thrust/pair.h": "pair make_pair",
    "thrust/reduce.h": "reduce(?:_by_key)?",
    "thrust/remove.h": "remove(?:_copy)?(?:_if)?",
    "thrust/scan.h": "(?:in|ex)clusive_scan(?:_by_key)?",
    "thrust/scatter.h": "scatter",
    "thrust/sequence.h": "sequence",
    "thrust/sort.h": "(?:stable_)?sort(?:_by_key)?",
    "thrust/transform.h": "transform",
    "thrust/transform_reduce.h": "transform_reduce",
    "thrust/tuple.h": "tuple make_tuple get tie",
    "thrust/unique.h": "unique(?:_by_key|_copy)?",
    **{
        f"thrust/iterator/{kind}_iterator.h": f"(?:make_)?{kind}_iterator"
        for kind in "constant counting discard permutation reverse transform zip".split()
    },
}
_CUB_HEADERS = {"cub/cub.cuh": "(?:Block|Warp|Device)(?:Reduce|Scan|Load|Store|RadixSort|Select)"}
_TORCH_HEADERS = {
    "ATen/AccumulateType.h": "at::acc_type",
    "ATen/Dispatch.h": r"AT_DISPATCH_(?:ALL|FLOATING|INTEGRAL|COMPLEX)_\w+",
    "ATen/Parallel.h": "at::parallel_(?:for|reduce) at::get_(?:num_threads|thread_num)",
    "ATen/TensorUtils.h": r"at::TensorArg at::check(?:AllSameGPU|AllSameType|Contiguous)",
    "ATen/ceil_div.h": "at::ceil_div at::round_up",
    "ATen/cuda/Atomic.cuh": "gpuAtomicAdd(?:NoReturn)?",
    "ATen/cuda/CUDAContext.h": r"at::cuda::get(?:Current|Default)\w+ AT_CUDA_CHECK",
    "c10/cuda/CUDAException.h": "C10_CUDA_(?:KERNEL_LAUNCH_)?CHECK",
    "c10/cuda/CUDAGuard.h": "(?:at|c10)::cuda::(?:Optional)?CUDA(?:Stream)?Guard",
    "c10/cuda/CUDAStream.h": "c10::cuda::(?:get(?:Current|Default))?CUDAStream",
}

# By name, in the order in which they are applied.
REPAIRS = {
    repair.name: repair
    for repair in (
        *_LANGUAGE,
        _ATOMIC_ADD,
        *_includes("another header", "(?:std::)?", _C_HEADERS),
        *_includes("another header", "std::", _CXX_HEADERS),
        *_includes("another header of Thrust", "thrust::", _THRUST_HEADERS),
        *_includes("another header", "cub::", _CUB_HEADERS),
        *_includes("another header of torch", "", _TORCH_HEADERS),
        *_CCCL,
        *_TORCH,
        *_CUDA,
    )
}


def repairs_named(names: Iterable[str]) -> list[Repair]:
    """Return the repairs with these names. The cache may hold names that this version lacks."""
    return [REPAIRS[name] for name in names if name in REPAIRS]
