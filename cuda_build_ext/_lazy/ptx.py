"""Read which functions and variables a PTX module defines, and which of them each kernel uses.

cicc starts every top-level statement at the left margin, and indents all that is inside one:

    .global .align 4 .u32 counter;
    .visible .entry kernel(
        .param .u64 kernel_param_0
    )
    {
        atom.global.add.u32 %r1, [counter], 1;
    }
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_STATEMENT_START = re.compile(
    r"^(?:\.(?:visible|weak|extern|common)\s+)*\.(entry|func|global|const|shared)\b"
    r"|^\s*\.(?:file|section)\b",
    re.MULTILINE,
)
_NAME = r"[A-Za-z_$][\w$]*"
_FUNCTION_NAME = re.compile(
    rf"\.(?:entry|func)\s+(?:\.attribute\(.*?\)\)\s*)?(?:\([^)]*\)\s*)?({_NAME})"
)
_VARIABLE_NAME = re.compile(rf"({_NAME})\s*(?:\[\d*\]\s*)*[=;]")
_IDENTIFIER = re.compile(rf"(?<![\w$.%]){_NAME}")
_COMMENT = re.compile(r"//.*")
# A direct call names its function after any results. An indirect call has a register there.
_CALL = re.compile(rf"\bcall(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?(%?{_NAME})")
# The constants that cicc itself makes: string literals, the values that initialise local arrays,
# and the tables of the math library. No code can write to them.
_COMPILERS_CONSTANT = re.compile(r"\$str|__unnamed_\d|__const_\$|__cudart_|\$_\$?str")


@dataclass(frozen=True)
class _Statement:
    """A top-level declaration or definition. One with no kind is kept in every excerpt."""

    kind: str  # "entry", "func", "global", "const", "shared" or ""
    name: str
    text: str


class Module:
    """The PTX that one run of cicc wrote."""

    def __init__(self, text: str) -> None:
        self._statements = list(_statements(text))
        self._kinds: dict[str, str] = {}
        self._texts: dict[str, str] = {}  # a function may be declared before it is defined
        for statement in self._statements:
            if statement.kind:
                self._kinds[statement.name] = statement.kind
                self._texts[statement.name] = self._texts.get(statement.name, "") + statement.text

    @property
    def kernels(self) -> dict[str, str]:
        """The PTX of each kernel, by its mangled name."""
        return {name: self._texts[name] for name, kind in self._kinds.items() if kind == "entry"}

    def reason_to_share(self, kernel: str) -> str:
        """Say why a kernel must be in one module with the others of its source, or return "".

        Each module has its own copy of a variable, and its own address for a function.
        """
        for name in self._used_by(kernel):
            kind = self._kinds[name]
            if kind in ("global", "const") and not _COMPILERS_CONSTANT.match(name):
                return f"it uses the device variable {name}"
            if kind in ("entry", "func"):
                reason = self._use_of_function_pointer(name)
                if reason:
                    return reason
        return ""

    def excerpt(self, kernel: str) -> str:
        """Return a module that has only this kernel, and what it uses."""
        used = self._used_by(kernel)
        kept = (each.text for each in self._statements if not each.kind or each.name in used)
        return "".join(kept)

    def _used_by(self, kernel: str) -> list[str]:
        """List a kernel, and all that it refers to, directly or not."""
        used = [kernel]
        for name in used:  # the list grows as it is read
            code = _COMMENT.sub("", self._texts[name])
            used += sorted((self._kinds.keys() & _IDENTIFIER.findall(code)).difference(used))
        return used

    def _use_of_function_pointer(self, function: str) -> str:
        _, _, body = _COMMENT.sub("", self._texts[function]).partition("{")
        if any(called.startswith("%") for called in _CALL.findall(body)):
            return "it calls through a function pointer"
        # With `-lineinfo`, a `.loc` names the label of a function's name, and never the function.
        for name in sorted(self._kinds.keys() & _IDENTIFIER.findall(_CALL.sub("", body))):
            if self._kinds[name] in ("entry", "func"):
                return f"it takes the address of {name}"
        return ""


def _statements(text: str) -> Iterator[_Statement]:
    """Cut a module into statements, whose texts together are the whole text."""
    starts = list(_STATEMENT_START.finditer(text))
    ends = [*(start.start() for start in starts), len(text)]
    yield _Statement("", "", text[: ends[0]])
    for start, end in zip(starts, ends[1:], strict=True):
        statement, kind = text[start.start() : end], start[1]
        pattern = _FUNCTION_NAME if kind in ("entry", "func") else _VARIABLE_NAME
        name = pattern.search(statement) if kind else None
        if name:
            yield _Statement(kind, name[1], statement)
        else:
            yield _Statement("", "", statement)
