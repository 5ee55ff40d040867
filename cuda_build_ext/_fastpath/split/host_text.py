"""Turn the host code of a CUDA source into C++, as cudafe++ would."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..tree_shake.editing import lines_of, replaced
from ..tree_shake.regions import UnreadableError
from ..tree_shake.syntax import NAME, PARENS, PARENTHESISED, flatten
from .cuda_declarations import HOST_SPACES

# nvcc also accepts these with a space, as Visual Studio formats them.
_OPENS_LAUNCH = re.compile(r"<<\s*<(?!<)")
_CONFIGURATION = re.compile(rf"((?:[^();]|{PARENS})*?)>>\s*>\s*(?=\()")
_PART = rf"(?!(?:else|do|return)\b){NAME}\s*(?:@+\s*)?"
_KERNEL = re.compile(rf"(?<![\w@])(?:::\s*)?(?:{_PART}::\s*(?:template\s+)?)*{_PART}$")
_BEFORE_KERNEL = re.compile(r"(?:[;{}(),?]|(?<!:):|\b(?:else|do|return))\s*$")
_DIRECTIVE = re.compile(r"\n#[^\n]*")
# cudafe++ takes these for itself. GCC rejects a marker that leaves a file which it never entered.
_NOT_FOR_GCC = re.compile(
    r'\n(?:[ \t]*#pragma\s+(?:unroll|nv_|diag_|hd_warning)[^\n]*|(# \d+ "[^\n]*") [12]\b)'
)


def for_gcc(unit: str, code: str, start: int, end: int) -> str:
    """A piece of the unit without CUDA's attributes and pragmas, and with its launches as calls."""
    text, masked = unit[start:end], code[start:end]
    edits = [(*found.span(), lines_of(found[0])) for found in HOST_SPACES.finditer(masked)]
    edits += _launches(text, masked)
    edits += ((*found.span(), f"\n{found[1] or ''}") for found in _NOT_FOR_GCC.finditer(text))
    return replaced(text, sorted(edits))


def _launches(text: str, code: str) -> Iterator[tuple[int, int, str]]:
    """Rewrite `k<<<c>>>(a)` to `((__cudaPushCallConfiguration(c)) ? (void)0 : k(a))`."""
    for opening in _OPENS_LAUNCH.finditer(text):
        if code[opening.start()] != "<":  # in a literal
            continue
        statement = max(0, *(code.rfind(mark, 0, opening.start()) for mark in ";{}"))
        before = code[statement : opening.start()]
        kernel = _KERNEL.search(flatten(before))
        if kernel and kernel[0].strip() == "operator":
            continue
        configuration = _CONFIGURATION.match(code, opening.end())
        arguments = configuration and PARENTHESISED.match(code, configuration.end())
        if not (kernel and configuration and arguments):
            raise UnreadableError("a launch is not of the form `name<<<…>>>(…)`")
        if not _BEFORE_KERNEL.search(before, 0, kernel.start()):
            raise UnreadableError("a launched kernel is not given by its name")
        start = statement + kernel.start()
        name = text[start : opening.start()]
        yield (
            start,
            opening.end(),
            "((__cudaPushCallConfiguration(" + lines_of(text[start : opening.end()]),
        )
        closing = text[configuration.end(1) : configuration.end()]
        on_one_line = _DIRECTIVE.sub("", name).replace("\n", " ")
        yield (
            configuration.end(1),
            configuration.end(),
            f")) ? (void)0 : {on_one_line}{lines_of(closing)}",
        )
        yield arguments.end(), arguments.end(), ")"
