"""Find the host declarations without which cudafe++ couldn't read the CUDA ones."""

from __future__ import annotations

import functools
import re
from collections.abc import Set

from ..tree_shake.declaration import Declaration, Kind
from ..tree_shake.references import References
from ..tree_shake.symbol_table import Choices, SymbolTable
from ..tree_shake.syntax import BRACED, flatten, without_attributes

_AT_COMPILE_TIME = re.compile(r"\b(?:constexpr|consteval|auto|try)\b")
_ONE_TEMPLATE = re.compile(r"<\s*([\w:]+)(?<!_t)\s*<\s*\w+\s*>\s*>$")
_LITERAL = re.compile(r"\boperator\s+_\w+\s*\(")
_DECLARES_NOTHING = re.compile(r"\s*(?:using\b[^;]*\boperator\b|(?:extern\s+)?template\s*[^\s<])")


def needed_by(
    cuda: Set[Declaration], users: Set[Declaration], table: SymbolTable
) -> dict[Declaration, list[Declaration]]:
    """Each needed declaration, with those of its functions whose bodies aren't needed."""
    search = _Search(cuda, users, table)
    search.run()
    return search.needed


class _Search:
    """Classes are kept whole. Of a function, only the signature is followed where that will do."""

    def __init__(self, cuda: Set[Declaration], users: Set[Declaration], table: SymbolTable) -> None:
        self.needed: dict[Declaration, list[Declaration]] = {}
        self._cuda, self._users, self._table = cuda, users, table
        self._unread: list[Declaration] = []
        self._waiting: set[Declaration] = set()  # for the types that they are about
        self._types_of = functools.cache(self._read_types)

    def run(self) -> None:
        for found in self._table.declarations:
            if found in self._cuda or self._may_declare_anything(found):
                self._keep(found)
            elif (
                found.names
                and found.kind
                in (
                    Kind.SPECIALIZATION,
                    Kind.NESTED_TYPE,
                    Kind.OPERATOR,
                )
            ) or (found.kind is Kind.MEMBER and self._needs_body(found)):
                self._waiting.add(found)
        while self._unread:
            while self._unread:
                self._follow(self._unread.pop())
            self._waiting.difference_update(self.needed)
            for found in list(filter(self._has_its_types, self._waiting)):
                self._keep(found)

    def _may_declare_anything(self, found: Declaration) -> bool:
        """Whether it could matter although nothing names it, as a using-directive does."""
        if found.kind is not Kind.PINNED or (found.names and found.subject):
            return False
        code = self._table.code[found.start : found.end]
        if _DECLARES_NOTHING.match(code):
            return False
        return not found.names or found.defines_a_type or "," in flatten(BRACED.sub("", code))

    def _needs_body(self, function: Declaration) -> bool:
        code = self._table.code
        return _AT_COMPILE_TIME.search(code, function.start, function.body_start) is not None

    def _keep(self, found: Declaration) -> None:
        if found not in self.needed:
            self.needed[found] = []
            self._unread.append(found)

    def _follow(self, found: Declaration) -> None:
        table = self._table
        used = References(self._code_of(found))
        opened, aliases = used.namespaces()
        table.add_aliases(aliases)
        visible = table.visible_from({*found.scope, *found.qualifiers, *opened})
        # cudafe++ may qualify a call by the overload that it chose, so it must see them all.
        called = used.calls() if found in self._cuda and found in self._users else ()
        for chain in used.chains():
            # Any other bare name is often a parameter's, that happens to be one of torch's too.
            is_meant = len(chain) > 1 or found.kind is Kind.ALIAS or chain[0] in called
            for entity in table.resolve(chain, visible):
                for named in entity.declarations:
                    if is_meant or not named.subject:
                        self._keep(named)
                    else:
                        self._waiting.add(named)
        for name in used.calls():
            for entity in table.by_name.get(name, {}).values():
                self._waiting.update(d for d in entity.declarations if d.kind is Kind.FUNCTION)

    def _code_of(self, found: Declaration) -> str:
        code = self._table.code
        if found not in self._cuda:
            is_class = found.is_class and found.is_definition
            functions = self._table.functions_of(found) if is_class else [found]
            self.needed[found] = [f for f in functions if f.body_start and not self._needs_body(f)]
        edges = [found.start, *(e for f in self.needed[found] for e in (f.body_start, f.end))]
        return " ".join(
            code[start:end]
            for start, end in zip(edges[::2], [*edges[1::2], found.end], strict=True)
        )

    def _has_its_types(self, found: Declaration) -> bool:
        return all(
            not choices or any(entity.declarations[0] in self.needed for entity in choices)
            for choices in self._types_of(found)
        )

    def _read_types(self, found: Declaration) -> list[Choices]:
        """The types without which it can't be used, or would only bring in more."""
        table = self._table
        head = without_attributes(table.code[found.start : found.body_start or found.end])
        if found.kind in (Kind.SPECIALIZATION, Kind.NESTED_TYPE, Kind.MEMBER):
            classes = [table.owners_of(found), *table.classes_in_arguments(found)]
            if found.kind is Kind.SPECIALIZATION and (one := _ONE_TEMPLATE.match(found.subject)):
                classes += self._classes_named(one[1], found)
            return classes
        if self._needs_body(found) and not _LITERAL.search(head):
            # A constant may depend on this overload, also where an argument must be converted.
            return [
                choices
                for choices, is_deduced in table.parameter_classes(found)
                if is_deduced or not any(map(table.has_converting_constructor, choices))
            ]
        return self._classes_named(head, found)

    def _classes_named(self, code: str, user: Declaration) -> list[Choices]:
        """The classes and enumerations that the code names, also through aliases."""
        table, classes = self._table, []
        visible = table.visible_from(user.scope)
        for chain in References(code).chains():
            for entity in table.resolve(chain, visible):
                first = entity.declarations[0]
                if first.kind is Kind.TYPE:
                    classes.append([entity])
                elif first.kind is Kind.ALIAS and first.start < user.start:
                    classes += self._classes_named(table.code[first.start : first.end], first)
        return classes
