"""Telling a compile that we understand from any other call. No compiler runs."""

import shlex

import pytest

from cuda_build_ext._cache.include_scan import parse_depfile
from cuda_build_ext._intercept.call import DepfileRequest, full_arguments, is_probe, parse_compile
from cuda_build_ext._intercept.outputs import depfile_text
from cuda_build_ext._intercept.temporary_dirs import find_temporary_dirs


def parse(line, **variables):
    compiler, *arguments = shlex.split(line)
    full = full_arguments(compiler, arguments, variables)
    return None if full is None else parse_compile(compiler, full)


@pytest.mark.parametrize(
    ("line", "source", "flags", "output"),
    [
        ("nvcc -c src/a.cu", "src/a.cu", "", "a.o"),
        ("nvcc --compile a.cu --output-file=b.o -O3", "a.cu", "-O3", "b.o"),
        ("nvcc -x cu -c a.cpp -o=b.o", "a.cpp", "", "b.o"),
        ("nvcc -dc a.cu -o b.o", "a.cu", "-rdc=true", "b.o"),
        ("nvcc -Xcompiler -fPIC -I inc -c a.cu", "a.cu", "-Xcompiler -fPIC -I inc", "a.o"),
        (
            "nvcc -forward-unknown-to-host-compiler -fPIC -Wall -c a.cu",
            "a.cu",
            "-forward-unknown-to-host-compiler -fPIC -Wall",
            "a.o",
        ),
        ("g++ -c a.cc -ob.o -D X=1 -flto=auto", "a.cc", "-D X=1 -flto=auto", "b.o"),
        ("c++ -fdiagnostics-color=always -o b.o -c ../a.cpp", "../a.cpp", "", "b.o"),
    ],
)
def test_a_compile_is_understood(line, source, flags, output):
    call = parse(line)
    assert (call.source, call.flags, call.output) == (source, tuple(flags.split()), output)
    assert call.depfile is None


@pytest.mark.parametrize(
    "line",
    [
        "nvcc --version",
        "nvcc a.cu -o program",
        "nvcc -dlink a.o -o link.o",
        "nvcc -c a.cu b.cu",
        "nvcc -c a.cpp",
        "nvcc -x c++ -c a.cu",
        "nvcc -c a.cu -E",
        "nvcc -c a.cu -M",
        "nvcc -c a.cu -ptx",
        "nvcc -c a.cu -v",
        "nvcc -c a.cu --dryrun",
        "nvcc -c a.cu --keep",
        "nvcc -c a.cu -odir out",
        "nvcc -c a.cu -o a.o -o b.o",
        "nvcc -c a.cu -o",
        "nvcc -c a.cu -o -",
        "nvcc -c a.cu -MF a.d",
        "nvcc -c a.cu -MD -MQ a.o",
        "nvcc -c a.cu -fPIC",
        "nvcc -c a.cu --an-option-of-the-future",
        "nvcc -c a.cu -Xcompiler -MD",
        "nvcc -c a.cu -Xcompiler=--coverage",
        "nvcc -c a.cu -Xptxas=--options-file=x",
        "nvcc -c a.cu '-DUSER=$USER'",
        "nvcc -c a.cu ''",
        "nvcc -c a.cu --options-file missing.rsp",
        "g++ -c a.c",
        "g++ -c -",
        "g++ -dc a.cpp",
        "g++ -c -x c++ a.cudafe1.cpp",
        "g++ -c a.cpp -S",
        "g++ -c a.cpp -fsyntax-only",
        "g++ -c a.cpp -gsplit-dwarf",
        "g++ -c a.cpp -fstack-usage",
        "g++ -c a.cpp -fopt-info=notes.txt",
        "g++ -c a.cpp -fdiagnostics-format=sarif-file",
        "g++ -c a.cpp -Wa,-al=a.lst",
        "g++ -c a.cpp -Wp,-MD,a.d",
        "g++ -c a.cpp -DWHEN=__DATE__",
    ],
)
def test_any_other_call_is_not(line):
    assert parse(line) is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nvcc -MD -MT t.o -MF x.d -c a.cu", DepfileRequest("x.d", ("t.o",), True, False)),
        (
            "nvcc --generate-dependencies-with-compile --dependency-output x.d -c a.cu",
            DepfileRequest("x.d", ("a.o",), True, False),
        ),
        (
            "g++ -MMD -MP -c a.cpp -o 'o/a b.o'",
            DepfileRequest("o/a b.d", (r"o/a\ b.o",), False, True),
        ),
        ("g++ -MD -MQ '$x' -MFx.d -c a.cpp", DepfileRequest("x.d", ("$$x",), True, False)),
    ],
)
def test_the_depfile_options_are_read(line, expected):
    call = parse(line)
    assert (call.depfile, call.flags) == (expected, ())


def test_a_depfile_can_be_read_back():
    headers = ["a b.h", "#c.h", "$d.h"]
    text = depfile_text(DepfileRequest("a.d", ("a.o",), True, True), "a.cu", [*headers, "a.cu"])
    assert parse_depfile(text) == ["a.cu", *headers]
    assert text.endswith("\n$$d.h:\n")


def test_nvccs_variables_join_its_arguments():
    call = parse("nvcc -DB -c a.cu", NVCC_PREPEND_FLAGS="-DA", NVCC_APPEND_FLAGS="-DC -O2")
    assert call.flags == ("-DA", "-DB", "-DC", "-O2")
    assert parse("nvcc -c a.cu", NVCC_APPEND_FLAGS="--keep") is None


@pytest.mark.parametrize("option", ["nvcc -c a.cu --options-file ", "g++ -c a.cpp @"])
@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('-I"a b"\n-isystem "c d" -DX=1 ', ("-Ia b", "-isystem", "c d", "-DX=1")),
        ("", ()),
        (r"-DX=\"a\"", None),
        ('-DX="a"', None),
        ("-I'a'", None),
        ("@other.rsp", None),
        ("-optf other.rsp", None),
    ],
)
def test_a_response_file_is_read_only_if_it_has_one_meaning(option, text, flags, tmp_path):
    (tmp_path / "x.rsp").write_text(text)
    call = parse(f"{option}{tmp_path}/x.rsp")
    assert (call and call.flags) == flags


def test_probes_are_known_by_their_paths():
    assert is_probe(["-c", "src.cu"], "/b/CMakeFiles/CMakeScratch/TryCompile-x")
    assert is_probe(["-c", "/b/meson-private/sanity.cu"], "/b")
    assert not is_probe(["-c", "/p/a.cu", "-o", "CMakeFiles/x.dir/a.cu.o"], "/b")


@pytest.mark.parametrize(
    "directory",
    [
        "/tmp/pip-install-abcd_123/demo_0123",
        "/tmp/pip-req-build-abcd1234",
        "/tmp/x/build-env-of-install",
        "/tmp/.tmpAbC123/sdists-v9/pypi/demo/1.0/AbC/src",
        "/tmp/tmpabcd1234/build",
    ],
)
def test_an_installers_directory_is_hidden_and_revealed(directory):
    temporary = find_temporary_dirs(parse(f"nvcc -I{directory}/src -c /project/a.cu"))
    assert temporary.paths == (directory,)
    for text in (f"-I{directory}/src", directory):
        assert directory not in temporary.hide(text)
        assert temporary.reveal(temporary.hide(text)) == text
    assert temporary.hide(f"{directory}2/a.h") == f"{directory}2/a.h"


def test_a_directory_that_reaches_the_object_is_not_hidden():
    directory = "/tmp/pip-req-build-abcd1234"
    assert not find_temporary_dirs(parse(f"g++ -DDATA={directory}/x -c {directory}/a.cpp")).paths
    assert not find_temporary_dirs(parse("g++ -I/tmp/project -c /home/me/a.cpp")).paths
