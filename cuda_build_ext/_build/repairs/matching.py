"""Find the repairs that fit a compiler's or a linker's errors."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..diagnostics import all_errors
from .table import REPAIRS, Repair

_NAME = r"(?P<name>[\w:]+)"
_SCOPE = r"(?P<scope>[\w:]+)"
# How GCC, nvcc and Clang say that a name is undeclared, once all quotes are made the same.
_UNDECLARED = (
    rf"'{_NAME}' (?:was not declared|has not been declared|does not name a type)",
    rf"'{_NAME}' (?:is not a member of|in namespace) '{_SCOPE}'",
    rf"there are no arguments to '{_NAME}'",
    rf"(?:identifier|unknown type name) '{_NAME}'",
    rf"namespace '{_SCOPE}' has no member (?:class )?'{_NAME}'",
    rf"no \w+ named '{_NAME}' in namespace '{_SCOPE}'",
    rf"(?:incomplete type|undefined template) '(?:const |class |struct )*{_NAME}",
    rf"(?:variable|aggregate) '(?:const )?{_NAME}.* incomplete type",
)
# These messages give only part of the name, so it is looked for in the quoted source line.
_NO_SUCH_SCOPE = re.compile(
    r"must be a (?:class or )?namespace name|is not a namespace-name"
    r"|(?P<scope>\w+)' has not been declared"
)
_INLINE_NAMESPACE = re.compile(r"::(?:THRUST|CUB)_\w+_SM_\w+|::__cxx11")


def repairs_for(output: str, *, at_link: bool) -> tuple[list[Repair], list[Repair]]:
    """Return the repairs that fit the first error, and those that fit any error."""
    candidates = [repair for repair in REPAIRS.values() if repair.at_link == at_link]
    # A linker gives the reason for its first error further down, so its output counts as one.
    errors = [output] if at_link else all_errors(output)
    if not errors:
        return [], []
    by_error = [_fitting(candidates, error) for error in errors]
    for_any_error = set().union(*by_error)
    return by_error[0], [repair for repair in candidates if repair in for_any_error]


def _fitting(candidates: list[Repair], error: str) -> list[Repair]:
    """Return the candidates that fit one error."""
    names = set(_undeclared_names(error))

    def fits(repair: Repair) -> bool:
        if repair.message and re.search(repair.message, error):
            return True
        if repair.undeclared:
            return any(re.fullmatch(repair.undeclared, name) for name in names)
        return False

    return [repair for repair in candidates if fits(repair)]


def _undeclared_names(error: str) -> Iterator[str]:
    """Yield the qualified names that an error may be calling undeclared."""
    error = _INLINE_NAMESPACE.sub("", re.sub('["\u2018\u2019]', "'", error))
    message, _, rest = error.partition("\n")
    for pattern in _UNDECLARED:
        found = re.search(pattern, message)
        if found:
            scope = found.groupdict().get("scope")
            yield f"{scope}::{found['name']}" if scope else found["name"]
    no_scope = _NO_SUCH_SCOPE.search(message)
    if no_scope:
        for chain in re.findall(r"\w+(?:::\w+)+", rest.partition("\n")[0]):
            parts = chain.split("::")
            if no_scope["scope"] and no_scope["scope"] not in parts:
                continue  # another name on the same line
            yield from ("::".join(parts[:length]) for length in range(2, len(parts) + 1))
