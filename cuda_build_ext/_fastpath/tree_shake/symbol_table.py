"""Name lookup over torch's declarations."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .declaration import Declaration, Kind
from .parser import Outline
from .syntax import CHAIN, NAME, PARENTHESISED, components, flatten

_NAMED_KINDS = (Kind.TYPE, Kind.ALIAS, Kind.FUNCTION, Kind.CONSTANT, Kind.DATA, Kind.PINNED)
_DIRECTIVE = re.compile(rf"\s*(using\s+namespace|namespace\s+({NAME})\s*=)\s*(?:::)?({CHAIN})\s*;")
_TEMPLATE_PARAMETER = re.compile(rf"\b(?:class|typename)\b[\s.]*({NAME})\s*[,>=]")
# From here on, a type's name may feed a computation without being a type that must exist.
_COMPUTED = re.compile(r"\b(?:typename|decltype|sizeof|\w+_[tv]\s*<|enable_if)|>\s*::|=")
_DERIVED_FROM = re.compile(
    rf"<\s*\w+\s*,\s*std::enable_if_t<\s*std::is_base_of_v<\s*({CHAIN})\s*,[\w\s:<>]*$"
)
_INHERITS_CONSTRUCTORS = re.compile(r"\busing\b[^;=]*\b(\w+)\s*(?:<[^;]*>)?\s*::\s*\1\s*;")
_PARAMETER_NAME = re.compile(rf"(?<=[\w>*&.])\s*(?<![\w:]){NAME}\s*(?=[,)])")


@dataclass(eq=False)
class Entity:
    """All declarations of one name in one namespace: overloads stay or go together."""

    name: str
    position: int
    declarations: list[Declaration] = field(default_factory=list)
    # Declarations that start before this offset are kept.
    kept_up_to: int = 0

    @property
    def is_function(self) -> bool:
        return self.declarations[0].kind is Kind.FUNCTION


class SymbolTable:
    def __init__(self, code: str, outline: Outline) -> None:
        self.declarations = outline.declarations
        self.namespaces = outline.namespaces
        self.by_name: dict[str, dict[str, Entity]] = {}
        # A name qualified by the key may be found in each of the values.
        self._nominated: defaultdict[str, set[str]] = defaultdict(set)
        self._inline = {inner for _, inner in outline.inline_namespaces}
        self._code = code
        self._convertible: dict[Entity, bool] = {}
        self._closures: dict[str, frozenset[str]] = {}
        self._required: dict[Declaration, list[list[Entity]]] = {}
        self.add_aliases(outline.inline_namespaces)
        for declaration in self.declarations:
            self._add(code, declaration)

    def _add(self, code: str, declaration: Declaration) -> None:
        if declaration.qualifiers:
            self._move_into_namespace(declaration)
        namespace = declaration.scope[-1]
        if declaration.kind is Kind.PINNED:
            if found := _DIRECTIVE.match(code, declaration.start, declaration.end):
                self.add_aliases([(found[2] or namespace, components(found[3])[-1])])
        if declaration.kind in _NAMED_KINDS and not declaration.qualifiers:
            for name in declaration.names:
                entities = self.by_name.setdefault(name, {})
                if namespace not in entities:
                    entities[namespace] = Entity(name, declaration.start)
                entities[namespace].declarations.append(declaration)

    def _move_into_namespace(self, declaration: Declaration) -> None:
        """`struct a::B {}` and `void a::f() {}` belong to `a`, where that is a namespace."""
        while declaration.qualifiers and declaration.qualifiers[0] in self.namespaces:
            visible = self.visible_from(declaration.scope)
            if self.find(declaration.qualifiers[0], visible):
                return
            declaration.scope += declaration.qualifiers[:1]
            declaration.qualifiers = declaration.qualifiers[1:]
        if not declaration.qualifiers:
            function = Kind.OPERATOR if declaration.names == ("operator",) else Kind.FUNCTION
            kinds = {Kind.NESTED_TYPE: Kind.TYPE, Kind.MEMBER: function}
            declaration.kind = kinds.get(declaration.kind, declaration.kind)

    def add_aliases(self, aliases: Iterable[tuple[str, str]]) -> None:
        for name, target in aliases:
            if target not in self._nominated[name]:
                self._nominated[name].add(target)
                self._closures.clear()

    def visible_from(self, namespaces: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*map(self._closure, namespaces))

    def _closure(self, namespace: str) -> frozenset[str]:
        if namespace not in self._closures:
            seen, pending = set(), [namespace]
            while pending:
                if (name := pending.pop()) not in seen:
                    seen.add(name)
                    pending.extend(self._nominated.get(name, ()))
            self._closures[namespace] = frozenset(seen)
        return self._closures[namespace]

    def find(self, name: str, visible: frozenset[str]) -> list[Entity]:
        entities = self.by_name.get(name)
        return [each for home, each in entities.items() if home in visible] if entities else []

    def resolve(self, chain: tuple[str, ...], visible: frozenset[str]) -> Iterator[Entity]:
        """Everything that any part of `a::b::c` may name."""
        for depth, name in enumerate(chain, 1):
            for entity in self.find(name, visible):
                if depth == len(chain) or not entity.is_function:
                    yield entity
            # `return ::f` reads like a qualified name, and means the global namespace.
            visible = self._closure(
                name if name in self._nominated or name in self.namespaces else ""
            )

    def entities_of(self, declaration: Declaration) -> list[Entity]:
        if declaration.qualifiers or declaration.kind not in _NAMED_KINDS:
            return []
        return [self.by_name[name][declaration.scope[-1]] for name in declaration.names]

    def is_associated(self, scope: tuple[str, ...], namespaces: set[str]) -> bool:
        """Whether argument-dependent lookup for a type in `namespaces` searches `scope`."""
        home = scope[-1]
        inline_children = self._nominated.get(home, set()) & self._inline
        return home in namespaces or home in self._inline or bool(inline_children & namespaces)

    def owners_of(self, declaration: Declaration) -> list[Entity]:
        """The template that this specialises or the outermost class that it is a member of."""
        visible = self._closure(declaration.scope[-1])
        found = self.find((*declaration.qualifiers, *declaration.names)[0], visible)
        # Through an alias, the real owner could be kept while the alias is not.
        aliased = any(each.declarations[0].kind is Kind.ALIAS for each in found)
        return [] if aliased else found

    def is_conversion_target(self, entity: Entity) -> bool:
        """Whether an argument of another type could become this class, unnamed."""
        if entity not in self._convertible:
            text = "".join(self._code[each.start : each.end] for each in entity.declarations)
            constructors = [
                (found[1], parentheses[0])
                for found in re.finditer(rf"(explicit\s+)?(?<![\w~]){entity.name}\s*(?=\()", text)
                if (parentheses := PARENTHESISED.match(text, found.end()))
            ]
            is_copy = re.compile(rf"\(\s*(?:const\s+)?{entity.name}\s*&")
            self._convertible[entity] = _INHERITS_CONSTRUCTORS.search(text) is not None or any(
                not explicit and not is_copy.match(parameters) and _takes_one(parameters)
                for explicit, parameters in constructors
            )
        return self._convertible[entity]

    def imported_by(self, entity: Entity) -> list[Entity]:
        """The class that `using a::X;` stands for. Naming one is the same as naming the other."""
        if len(entity.declarations) == 1 and (imported := entity.declarations[0].imported):
            found = self.find(entity.name, self._closure(imported))
            if all(each.declarations[0].is_class for each in found):
                return found
        return []

    def template_parameters(self, declaration: Declaration) -> set[str]:
        return set(_TEMPLATE_PARAMETER.findall(declaration.template_header))

    def types_required_by(self, declaration: Declaration) -> list[list[Entity]]:
        """Classes that must exist for this to match anything: one from each inner list."""
        if declaration not in self._required:
            self._required[declaration] = []  # ends a cycle of aliases
            self._required[declaration] = list(self._required_types(declaration))
        return self._required[declaration]

    def takes_type_of_its_namespace(self, function: Declaration) -> bool:
        return any(
            entity.declarations[0].scope[-1] == function.scope[-1]
            for choices in self.types_required_by(function)
            for entity in choices
        )

    def _required_types(self, declaration: Declaration) -> Iterator[list[Entity]]:
        subject = declaration.subject
        if derived := _DERIVED_FROM.match(subject):
            subject = derived[1]
        elif computed := _COMPUTED.search(subject):
            subject = subject[: _argument_start(subject, computed.start())]
        if subject.startswith("("):
            subject = _PARAMETER_NAME.sub(" ", subject)
        visible = self.visible_from((*declaration.scope, *declaration.qualifiers))
        parameters = set(re.findall(NAME, declaration.template_header))
        for chain in map(components, re.findall(rf"(?<!\w){CHAIN}", subject)):
            scope = visible
            for name in chain if chain[0] not in parameters else ():
                found = [
                    each for each in self.find(name, scope) if each.position < declaration.start
                ]
                yield from self._as_required(found)
                scope = self._closure(name)

    def _as_required(self, found: list[Entity]) -> Iterator[list[Entity]]:
        found = [target for entity in found for target in self.imported_by(entity) or [entity]]
        first = [entity.declarations[0] for entity in found]
        if found and all(each.kind is Kind.TYPE and not each.has_enumerators for each in first):
            yield found
        elif len(found) == 1 and first[0].kind is Kind.ALIAS:
            yield from self.types_required_by(first[0])


def _takes_one(parentheses: str) -> bool:
    first, *others = flatten(parentheses[1:-1]).split(",")
    return bool(first.strip()) and all("=" in each or "..." in each for each in others[:1])


def _argument_start(subject: str, position: int) -> int:
    """Where the top-level parameter or template argument that holds `position` starts."""
    if not subject.startswith(("(", "<")):
        return 0
    return flatten(subject[1:-1]).rfind(",", 0, max(position - 1, 0)) + 1
