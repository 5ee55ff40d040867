"""Decide which of torch's declarations a translation unit can depend on.

docs/fast-path.md states the rules and why each is sound.
"""

from __future__ import annotations

from collections.abc import Iterable

from . import parser, references
from .declaration import Declaration, Kind
from .host_bodies import HostBodies
from .references import References
from .symbol_table import Entity, SymbolTable

# Early headers hold these only by pointer or reference, and their definitions bring most of
# TorchScript. Each is defined once later text names it, or the user calls a function that does.
_OPAQUE = frozenset(
    "Await ClassType Code CompilationUnit Dict EnumHolder Function FunctionSchema Future Graph "
    "IValue List Node Object OperatorHandle PyObjectHolder RRefInterface".split()
)
_FOREIGN_NAMESPACES = frozenset({"std", "thrust", "__gnu_cxx"})
_FOUND_IMPLICITLY = (Kind.MEMBER, Kind.NESTED_TYPE, Kind.OPERATOR, Kind.SPECIALIZATION)


def unneeded(
    code: str, index: SymbolTable, user_code: str, library_code: str, host_bodies: HostBodies | None
) -> tuple[list[Declaration], list[Declaration]]:
    """The declarations that can go, and the kept functions whose bodies can."""
    search = _Search(code, index, user_code, library_code, host_bodies)
    search.run()
    candidates = (*index.declarations, *search.separable)
    return [each for each in candidates if each not in search.kept], search.emptied


def _is_foreign(declaration: Declaration) -> bool:
    return not _FOREIGN_NAMESPACES.isdisjoint(declaration.scope)


class _Search:
    def __init__(
        self,
        code: str,
        index: SymbolTable,
        user_code: str,
        library_code: str,
        host_bodies: HostBodies | None,
    ) -> None:
        self.code = code
        self.host_bodies = host_bodies
        self.emptied: list[Declaration] = []
        self.index = index
        self.kept: set[Declaration] = set()
        self.unread: list[Declaration] = []
        # Member functions of kept classes, which stay only if something names them.
        self.separable: list[Declaration] = []
        self.siblings: dict[Declaration, set[str]] = {}
        self.waiting = [each for each in index.declarations if each.kind in _FOUND_IMPLICITLY]
        self.waiting_functions: dict[str, list[Declaration]] = {}
        self.namespaces_with_types = {""}

        self.user = References(user_code)
        self.user_calls = self.user.calls()
        self.user_chains = self.user.chains | self.user.passed_through
        self.user_names = self.user.members() | {chain[-1] for chain in self.user_chains}
        self.library_calls = references.library_calls(library_code)
        self.template_calls = set(references.CUSTOMIZATION_POINTS)
        self.braced_calls = set(self.user.braced_calls())
        self.named_functions: set[str] = set()
        self.members = self.user_names | references.library_members(library_code)

    def run(self) -> None:
        self._keep_what_the_user_names()
        for declaration in self.index.declarations:
            if declaration.kind is Kind.FUNCTION:
                self.waiting_functions.setdefault(declaration.names[0], []).append(declaration)
                if _is_foreign(declaration):
                    self.named_functions.add(declaration.names[0])
            elif declaration.kind is Kind.PINNED or (
                declaration.kind not in _FOUND_IMPLICITLY and _is_foreign(declaration)
            ):
                self._keep(declaration)
        while True:
            while self.unread:
                self._follow(self.unread.pop())
            self._keep_what_needs_no_name()
            if not self.unread:
                return

    def _keep_what_the_user_names(self) -> None:
        self.index.add_aliases(self.user.aliases)
        visible = self.index.visible_from({"", *self.user.opened})
        for chain in self.user_chains:
            self._keep_entities(self.index.resolve(chain, visible))
            if chain[0] != "std":  # the user's own namespace may nominate one of torch's
                for name in chain[1:]:
                    self._keep_entities(self.index.find(name, visible))

    def _keep_what_needs_no_name(self) -> None:
        self.waiting = [each for each in self.waiting if each not in self.kept]
        for declaration in self.waiting:
            if self._is_found_implicitly(declaration):
                self._keep(declaration)
        called = self.named_functions | self.user_calls | self.template_calls | self.library_calls
        for name in called & self.waiting_functions.keys():
            for function in self.waiting_functions[name]:
                if function not in self.kept and self._may_be_chosen(function):
                    self._keep(function)

    def _keep(self, declaration: Declaration) -> None:
        if declaration not in self.kept:
            self.kept.add(declaration)
            self.unread.append(declaration)
            if declaration.kind is Kind.TYPE:
                self.namespaces_with_types.add(declaration.scope[-1])

    def _keep_entities(
        self, entities: Iterable[Entity], before: int | None = None, *, complete: bool = True
    ) -> None:
        """Keep what a mention can see from offset `before`. The user's mentions see everything."""
        for entity in entities:
            limit = len(self.code) if before is None else before
            first = entity.declarations[0]
            if first.start >= limit or (first.kind is Kind.FUNCTION and _is_foreign(first)):
                continue
            if first.imported:
                self._keep_entities(self.index.imported_by(entity), before, complete=complete)
            is_repeatable = first.kind in (Kind.FUNCTION, Kind.ALIAS)
            if complete and not is_repeatable and entity.name not in _OPAQUE:
                limit = len(self.code)
            if limit <= entity.kept_up_to:
                continue
            entity.kept_up_to = limit
            has_overloads = before is not None and len(entity.declarations) > 1
            for declaration in entity.declarations:
                if has_overloads and declaration.kind is Kind.FUNCTION:
                    self.named_functions.add(entity.name)
                elif declaration.start < limit:
                    self._keep(declaration)

    def _follow(self, declaration: Declaration) -> None:
        text = self._own_text(declaration)
        used = References(text)
        self.index.add_aliases(used.aliases)
        self._keep_what_it_names(declaration, used)
        if declaration.kind is not Kind.FUNCTION:
            own = self.index.entities_of(declaration)
            self._keep_entities(own, declaration.end, complete=False)
        self.members |= used.members()
        if declaration.is_class or declaration.kind is Kind.MEMBER or declaration.qualifiers:
            self.members |= used.own_members()
        if declaration.template_header or "template" in text or "auto" in text:
            # A member of the same name turns argument-dependent lookup off.
            self.template_calls |= used.calls().difference(self.siblings.get(declaration, ()))
        self.braced_calls.update(used.braced_calls())

    def _keep_what_it_names(self, declaration: Declaration, used: References) -> None:
        index, end = self.index, declaration.end
        visible = index.visible_from({*declaration.scope, *declaration.qualifiers, *used.opened})
        parameters = index.template_parameters(declaration)
        siblings = self.siblings.get(declaration, set())
        for chain in used.chains:
            name = chain[0]
            if len(chain) > 1:
                self._keep_entities(index.resolve(chain, visible), end)
            elif name in index.by_name and name not in parameters and name not in siblings:
                found = index.find(name, visible)
                if any(each.is_function for each in found) and used.is_variable(name):
                    found = [each for each in found if not each.is_function]
                self._keep_entities(found, end)
        for chain in used.passed_through:
            self._keep_entities(index.resolve(chain[:-1], visible), end)
            self._keep_entities(index.resolve(chain, visible), end, complete=False)
        for name in set(used.elaborated()) - parameters - _OPAQUE:
            self._keep_entities(index.find(name, visible))
        is_function = declaration.kind in (Kind.MEMBER, Kind.FUNCTION)
        if is_function and declaration.names[0] in self.user_names:
            for chain in used.chains | used.passed_through:
                if chain[-1] in _OPAQUE:
                    self._keep_entities(index.resolve(chain, visible))

    def _own_text(self, declaration: Declaration) -> str:
        """Its text, less its own name and the member functions that wait to be named."""
        if declaration.is_class and declaration.is_definition:
            return self._class_text(declaration)
        if declaration.is_class and declaration.kind is Kind.TYPE:  # `struct X;`
            return declaration.template_header
        if declaration.imported and self.index.imported_by(self.index.entities_of(declaration)[0]):
            return ""
        is_empty = self._empties(declaration, in_class=declaration in self.siblings)
        text = self.code[
            declaration.start : declaration.body_start if is_empty else declaration.end
        ]
        if declaration.kind in (Kind.FUNCTION, Kind.MEMBER):
            return text.replace(f" {declaration.names[0]}(", " (", 1)
        return text

    def _class_text(self, owner: Declaration) -> str:
        functions = parser.member_functions(self.code, owner)
        members = [each for each in functions if each.kind is Kind.MEMBER]
        self.siblings[owner] = {member.names[0] for member in members}
        for member in members:
            self.siblings[member] = self.siblings[owner]
            member.scope = (*owner.scope, *owner.qualifiers)
        self.separable += members
        self.waiting += members
        parts, position = [], owner.start
        for each in functions:
            if each.kind is Kind.MEMBER or self._empties(each, in_class=True):
                parts.append(
                    self.code[
                        position : each.start if each.kind is Kind.MEMBER else each.body_start
                    ]
                )
                position = each.end
        return " ".join([*parts, self.code[position : owner.end]])

    def _empties(self, function: Declaration, *, in_class: bool) -> bool:
        if self.host_bodies is None or not self.host_bodies.can_empty(function, in_class=in_class):
            return False
        self.emptied.append(function)
        return True

    def _is_found_implicitly(self, declaration: Declaration) -> bool:
        """Whether the compiler may reach this although no kept text names it in its scope."""
        if declaration.kind is Kind.OPERATOR:
            # One with no name is a static_assert.
            return self._has_its_types(declaration, or_converts=bool(declaration.names))
        if declaration.kind is Kind.MEMBER:
            name = declaration.names[0]
            is_special = name == "operator" or name.lstrip("~") in declaration.qualifiers
            if not is_special and name not in self.members:
                return False
            if not declaration.qualifiers:
                return True
        return self._has_its_owner(declaration) and self._has_its_types(declaration)

    def _may_be_chosen(self, function: Declaration) -> bool:
        name = function.names[0]
        named_up_to = self.index.entities_of(function)[0].kept_up_to
        if function.start < named_up_to:
            if name in self.braced_calls or self._has_its_types(function, or_converts=True):
                return True
        # A later definition of a kept prototype has its types: the prototype named them.
        elif (named_up_to or _is_foreign(function)) and self._has_its_types(function):
            return True
        if not self.index.is_associated(function.scope, self.namespaces_with_types):
            return False
        is_called = name in self.user_calls or name in self.template_calls
        if name in self.library_calls and not is_called:
            is_called = self.index.takes_type_of_its_namespace(function)
        return is_called and (
            name in self.braced_calls or self._has_its_types(function, or_converts=True)
        )

    def _has_its_owner(self, declaration: Declaration) -> bool:
        """Whether the template that it specialises, or the class that it belongs to, is kept."""
        owners = self.index.owners_of(declaration)
        if declaration.qualifiers:
            return not owners or any(map(self._is_complete, owners))
        return not owners or any(owner.kept_up_to for owner in owners)

    def _has_its_types(self, declaration: Declaration, *, or_converts: bool = False) -> bool:
        return all(
            any(map(self._is_complete, choices))
            or (or_converts and any(map(self.index.is_conversion_target, choices)))
            for choices in self.index.types_required_by(declaration)
        )

    def _is_complete(self, entity: Entity) -> bool:
        definitions = [each for each in entity.declarations if each.is_definition]
        return not self.kept.isdisjoint(definitions) if definitions else entity.kept_up_to > 0
