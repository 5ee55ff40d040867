"""Work on headers is done once, and what was built before never changes the result."""

import itertools

import pytest
from mini_torch import Mini
from projects import call, function

from cuda_build_ext import BuildError

pytestmark = pytest.mark.integration

REUSED_PREFIX = "reused prefix host"
REUSED_INDEX = "reused index"
numbers = itertools.count()


def value(project):
    """Call the library under a new name, since the loader remembers a library by its path."""
    return call((project.root / "ext.so").rename(project.root / f"{next(numbers)}.so"))


def warmed(project, header, start="", name="a.cpp", **options):
    """Return a `Mini` whose prefix is cached. On a machine with no idle core, that takes two builds."""
    mini = Mini(project, header)
    for result in "12":
        mini.build(start + function(result), name, **options)
    return mini


@pytest.mark.parametrize("name", ["a.cpp", "a.cu"])
def test_an_edit_skips_the_includes_and_gives_a_first_builds_bytes(name, project):
    header = "#define TWICE(x) (2 * (x))\nnamespace at { inline int f() { return 4; } }"
    mini = warmed(project, header, name=name, flags=["-g"])
    source = "\n" * 12 + function("TWICE(at::f()) + __LINE__")
    output = mini.build(source, name, flags=["-g"])
    assert {REUSED_INDEX, REUSED_PREFIX} <= set(output.events)
    assert ("reused prefix compute_80" in output.events) == (name == "a.cu")
    reused = (project.root / "ext.so").read_bytes()
    assert REUSED_PREFIX not in mini.build(source, name, flags=["-g"], cache=False).events
    assert (project.root / "ext.so").read_bytes() == reused
    assert value(project) == 22


@pytest.mark.parametrize(("is_sdist", "first_to_reuse"), [(False, 2), (True, 3)])
def test_an_idle_core_records_no_prefix_of_an_sdist(is_sdist, first_to_reuse, project, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    if is_sdist:
        project.write("PKG-INFO", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    mini = Mini(project, "")
    for number in (1, 2, 3):
        output = mini.build(function(str(number)), "a.cpp")
        assert (REUSED_PREFIX in output.events) == (number >= first_to_reuse)


def test_verify_covers_a_reused_prefix_and_index(project):
    mini = warmed(project, "", verify=True)
    output = mini.build(function("3"), "a.cpp", verify=True)
    assert {REUSED_PREFIX, REUSED_INDEX, "verified"} <= set(output.events)


def test_another_source_shares_the_index_and_keeps_what_it_names(project):
    mini = Mini(
        project, "namespace at { inline int f(long) { return 0; } inline int f(int) { return 7; } }"
    )
    mini.build(function("1"), "a.cpp")
    assert REUSED_INDEX in mini.build(function("at::f(0)"), "b.cpp").events
    assert value(project) == 7


def test_a_using_directive_before_a_header_has_an_index_of_its_own(project):
    project.write(
        "framework/late.h",
        "inline int f(long) { return 0; } namespace c10 { inline int g() { return f(0); } }\n",
    )
    mini = Mini(project, "namespace at { inline int f(int) { return 7; } }")
    for before, expected in (("int unused;", 0), ("using namespace at;", 7)):
        mini.build(f"{before}\n#include <late.h>\n{function('c10::g()')}", "a.cpp")
        assert value(project) == expected


def test_a_changed_or_shadowed_header_is_read_again(project):
    project.write("second/n.h", "#define N 5\n")
    project.write("first/other.h", "")
    start, flags = '#include "n.h"\n', ["-Ifirst", "-Isecond"]
    mini = warmed(project, "", start, flags=flags)
    assert REUSED_PREFIX in mini.build(start + function("N"), "a.cpp", flags).events
    for number, path in enumerate(("second/n.h", "first/n.h", "n.h")):
        project.write(path, f"#define N {number}\n")
        assert REUSED_PREFIX not in mini.build(start + function("N"), "a.cpp", flags).events
        assert value(project) == number


POPPED = '#define N 5\n#pragma push_macro("N")\n#undef N\n#define N 6\n'
POP = '#pragma pop_macro("N")\n'
RAW_MACRO = '#define USAGE R"(a \\\n  b \\\n  c)"'
# This follows an `#if`, and makes `value()` return whether its condition holds.
CHOOSE = "\nenum { chosen = 1 };\n#else\nenum { chosen = 0 };\n#endif\n" + function("chosen")


@pytest.mark.parametrize(
    ("header", "rest", "expected"),
    [
        (POPPED + POP + "#define M N", function("M"), 5),
        (POPPED + POP + "#define M N", "#if M == 5" + CHOOSE, 1),
        (POPPED, POP + function("N"), 5),
        (POPPED + '#define POP _Pragma("pop_macro(\\"N\\")")', "POP\n" + function("N"), 5),
        ("#define GONE\n#undef GONE", "#ifdef GONE" + CHOOSE, 0),
        ("#define GONE\n#undef GONE\n#define HAS defined(GONE)", "#if HAS" + CHOOSE, 0),
        (POPPED + POP + "#define JOIN(a, b) a##b\n#define M JOIN(N,)", function("M"), 5),
        (RAW_MACRO, function("sizeof USAGE"), 14),
        ("#undef __linux__", "#ifdef __linux__" + CHOOSE, 0),
        ("enum { a = __COUNTER__, b = __COUNTER__ };\n#define ID __COUNTER__", function("ID"), 2),
        ("#define BASE __BASE_FILE__", function("sizeof BASE + sizeof __FILE__"), 12),
        ('#define HAS __has_include("a.cpp")', "#if HAS" + CHOOSE, 1),
        ('const char s[] = R"(\n#define N 6\n)";\nenum { N = 5 };', function("N + sizeof s"), 19),
        ("", 'const char s[] = R"(\n#include <x>\n#undef N\n)";' + function("sizeof s"), 24),
        ("#pragma once\nenum { once = 3 };", "%:include <mini.h>\n" + function("once"), 3),
    ],
)
def test_the_preprocessors_state_is_restored_or_not_relied_on(header, rest, expected, project):
    output = warmed(project, header).build(rest, "a.cpp")
    assert output.by("plain") == []
    assert value(project) == expected


@pytest.mark.parametrize(("header", "skips"), [("", True), ("enum { a = __COUNTER__ };", False)])
def test_a_source_that_uses_the_counter_skips_only_includes_that_dont(header, skips, project):
    start = "enum { counted = __COUNTER__ };"
    output = warmed(project, header, start).build(start + function("counted"), "a.cpp")
    assert (REUSED_PREFIX in output.events) == skips
    assert value(project) == (0 if skips else 1)


def test_a_poisoned_name_is_still_refused(project):
    mini = warmed(project, "#pragma GCC poison bad")
    with pytest.raises(BuildError, match="poisoned"):
        mini.build("int bad;" + function("bad"), "a.cpp")


def test_warnings_are_those_of_a_first_build(project):
    mini = warmed(project, "#define N 1")
    assert '"N" redefined' in mini.build("#define N 2\n" + function("N"), "a.cpp")


SIZE = "#define TEXT(x) #x\n#define SIZE(x) sizeof TEXT(x)\n#define JOIN(a, b) a##b\n"


@pytest.mark.parametrize(
    "name", ["TORCH_EXTENSION_NAME", "FROM_A_FLAG", "JOIN(TORCH_, EXTENSION_NAME)"]
)
def test_a_header_that_uses_the_extensions_name_gets_each_one(name, project):
    flags = ["-DFROM_A_FLAG=TORCH_EXTENSION_NAME"]
    header = f"{SIZE}enum {{ n = SIZE({name}) }};"
    mini = warmed(project, header, flags=[*flags, "-DTORCH_EXTENSION_NAME=a"])
    mini.build(function("n"), "a.cpp", [*flags, "-DTORCH_EXTENSION_NAME=abc"])
    assert value(project) == 4


def test_extensions_of_other_names_share_includes_that_dont_use_the_name(project):
    start = "enum { n = SIZE(TORCH_EXTENSION_NAME) };\n"
    mini = warmed(project, SIZE, start, flags=["-DTORCH_EXTENSION_NAME=a"])
    output = mini.build(start + function("n"), "a.cpp", ["-DTORCH_EXTENSION_NAME=abc"])
    assert REUSED_PREFIX in output.events
    assert value(project) == 4


@pytest.mark.parametrize("flag", ["-imacros", "-include"])
def test_a_forced_headers_macros_are_restored(flag, project):
    project.write("forced.h", "#define N 5\n")
    mini = warmed(project, "", flags=[flag, "forced.h"])
    mini.build("#ifdef N" + CHOOSE, "a.cpp", [flag, "forced.h"])
    assert value(project) == 1


@pytest.mark.parametrize("name", ["a.cpp", "a.cu"])
@pytest.mark.parametrize(
    ("definition", "size"), [(RAW_MACRO, 14), ('const char USAGE[] = R"(a\n  # b)";', 8)]
)
def test_a_raw_string_of_several_lines_keeps_its_text(definition, size, name, project):
    start = f"{definition}\n"
    output = warmed(project, "", start, name).build(start + function("sizeof USAGE"), name)
    assert output.by("plain") == []
    assert value(project) == size
