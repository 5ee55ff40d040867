"""The names that a piece of masked text may look up. Always too many, never too few."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .syntax import NAME, PARENS

Chain = tuple[str, ...]

# These patterns read text that `_tighten` has left with single spaces, and none around `::`.
_CHAIN = rf"{NAME}(?:::{NAME})*"
_CHAINS = re.compile(rf"\b{_CHAIN}")
_MEMBER_ACCESS = re.compile(rf"\.(?<!\.\.) ?{NAME}\b(?!::)|-> ?{NAME}(?= ?\()")
# A member function is used by a call, or as `X::f` to take its address or inherit it.
_MEMBER_USE = re.compile(rf"[.>:](?:(?<=\.)|(?<=->)|(?<=::)) ?({NAME}) ?([(<),;}}>:])")
_ADDRESS_OF_TYPE = re.compile(r"&[\w :<>,]*::type\b")
_BARE_CALL = re.compile(rf"\b(?<!::)({NAME}) ?([(<] ?\)?)")
_BARE_VALUE = re.compile(rf"(?:[=(,{{?]|return) ?&? ?({NAME}) ?(?=[,;)}}]|:(?!:))")
_BRACED_CALL = re.compile(
    rf"\b({NAME})(?=(?:<[^();{{}}]*>)? ?\((?:(?:[^();{{}}]|{PARENS})*,)? ?\{{)"
)
_OPENED = re.compile(rf"\bnamespace(?: ?::| )({_CHAIN})(?: ?= ?(?:::)?({_CHAIN}))?")
_ELABORATED = re.compile(rf"(?:struct|class) ({NAME}) ?[*&>]")
# No conversion can make an argument for an `X&` or `X*` parameter, and a friend needs no body.
_PASSED_THROUGH = re.compile(
    rf"[(,] ?({_CHAIN}) ?(?:&|\*(?= ?\w))(?= ?\w* ?[,)])|friend (?:class|struct) ({_CHAIN})"
)
_DEPENDENT_TEMPLATE = re.compile(r"template (?:(?<=[.>:]template )|(?<=[.>] template ))(?=\w+ ?<)")

_LIBRARY_CALL = re.compile(r"[ (!]([a-z]\w*) ?\(")
_LIBRARY_ACCESS = re.compile(r"[.>:]([a-z]\w*) ?\(")
_LIBRARY_VIRTUAL = re.compile(r"virtual\s[^;(]*?(\w+)\s*\(")

CUSTOMIZATION_POINTS = frozenset(
    "swap iter_swap iter_move begin end rbegin rend get "
    "make_error_code make_error_condition".split()
)
_COROUTINE_PROTOCOL = frozenset(
    "await_ready await_suspend await_resume await_transform get_return_object initial_suspend "
    "final_suspend return_value return_void yield_value unhandled_exception".split()
)


class References:
    def __init__(self, code: str) -> None:
        self._code = code = _tighten(code)
        self._lookups = lookups = _MEMBER_ACCESS.sub(" ", code)
        self._calls = set(_BARE_CALL.findall(lookups))
        pieces = _PASSED_THROUGH.split(lookups)
        self.chains = _chains(_CHAINS.findall(" ".join(pieces[::3])))
        # Classes that this text needs declared, but not defined.
        self.passed_through = _chains(filter(None, pieces[1::3] + pieces[2::3]))
        # Namespaces that the text opens or nominates with `using namespace`.
        self.opened: set[str] = set()
        self.aliases: list[tuple[str, str]] = []
        for name, target in _OPENED.findall(code) if "namespace" in code else ():
            if target:
                self.aliases.append((name, target.rpartition("::")[2]))
            else:
                self.opened.update(name.split("::"))

    def calls(self) -> set[str]:
        """Unqualified calls with arguments: argument-dependent lookup may resolve them."""
        return {name for name, opening in self._calls if not opening.endswith(")")}

    def braced_calls(self) -> list[str]:
        """Calls with an argument in braces, which can become any class."""
        has_one = any(opening in self._code for opening in ("({", "( {", ",{", ", {"))
        return _BRACED_CALL.findall(self._code) if has_one else []

    def members(self) -> set[str]:
        """Names that may be a use of some class's member function."""
        uses = set(_MEMBER_USE.findall(self._code))
        # `trait<T>::type` is everywhere, and is not `Tensor::type()`.
        names = {name for name, after in uses if name != "type" or after in "(<"}
        if "::type" in self._code and _ADDRESS_OF_TYPE.search(self._code):
            names.add("type")
        return names

    def own_members(self) -> set[str]:
        """Bare names that, inside a class, may be a use of its own or an inherited member."""
        return {name for name, _ in self._calls}.union(_BARE_VALUE.findall(self._code))

    def elaborated(self) -> list[str]:
        """`struct X*` needs no earlier declaration of X."""
        return _ELABORATED.findall(self._code)

    def is_variable(self, name: str) -> bool:
        """Whether the text declares a variable of this name and calls nothing by it."""
        if any(called == name for called, _ in self._calls):
            return False
        declared = rf"[\w>][&* ]+(?<!return ){name} ?[=,);]"
        return re.search(declared, self._lookups) is not None


def library_calls(code: str) -> set[str]:
    """What the templates of a library that doesn't know torch may call on torch's types."""
    return set(_LIBRARY_CALL.findall(code))


def library_members(code: str) -> set[str]:
    """The members that such a library, or the language itself, may call or declare virtual."""
    used = {*_LIBRARY_ACCESS.findall(code), *_LIBRARY_VIRTUAL.findall(code)}
    return used | CUSTOMIZATION_POINTS | _COROUTINE_PROTOCOL


def _tighten(code: str) -> str:
    code = " ".join(code.split()).replace(" ::", "::").replace(":: ", "::")
    return _DEPENDENT_TEMPLATE.sub("", code) if "template " in code else code


def _chains(spelled: Iterable[str]) -> set[Chain]:
    return {tuple(chain.split("::")) for chain in set(spelled)}
