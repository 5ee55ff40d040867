"""Judge from the compilers' own output whether a source's kernels can be deferred."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .guard import placeholder_id
from .ptx import Module

RUNTIME_SOURCE = Path(__file__).with_name("runtime.c")

_CUDA_RUNTIME_FUNCTION = re.compile(r"(?:__)?cuda[A-Z]")
# These functions of the CUDA runtime take neither a kernel nor a device variable. The driver's
# functions take only handles, and those come from functions that `runtime.c` intercepts.
_UNCONCERNED = re.compile(
    r"""__cuda(?:(?:Push|Pop)CallConfiguration|InitModule|RegisterFatBinaryEnd|UnregisterFatBinary)
      | cuda(?!\w*Symbol)(?:
          Malloc\w*|Free\w*|Mem\w*|Host\w*|Pointer\w*|Ipc\w*|Array\w*|Stream\w*|Event\w*|Device\w*
        | Thread\w*|Profiler\w*|UserObject\w*|LaunchHostFunc\w*|ChooseDevice|InitDevice
        | CtxResetPersistingL2Cache|CreateChannelDesc|\w+(?:Texture|Surface)Object\w*
        | [GS]etDevice\w*|GetError\w+|(?:Get|PeekAt)LastError|(?:Runtime|Driver)GetVersion
        | GetDriverEntryPoint\w*|GetChannelDesc
        | Graph(?:Create|Clone|Instantiate\w*|Launch\w*|Upload\w*|(?:Exec)?Destroy|ExecUpdate
            | GetNodes|NodeGetType|AddDependencies\w*|Add(?:Empty|Mem\w+|Host|ChildGraph)Node)
      )""",
    re.VERBOSE,
)


@functools.cache
def intercepted_functions() -> frozenset[str]:
    """Return the names of the CUDA runtime's functions that `runtime.c` wraps."""
    text = RUNTIME_SOURCE.read_text(encoding="ascii")
    names = re.findall(r"^(?:WRAP|TRANSLATE)\w*\((?:[\w *]+, )??((?:__)?cuda\w+),", text, re.M)
    for name, suffix in re.findall(r"^TRANSLATE_BOTH\((\w+), (\w+),", text, re.M):
        names.append(name + suffix)
    return frozenset(names)


def reason_in_symbols(undefined: Iterable[str]) -> str:
    """Return why an object that uses these symbols can't have deferred kernels, or ""."""
    for name in sorted(filter(_CUDA_RUNTIME_FUNCTION.match, undefined)):
        if name == "__cudaRegisterManagedVar":
            return "it has a __managed__ variable"
        if name not in intercepted_functions() and not _UNCONCERNED.fullmatch(name):
            return f"it calls {name}, which might be given a kernel that isn't compiled yet"
    return ""


def reason_in_ptx(modules: Sequence[Module]) -> str:
    """Return why a source whose passes gave these placeholders can't be deferred, or ""."""
    if any(
        deferred_kernels(module).keys() != deferred_kernels(modules[0]).keys() for module in modules
    ):
        return "its kernels differ between architectures"
    for module in modules:
        for name, text in module.kernels.items():
            # Such a kernel stays in the placeholders' module, apart from the real variables.
            if placeholder_id(text) is None and module.reason_to_share(name):
                return f"the kernel {name} can't be deferred, and {module.reason_to_share(name)}"
    return ""


def names_variables(host_assembly: str) -> bool:
    """Return whether host code calls a function such as `cudaMemcpyToSymbol`."""
    return re.search(r"\bcuda(?:Memcpy\w+|Get)Symbol", host_assembly) is not None


def deferred_kernels(module: Module) -> dict[str, int]:
    """Return the id of each placeholder, by its mangled name."""
    ids = {}
    for name, text in module.kernels.items():
        found = placeholder_id(text)
        if found is not None:
            ids[name] = found
    return ids
