"""Find where each of torch's namespace-scope declarations starts and ends."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from .declaration import Declaration, Kind, classify, classify_member
from .regions import Owner, Run, UnreadableError
from .syntax import BRACES, PARENS, without_attributes

_HEAD = re.compile(rf"[^{{}}();]*(?:{PARENS}[^{{}}();]*)*")
_BLOCK = re.compile(BRACES)
_NAMESPACE = re.compile(r"\s*(inline\s+)?namespace\b([\w\s:]*)$")
_ACCESS_LABELS = re.compile(r"(?:\s*(?:public|protected|private)\s*:)+")
_LINKAGE = re.compile(r"\s*extern\s*$")
# After a closing brace, these show that it ended an initialiser and not a function's body.
_GOES_ON = re.compile(r"\s*(?:[,{;>)(&|.=?+*-]|:(?!:)|catch\b)")


@dataclass
class Outline:
    """torch's part of a translation unit. A namespace is known by its last name alone."""

    declarations: list[Declaration] = field(default_factory=list)
    namespaces: set[str] = field(default_factory=set)
    inline_namespaces: list[tuple[str, str]] = field(default_factory=list)


def outline(code: str, runs: Iterable[Run]) -> Outline:
    found = Outline()
    scopes: list[tuple[str, ...]] = [("",)]
    for run in runs:
        if run.owner is Owner.TORCH:
            _read_run(code, run, scopes, found)
        elif len(scopes) > 1 and scopes[-1] != ("",) and code[run.start : run.end].strip():
            raise UnreadableError("a header is included inside one of torch's namespaces")
    if len(scopes) > 1:
        raise UnreadableError("one of torch's namespaces is never closed")
    return found


def _read_run(code: str, run: Run, scopes: list[tuple[str, ...]], found: Outline) -> None:
    start = run.start
    while True:
        stop = _head_end(code, start, run.end)
        head = code[start:stop]
        if stop == run.end or code[stop] == "}":
            if head.strip():
                raise UnreadableError(f"unfinished declaration: {head.strip()[:60]}")
            if stop == run.end:
                return
            if len(scopes) == 1:
                raise UnreadableError("unmatched closing brace")
            scopes.pop()
            start = stop + 1
        elif code[stop] == "{" and (scope := _opened_scope(head, scopes[-1], found)) is not None:
            scopes.append(scope)
            start = stop + 1
        else:
            declaration = classify(head, has_braces=code[stop] == "{", scope=scopes[-1])
            found.declarations.append(declaration)
            start = _find_end(code, declaration, start, stop, run.end)


def member_functions(code: str, owner: Declaration) -> list[Declaration]:
    """The separable and the defined member functions of a class and its inner classes, in order."""
    found: list[Declaration] = []
    start = _head_end(code, owner.start, owner.end) + 1
    while True:
        if label := _ACCESS_LABELS.match(code, start, owner.end):
            start = label.end()
        stop = _head_end(code, start, owner.end)
        if stop == owner.end or code[stop] == "}":
            return found
        member = classify_member(code[start:stop], has_braces=code[stop] == "{", owner=owner)
        start = _find_end(code, member, start, stop, owner.end)
        member.template_header += owner.template_header
        if member.kind is Kind.MEMBER or member.body_start:
            found.append(member)
        elif member.kind is Kind.TYPE and member.is_definition:
            found.extend(member_functions(code, member))


def _head_end(code: str, start: int, limit: int) -> int:
    head = _HEAD.match(code, start, limit)
    assert head is not None
    if head.end() < limit and code[head.end()] in "()":
        raise UnreadableError("unbalanced or too deeply nested parentheses")
    return head.end()


def _opened_scope(head: str, outer: tuple[str, ...], found: Outline) -> tuple[str, ...] | None:
    if "namespace" not in head:
        return outer if _LINKAGE.match(head) else None
    opened = _NAMESPACE.match(without_attributes(head))
    if opened is None:
        return None
    names = re.findall(r"\w+", opened[2])
    if "inline" in names:
        raise UnreadableError("a nested inline namespace")
    found.namespaces.update(names)
    if opened[1] and names:
        found.inline_namespaces.append((outer[-1], names[0]))
    return (*outer, *names)


def _find_end(code: str, declaration: Declaration, start: int, stop: int, limit: int) -> int:
    declaration.start = start
    while code[stop] == "{":
        block = _BLOCK.match(code, stop, limit)
        if block is None:
            raise UnreadableError("unbalanced or too deeply nested braces")
        if not declaration.needs_semicolon and not _GOES_ON.match(code, block.end(), limit):
            declaration.body_start, stop = stop, block.end() - 1
            break
        stop = _head_end(code, block.end(), limit)
        if stop == limit or code[stop] == "}":
            raise UnreadableError(f"unfinished declaration: {code[start:stop].strip()[:60]}")
        declaration.read_braces(block[0], code[block.end() : stop])
    declaration.end = stop + 1
    return declaration.end
