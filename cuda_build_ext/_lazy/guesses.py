"""Guess which kernels a program will use next, from the one that it uses now.

A source's other kernel templates are usually stages of the same operation, and a forward pass is
usually followed by its backward pass. Of each such template, the likeliest instances are those
whose template arguments agree best with this kernel's.
"""

from __future__ import annotations

import itertools
import re

from .bundle import Bundle, Kernel

_BACKWARD = {"fwd": "bwd", "forward": "backward"}
_INSTANCES_PER_TEMPLATE = 3
_MANGLED_START = re.compile(r"_ZN?L?")
_LENGTH = re.compile(r"L?(\d+)")
_LITERAL = re.compile(r"L([a-z])(n?\d+)E")
_FLOAT_TYPE = re.compile(r"(?i)b?float\d*|half|complex")


def likely_next(bundle: Bundle, kernel: Kernel) -> list[Kernel]:
    """Return kernels that may be used soon, the best guess for each template first."""
    name = kernel.name_in(bundle)
    by_template: dict[str, list[Kernel]] = {}
    for digest in _related_sources(bundle, kernel.digest):
        for number, other in enumerate(bundle.source(digest).kernels):
            template = template_name(other)
            if template != template_name(name):
                by_template.setdefault(template, []).append(Kernel(digest, kernel.gpu, number))
    ranked = []
    for instances in by_template.values():
        instances.sort(key=lambda each: -_agreement(name, each.name_in(bundle)))
        ranked.append(instances[:_INSTANCES_PER_TEMPLATE])
    return [each for rank in itertools.zip_longest(*ranked) for each in rank if each]


def _related_sources(bundle: Bundle, digest: str) -> list[str]:
    """Return a source's backward pass, if there is a file of that name, and the source itself."""
    path = bundle.source(digest).path
    backward = re.sub("|".join(_BACKWARD), lambda found: _BACKWARD[found[0]], path)
    if backward == path:
        return [digest]
    return [*(each for each in bundle.digests if bundle.source(each).path == backward), digest]


def template_name(mangled: str) -> str:
    """Return a kernel's name without its scopes and arguments: `run` for `_ZN2my3runILi1EEEvv`."""
    start = _MANGLED_START.match(mangled)
    if start is None:
        return mangled
    name, position = mangled, start.end()
    is_nested = "N" in start[0]
    while length := _LENGTH.match(mangled, position):
        position = length.end() + int(length[1])
        name = mangled[length.end() : position]
        if not is_nested:
            break
    return name


def _agreement(one: str, other: str) -> int:
    """Count the template arguments that two names share, with those of each type in order."""
    count = 0
    ours, theirs = _arguments(one), _arguments(other)
    for kind, values in ours.items():
        count += sum(a == b for a, b in zip(values, theirs.get(kind, ()), strict=False))
    return count


def _arguments(mangled: str) -> dict[str, list[str]]:
    arguments = {"type": _FLOAT_TYPE.findall(mangled) or ["none"]}
    for kind, value in _LITERAL.findall(mangled):
        arguments.setdefault(kind, []).append(value)
    return arguments
