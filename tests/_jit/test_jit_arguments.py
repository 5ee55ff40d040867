"""What the loaders make of their arguments. Nothing is compiled."""

import inspect
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from cuda_build_ext import (
    BuildError,
    SettingError,
    build,
    build_inline,
    compile_inline,
    get_plugin,
    load,
    load_inline,
)
from cuda_build_ext._jit import api
from cuda_build_ext._jit.request import absolute, split_flags


@pytest.fixture
def requested(monkeypatch):
    """Makes each loader return what it asked to have built."""

    def describe(request):
        inline = {name: source.text for name, source in request.inline.items()}
        described = SimpleNamespace(inline=inline, options=SimpleNamespace(**request.options))
        return SimpleNamespace(load=lambda: described)

    monkeypatch.setattr(api, "find_or_build", describe)
    monkeypatch.setattr(api, "imported_torch", lambda: None)
    monkeypatch.setattr(api, "needs_torchs_loader", lambda: False)


def test_flags_are_split_as_a_shell_would():
    assert split_flags(["-DN=2 -O1", "'-DS=\"a b\"'"]) == ("-DN=2", "-O1", '-DS="a b"')
    assert split_flags("-O1 -g") == ("-O1", "-g")
    assert split_flags(None) == ()
    with pytest.raises(SettingError, match="can't be split"):
        split_flags(["-D'"])


def test_paths_may_be_one_or_several():
    assert absolute(Path("a.cu")) == (os.path.abspath("a.cu"),)
    assert absolute(["a.cu", " /b.cu "], "/src") == ("/src/a.cu", "/b.cu")
    assert absolute(None) == absolute("") == ()


def test_inline_sources_get_torchs_headers_and_the_bindings(requested):
    inline = load_inline("m", ["int f();", "int g();"], "int f() {}", functions=["f"]).inline
    assert inline["main.cpp"].splitlines() == [
        "#include <torch/extension.h>",
        "int f();",
        "int g();",
        "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {",
        '  m.def("f", torch::wrap_pybind_function(f), "f");',
        "}",
    ]
    assert inline["cuda.cu"].startswith("#include <torch/types.h>\n")
    assert inline["cuda.cu"].endswith("\nint f() {}\n")
    assert load_inline("m", "int f();").inline.keys() == {"main.cpp"}
    bare = load_inline("m", "one", "two", no_implicit_headers=True)
    assert bare.inline == {"main.cpp": "one\n", "cuda.cu": "two\n"}


def test_a_docstring_is_escaped():
    _, line, _ = api.bindings({"ns::f": '"\\\n?é'}, handle_errors=False)
    assert line == r'  m.def("ns::f", ns::f, "\042\134\012\077\303\251");'


@pytest.mark.parametrize("functions", [3, ["f(); g"], {1: "one"}])
def test_functions_must_be_names(functions):
    with pytest.raises(SettingError, match="functions"):
        api.bindings(functions)


@pytest.mark.parametrize(
    ("files", "is_searched"),
    [
        ([], False),
        (["main.cpp", "cuda.cu", "m.so", "cuda-build-ext", "model.py"], False),
        (["m.so", "config.h"], True),
        (["table.txt"], True),
    ],
)
def test_the_build_directory_is_searched_if_it_may_hold_a_header(
    files, is_searched, requested, tmp_path
):
    for name in files:
        (tmp_path / name).touch()
    source = '#include "table.txt"'
    options = load_inline(
        "m", source, extra_include_paths="/mine", build_directory=tmp_path
    ).options
    assert options.extra_include_paths == ("/mine", str(tmp_path))[: 1 + is_searched]


def test_openmp_adds_to_the_callers_flags(requested):
    options = load("m", "a.cpp", extra_cflags=["-O1"], openmp=True).options
    assert options.extra_cflags == ("-O1", "-fopenmp")
    assert "-fopenmp" in options.extra_ldflags


def test_compile_inline_makes_one_file_unless_there_is_cxx_code(requested):
    alone = compile_inline("m", "int f() {}", functions="f")
    assert alone.inline.keys() == {"cuda.cu"} and 'm.def("f"' in alone.inline["cuda.cu"]
    assert alone.options.extra_cuda_cflags == ("-O3",)
    both = compile_inline("m", "int f() {}", "int f();", functions="f")
    assert 'm.def("f"' in both.inline["main.cpp"]
    own_module = compile_inline("m", "PYBIND11_MODULE(m, m) {}", functions="f")
    assert own_module.inline["cuda.cu"].count("PYBIND11_MODULE") == 1
    with pytest.raises(SettingError, match="would export nothing"):
        compile_inline("m", "int f() {}")


def test_get_plugin_checks_its_arguments(requested):
    with pytest.raises(SettingError, match="verbosity"):
        get_plugin("m", "a.cpp", verbosity="loud")
    with pytest.raises(BuildError, match=r"gone\.h does not exist"):
        get_plugin("m", "a.cpp", ["gone.h"])


@pytest.mark.parametrize(
    ("name", "sources", "keywords", "message"),
    [
        ("m", "a.cu", {"is_standalone": True}, "exclude each other"),
        ("../m", "a.cu", {}, "can't name an extension"),
        ("a-b", "a.cu", {}, "can't name an extension"),
        ("..", "a.cu", {"is_python_module": False}, "can't name an extension"),
        ("m", [], {}, "has no sources"),
        ("m", "a.sycl", {}, "can't build without loading"),
        ("m", "a.cu", {"archs": "banana"}, "archs: "),
        ("m", "a.cu", {"timeout": 0}, "timeout is 0"),
        ("m", "a.cu", {"timeout": float("nan")}, "timeout is nan"),
        ("m", "a.cu", {"memory_limit": 4}, "which means 4 bytes"),
        ("m", "a.cu", {"memory_limit": "much"}, "is not a size"),
    ],
)
def test_arguments_that_are_refused(name, sources, keywords, message, monkeypatch):
    monkeypatch.setattr(api, "needs_torchs_loader", lambda: False)
    with pytest.raises(SettingError, match=message):
        build(name, sources, **keywords)


@pytest.mark.parametrize(("loader", "builder"), [(load, build), (load_inline, build_inline)])
def test_a_builder_takes_the_arguments_of_its_loader(loader, builder):
    expected = list(inspect.signature(loader).parameters.values())
    assert list(inspect.signature(builder).parameters.values())[:-3] == expected


@pytest.mark.integration
def test_a_missing_source_is_named():
    with pytest.raises(BuildError, match=r"gone\.cu does not exist"):
        load("m", "gone.cu")


@pytest.mark.integration
@pytest.mark.parametrize("ours", [load, load_inline])
def test_a_call_that_was_written_for_the_installed_torch_means_the_same(ours):
    from torch.utils import cpp_extension

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in parameters if one.kind != one.KEYWORD_ONLY]

    assert positional(ours) == positional(getattr(cpp_extension, ours.__name__))
