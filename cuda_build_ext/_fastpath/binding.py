"""Share the binding that `load_inline` generates between all kernels with the same signatures.

Such a source takes longer to compile than most kernels, and has only prototypes and a module:

    torch::Tensor scale(torch::Tensor x, double factor);
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
      m.def("scale", torch::wrap_pybind_function(scale), "Scales a tensor.");
    }

We compile it with placeholders such as `cuda_build_ext_function_0_` for the module's name, the
functions' names and the docstrings. The assembly is then the same for every binding of that shape,
and so comes from the cache. The real names are filled into it afterwards.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._cache.store import digest_of
from .header_owners import HeaderDirectories
from .line_markers import without_markers

if TYPE_CHECKING:
    from .tree_shake import Memo

_PLACEHOLDER_START = "cuda_build_ext_"
MODULE_PLACEHOLDER = f"{_PLACEHOLDER_START}module_0_"
# A placeholder in assembly. pybind11 pastes some words before the module's name, and in a mangled
# name the whole identifier follows its length: `_Z26cuda_build_ext_function_0_`.
_PLACEHOLDER_USE = re.compile(
    r"(?:(?<=[ZL])(?P<length>\d+))?(?P<start>pybind11_[a-z_]+_|PyInit_)?"
    rf"(?P<placeholder>{_PLACEHOLDER_START}[a-z]+_\d+_)"
)

# The grammar of a binding that can be shared.
_NAME = r"[A-Za-z]\w{0,99}"
_TENSOR = r"(?:torch|at)::Tensor"
_ELEMENT = rf"(?:{_TENSOR}|u?int(?:32|64)_t|size_t|int|long|float|double|bool)"
_LIST = rf"(?:std::(?:vector|tuple|optional)|c10::optional)<\s*{_ELEMENT}(?:\s*,\s*{_ELEMENT})*\s*>"
_TYPE = rf"(?:const\s+)?(?:{_ELEMENT}\b|{_LIST})(?:\s*&)?"
# Without the lookahead, the second word of `long long` would pass for a name.
_PARAMETER = re.compile(
    rf"\s*(?P<type>{_TYPE})\s*(?!(?:long|int|double|unsigned|signed|const|volatile)\b)"
    rf"(?P<name>{_NAME})?\s*",
    re.ASCII,
)
_PROTOTYPE = re.compile(rf"\s*(void\b|{_TYPE})\s*({_NAME})\s*\(([^()]*)\)\s*;", re.ASCII)
# The docstring may have any printable character that needs no escape.
_DEFINITION = re.compile(
    rf'  m\.def\("(?P<name>{_NAME})", (?P<bound>torch::wrap_pybind_function\(\1\)|\1), '
    r'"(?P<docstring>[ !#-\[\]-~]{1,100})"\);',
    re.ASCII,
)
_MODULE_OPENING = "\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n"
_INCLUDE_OR_COMMENT = re.compile(r"^[ \t]*#include\s*<[\w./]+>|//[^\n\\]*$", re.MULTILINE)

_MODULE_NAME_FLAG = re.compile(rf"-DTORCH_EXTENSION_NAME=({_NAME})", re.ASCII)
# Optimised code may hold a string's length, and debug information holds every name.
_UNSHAREABLE_FLAG = re.compile(r"-O(?!0$).*|-g.*|-U.*|TORCH_EXTENSION_NAME.*")
# The names in the braces after this belong to the scope around them. A mask has blanked the `"C"`.
_OPENS_NO_SCOPE = re.compile(
    r"\b(?:extern\s*|namespace\s*|inline\s+namespace\b[^;}]*|enum\b[^;}]*)\Z"
)


@dataclass(frozen=True)
class Binding:
    """A generated binding's two parts, as they were written and with placeholders."""

    prototypes: str
    definitions: str  # the `m.def` lines, and the module's closing brace
    generic_prototypes: str
    generic_definitions: str
    names: dict[str, str]  # the real text of each placeholder
    # The prototypes with their real names, but only `int` for types, so that they need no header.
    # The compiler refuses this if a name is a keyword, or if two parameters have the same one.
    names_check: str

    def with_placeholders(
        self, unit: str, directories: HeaderDirectories, memo: Memo
    ) -> str | None:
        """Return the preprocessed binding with placeholders for its names.

        Return None if a header gives one of the names another meaning: as a macro, say.
        """
        from .tree_shake import regions, syntax  # not at the top: they are slow to import

        source_region = regions.split(unit, directories)[-1]
        headers_end = unit.index("\n", source_region.start + 1)
        headers = unit[:headers_end]
        functions = {name for placeholder, name in self.names.items() if "function" in placeholder}
        key = ["global names", digest_of(headers.encode("latin-1"))]
        taken = memo(key, lambda: _global_names(syntax.mask(headers)))
        if _PLACEHOLDER_START in headers or taken is None or not taken.isdisjoint(functions):
            return None
        # Both parts must have come through the preprocessor as they were written. What lies between
        # them is the expansion of PYBIND11_MODULE.
        pattern = rf"\s*{_any_spacing(self.prototypes)}(.*?){_any_spacing(self.definitions)}\s*"
        module = re.fullmatch(pattern, without_markers(unit[headers_end:]), re.DOTALL)
        if module is None:
            return None
        return f"{headers}\n{self.generic_prototypes}{module[1]}{self.generic_definitions}\n"

    def with_names(self, assembly: str) -> str:
        """Return the assembly with the real names in place of the placeholders."""

        def real_name(use: re.Match[str]) -> str:
            name = (use["start"] or "") + self.names[use["placeholder"]]
            return f"{len(name)}{name}" if use["length"] else name

        lines = assembly.split("\n")
        for number, line in enumerate(lines):
            if _PLACEHOLDER_START in line:
                lines[number] = _PLACEHOLDER_USE.sub(real_name, line)
        return "\n".join(lines)


def read_binding(source: str, flags: Sequence[str]) -> Binding | None:
    """Return the source as a `Binding`, or None unless it is one that can be shared.

    Each of its functions must take or return a tensor, and have only the plain types above.
    """
    module = _module_name(flags)
    prototypes, opening, definitions = source.partition(_MODULE_OPENING)
    if module is None or not opening:
        return None
    prototypes = _INCLUDE_OR_COMMENT.sub("", prototypes)
    if _PROTOTYPE.sub("", prototypes).strip():  # it has some other code too
        return None

    names = {MODULE_PLACEHOLDER: module}
    placeholders: dict[str, str] = {}  # by the function's name
    generic_prototypes = names_check = ""
    for number, (result, name, parameter_list) in enumerate(_PROTOTYPE.findall(prototypes)):
        parameters = _read_parameters(parameter_list)
        if parameters is None or name in placeholders:
            return None
        types = ", ".join(parameter["type"] for parameter in parameters)
        if not re.search(_TENSOR, result + types):
            return None
        placeholders[name] = _placeholder("function", number)
        names[placeholders[name]] = name
        generic_prototypes += f"{result} {placeholders[name]}({types});\n"
        as_ints = ", ".join(f"int {parameter['name'] or ''}" for parameter in parameters)
        names_check += f"void {name}({as_ints});\n"

    generic_definitions = ""
    for number, line in enumerate(definitions.removesuffix("\n}\n").split("\n")):
        definition = _DEFINITION.fullmatch(line)
        if definition is None or definition["name"] not in placeholders:
            return None
        function = bound = placeholders[definition["name"]]
        if definition["bound"] != definition["name"]:
            bound = f"torch::wrap_pybind_function({function})"
        docstring = _placeholder("doc", number)
        names[docstring] = definition["docstring"]
        generic_definitions += f'm.def("{function}", {bound}, "{docstring}");\n'
    generic_definitions += "}"
    return Binding(
        prototypes, definitions, generic_prototypes, generic_definitions, names, names_check
    )


def _module_name(flags: Sequence[str]) -> str | None:
    """Return the one module name that the flags define, or None if they rule out sharing."""
    names = []
    for flag in flags:
        if _UNSHAREABLE_FLAG.fullmatch(flag):
            return None
        definition = _MODULE_NAME_FLAG.fullmatch(flag)
        if definition:
            names.append(definition[1])
    return names[0] if len(names) == 1 else None


def _read_parameters(parameter_list: str) -> list[re.Match[str]] | None:
    """Return each parameter's type and name, or None if one is outside the grammar."""
    parameters = []
    # A comma between template arguments splits a type, and so the parameter is refused.
    for text in parameter_list.split(","):
        parameter = _PARAMETER.fullmatch(text)
        if parameter is None:
            return None
        parameters.append(parameter)
    return parameters


def _placeholder(kind: str, number: int) -> str:
    return f"{_PLACEHOLDER_START}{kind}_{number}_"


def _any_spacing(text: str) -> str:
    """Return a pattern for this text with any white space, or none, where it has some."""
    return r"\s*".join(map(re.escape, text.split()))


def _global_names(code: str) -> set[str] | None:
    """Return the words that lookup at global scope might find in this masked code, or None for any.

    With such a name the binding would name an overload set, as with libm's `round`, or clash with
    a type.
    """
    at_global_scope = []
    depth = 0  # braces that open no scope aren't counted
    start = 0
    for brace in re.finditer(r"[{}]", code):
        if depth == 0:
            at_global_scope.append(code[start : brace.start()])
        if brace[0] == "}":
            depth = max(depth - 1, 0)
        elif depth or not _OPENS_NO_SCOPE.search(code, start, brace.start()):
            depth += 1
        start = brace.end()
    text = ";".join([*at_global_scope, code[start:]])
    return None if re.search(r"\busing\s+namespace\b", text) else set(re.findall(r"\w+", text))
