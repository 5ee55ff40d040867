"""What the compilers print, as records and in the lines of a caller's string."""

import pickle

import pytest

from cuda_build_ext import (
    BuildTimeoutError,
    CompileError,
    Diagnostic,
    MachineError,
    MemoryLimitError,
)
from cuda_build_ext._build import messages
from cuda_build_ext._jit.inline import InlineSource, with_own_lines

SOURCE = ["\tint   y =    x  +  missing;", "int z = M(1);"]


def parse(output):
    return list(messages.parse(output, lambda file, line: SOURCE[line - 1] if line < 3 else ""))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a b.cpp:7:3: error: no: this", ("a b.cpp", 7, 3, "error", "no: this")),
        ("a.h:7:3: fatal error: x.h: No such file", ("a.h", 7, 3, "error", "x.h: No such file")),
        ("\x1b[1ma.h:7:3:\x1b[m warning: odd [-Wodd]", ("a.h", 7, 3, "warning", "odd [-Wodd]")),
        ("a.cu(7): warning #177-D: unused", ("a.cu", 7, None, "warning", "unused")),
        ("a.cpp:7:3:   required from here", ("a.cpp", 7, 3, "note", "required from here")),
        ("ptxas error   : too much", (None, None, None, "error", "too much")),
        ("ptxas /t/a.ptx, line 45; error   : no foo", (None, None, None, "error", "no foo")),
        ("nvcc fatal   : Unknown option", (None, None, None, "error", "Unknown option")),
        ("g++: error: unrecognized option", (None, None, None, "error", "unrecognized option")),
        ("ld: cannot find -lx", (None, None, None, "error", "ld: cannot find -lx")),
    ],
)
def test_each_tools_line_becomes_one_record(line, expected):
    others = (
        "    7 | x = 1; // a.cpp:1:1: error: quoted\ncollect2: error: ld returned 1 exit status"
    )
    assert parse(f"ptxas info    : 0 bytes gmem\n{line}\n{line}\n{others}") == [expected]


def test_nvccs_caret_gives_a_column_of_the_source_unless_a_macro_hides_it():
    spaced = "a.cu(1): error: x\n   int y = x + missing;\n               ^\n"
    assert parse(spaced)[0].column == SOURCE[0].index("missing") + 1
    expanded = "a.cu(2): error: x\n  int z = 1 + missing;\n              ^\n"
    assert parse(expanded)[0].column is None


def test_a_macro_before_the_caret_does_not_hide_the_column():
    output = "a.cu(2): error: x\n            void k() { oops = 1; }\n                       ^\n"
    (found,) = messages.parse(output, lambda *_: "__global__ void k() {   oops = 1; }  // sets it")
    assert found.column == 25


def test_the_line_that_instantiates_a_template_is_a_note():
    output = (
        'x.h(9): error: no\n          detected during instantiation of "k<T>" at line 4 of a.cu'
    )
    assert parse(output)[1] == ("a.cu", 4, None, "note", 'instantiation of "k<T>"')


def test_a_flood_of_warnings_hides_no_error():
    warnings = [f"a.cpp:{line}:1: warning: odd" for line in range(3, 1000)]
    found = parse("\n".join([*warnings, "a.cpp:1000:1: error: last"]))
    assert len(found) == messages.MAX_DIAGNOSTICS and found[0].message == "last"


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("a.cu(4): error: x (declared at line 3)", "a.cu(2): error: x (declared at line 1)"),
        ("a.cu:3:9: error: x\n    3 | a.cu:3", "a.cu:1:9: error: x\n    1 | a.cu:3"),
        ("x.h:3:9: error: x\n    3 | y", "x.h:3:9: error: x\n    3 | y"),
        ("x.h(3): error: x at line 4 of a.cu", "x.h(3): error: x at line 2 of a.cu"),
        ("sub/a.cu:3:1: error: x", "sub/a.cu:3:1: error: x"),
        ("In file included from a.cu:2:", "In file included from <headers>:2:"),
        ("a.cu:6:1: error: x\n    6 | y", "<bindings>:2:1: error: x\n    2 | y"),
    ],
)
def test_lines_are_counted_in_the_callers_string(printed, shown):
    source = InlineSource.of(["#include <a>", "#include <b>"], ["one\ntwo"], ["module {", "}"])
    assert with_own_lines(printed, {"a.cu": source}) == shown


@pytest.mark.parametrize("kind", [CompileError, BuildTimeoutError, MemoryLimitError, MachineError])
def test_an_error_crosses_processes_and_has_one_type(kind):
    error = kind("summary", "detail", fix="fix")
    error.diagnostics = (Diagnostic("a.cu", 1, None, "error", "x"),)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.diagnostics) == (kind, str(error), error.diagnostics)
    assert isinstance(copy, TimeoutError) == (kind is BuildTimeoutError)
    assert isinstance(copy, CompileError) == (kind is CompileError)
    assert str(error.diagnostics[0]) == "a.cu:1: error: x"
