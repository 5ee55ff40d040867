"""Read a shared library without loading it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from elftools.elf.elffile import ELFFile

from .._model.errors import BuildError
from .fatbin import Image, read_images

MAX_SYMBOLS = 2_000_000


@dataclass(frozen=True)
class Library:
    machine: str
    needed: tuple[str, ...]
    run_paths: tuple[str, ...]
    undefined: tuple[str, ...]  # less the weak ones, which may stay so
    versions_needed: Mapping[str, tuple[str, ...]]  # such as GLIBCXX_3.4.30, by library
    images: list[tuple[Image, ...]]


@contextlib.contextmanager
def _opened(file: IO[bytes]) -> Iterator[Any]:
    try:
        yield ELFFile(file)
    except BuildError:
        raise
    except Exception as error:  # damaged input makes pyelftools raise errors of many types
        raise BuildError(f"it is no readable ELF file: {error}") from None


def read_library(file: IO[bytes]) -> Library:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    with _opened(file) as elf:
        sections = list(elf.iter_sections())
        stored = (each for each in sections if each["sh_type"] != "SHT_NOBITS")
        if any(each["sh_offset"] + each["sh_size"] > size for each in stored):
            raise BuildError("it is truncated")
        tags = [tag for each in _of_type(sections, "DYNAMIC") for tag in each.iter_tags()]
        paths = (getattr(tag, "runpath", None) or getattr(tag, "rpath", "") for tag in tags)
        return Library(
            machine=str(elf["e_machine"]).removeprefix("EM_").lower(),
            needed=tuple(tag.needed for tag in tags if tag.entry.d_tag == "DT_NEEDED"),
            run_paths=tuple(folder for each in paths for folder in each.split(":") if folder),
            undefined=tuple(
                name for each in _of_type(sections, "DYNSYM") for name in _undefined(each)
            ),
            versions_needed=dict(
                pair for each in _of_type(sections, "GNU_verneed") for pair in _versions(each)
            ),
            images=[
                images
                for each in sections
                if each.name == ".nv_fatbin" and each["sh_type"] == "SHT_PROGBITS"
                for images in read_images(each.data())
            ],
        )


def _of_type(sections: Iterable[Any], kind: str) -> Iterator[Any]:
    return (each for each in sections if each["sh_type"] == f"SHT_{kind}")


def _undefined(table: Any) -> Iterator[str]:
    if table.num_symbols() > MAX_SYMBOLS:
        raise BuildError(f"it has more than {MAX_SYMBOLS} symbols")
    for symbol in table.iter_symbols():
        if symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL":
            yield symbol.name


def _versions(section: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A damaged count could make this list go round and round, so the section's size bounds it."""
    room = section["sh_size"] // 16
    for library, versions in section.iter_versions():
        room -= 1 + library["vn_cnt"]
        if room < 0:
            raise BuildError("its list of symbol versions is damaged")
        yield library.name, tuple(each.name for each in versions)


def versions_defined(path: str) -> set[str]:
    with open(path, "rb") as file, _opened(file) as elf:
        tables = _of_type(elf.iter_sections(), "GNU_verdef")
        return {next(names).name for each in tables for _, names in each.iter_versions()}


def not_defined_in(path: str, symbols: Iterable[str]) -> list[str]:
    """Through the library's hash table: torch's have too many symbols to list."""
    with open(path, "rb") as file, _opened(file) as elf:
        sections = list(elf.iter_sections())
        table = next(_of_type(sections, "GNU_HASH"), None) or next(_of_type(sections, "HASH"), None)
        if table is None:
            return list(symbols)
        found = ((name, table.get_symbol(name)) for name in symbols)
        return [name for name, symbol in found if not symbol or symbol["st_shndx"] == "SHN_UNDEF"]
