"""Wrap each kernel's body in a condition, so that the compiler skips all but the picked ones.

In preprocessed text, `__global__ void kernel() { BODY }` becomes, in outline:

    __global__ void kernel() { if constexpr (is_picked(ID)) { BODY } else { note ID; trap; } }

The compiler instantiates nothing in a discarded branch, and that is where the time goes. `ID` is a
hash of `__PRETTY_FUNCTION__`, so it tells a template's instances apart. A placeholder notes it in a
comment of the PTX, which is how we learn each kernel's id without parsing C++.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_ID = "__cuda_build_ext_id(__PRETTY_FUNCTION__)"
_PLACEHOLDER_NOTE = "deferred kernel"
_OPENING = f" if constexpr (__cuda_build_ext_is_picked({_ID})) {{"
_CLOSING = (
    f"}} else {{ constexpr int __cuda_build_ext_own_id = {_ID}; "
    f'asm volatile("trap; // {_PLACEHOLDER_NOTE} %0" :: "n"(__cuda_build_ext_own_id)); }} '
)
# Two kernels with the same id are merely compiled together, so 31 bits of FNV-1a are enough.
_DEFINITIONS = """\
__attribute__((host)) __attribute__((device)) constexpr int __cuda_build_ext_id(const char* name) {
  unsigned hash = 2166136261u;
  while (*name) hash = (hash ^ static_cast<unsigned char>(*name++)) * 16777619u;
  return static_cast<int>(hash >> 1);
}
__attribute__((host)) __attribute__((device)) constexpr bool __cuda_build_ext_is_picked(int id) {
  return static_cast<void>(id), CONDITION;
}
"""

_KERNEL_ATTRIBUTE = re.compile(r"__attribute__\(\(global\)\)")
_HEAD_PUNCTUATION = re.compile(r"[(){;]")
_BRACE = re.compile(r"[{}]")
# What may stand between a kernel's parameters and its body.
_END_OF_HEAD = re.compile(r"\)\s*(?:noexcept\s*)?(?:->\s*void\s*)?\Z")
_NOT_SPACE = re.compile(r"\S")
_PLACEHOLDER_ID = re.compile(rf"trap; // {_PLACEHOLDER_NOTE} (\d+)")


def guard_kernels(unit: str, code: str) -> str:
    """Return a translation unit with each kernel's body guarded. Every line keeps its number.

    `code` is the same text with its literals and directives blanked.
    """
    parts = []
    position = 0
    for start, end in _kernel_bodies(code):
        parts += [unit[position:start], _OPENING, unit[start:end], _CLOSING]
        position = end
    return "".join([*parts, unit[position:]])


def with_picked(guarded: str, ids: Iterable[int] | None) -> str:
    """Return guarded text in which the kernels with these ids get their bodies. None picks all."""
    condition = "true"
    if ids is not None:
        condition = " || ".join(["false", *(f"id == {each}" for each in ids)])
    # The compilers take the source's name from the first line, which is a line marker.
    first_line, _, _ = guarded.partition("\n")
    return f"{first_line}\n{_DEFINITIONS.replace('CONDITION', condition)}{guarded}"


def placeholder_id(kernel_ptx: str) -> int | None:
    """Return the id that a placeholder's PTX notes, or None for a real kernel."""
    found = _PLACEHOLDER_ID.search(kernel_ptx)
    return int(found[1]) if found else None


def _kernel_bodies(code: str) -> Iterator[tuple[int, int]]:
    """Yield the offsets just inside the braces of each kernel that is worth guarding.

    A kernel that is passed over is simply compiled with the build. That suits an empty one, such
    as the one whose attributes CUB asks for, and one whose head has an unusual form.
    """
    end = 0
    for attribute in _KERNEL_ATTRIBUTE.finditer(code):
        if attribute.start() < end:
            continue
        opening = _end_of_head(code, attribute.end())
        if opening is None:
            continue
        head = code[attribute.end() : opening]
        if not _END_OF_HEAD.search(head) or re.search(r"\brequires\b", head):
            continue
        closing = _closing_brace(code, opening)
        if closing is not None and _NOT_SPACE.search(code, opening + 1, closing):
            end = closing
            yield opening + 1, closing


def _end_of_head(code: str, start: int) -> int | None:
    """Return the offset of the first `{` outside parentheses, or None for a mere declaration."""
    depth = 0
    for found in _HEAD_PUNCTUATION.finditer(code, start):
        if found[0] == "(":
            depth += 1
        elif found[0] == ")":
            depth -= 1
        elif depth == 0 and found[0] == "{":
            return found.start()
        elif found[0] == ";":
            return None
    return None


def _closing_brace(code: str, opening: int) -> int | None:
    depth = 0
    for found in _BRACE.finditer(code, opening):
        depth += 1 if found[0] == "{" else -1
        if depth == 0:
            return found.start()
    return None
