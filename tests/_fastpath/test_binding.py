"""A binding that `load_inline` generates is compiled once for each list of signatures."""

import ctypes

import pytest
from loads import Script
from mini_torch import Mini

from cuda_build_ext import CompileError
from cuda_build_ext._fastpath.binding import read_binding
from cuda_build_ext._jit.inline import bindings

SHARED = "shared binding"  # the event of a source that was compiled with placeholders
REUSED = "reused binding.s"
# Its module's function returns the module's name, and each function's name, docstring and result.
HEADER = r"""
extern "C" int sprintf(char*, const char*, ...);
namespace torch {
struct Tensor { int n; };
template <class F> F* wrap_pybind_function(F& f) { return f; }
struct Module {
  char* end;
  template <class F, class Doc> void def(const char* name, F* f, const Doc& doc) {
    end += sprintf(end, "|%s|%s|%d", name, doc, f({20}, 1).n);
  }
};
}
#define TEXT(x) #x
#define JOIN(a, b) a##b
#define PYBIND11_MODULE(name, m)                                         \
  static void JOIN(pybind11_init_, name)(torch::Module&);                \
  extern "C" const char* JOIN(PyInit_, name)() {                         \
    static char text[999];                                               \
    torch::Module module{text + sprintf(text, "%s", TEXT(name))};        \
    JOIN(pybind11_init_, name)(module);                                  \
    return text;                                                         \
  }                                                                      \
  void JOIN(pybind11_init_, name)(torch::Module& m)
"""


def binding(prototypes, functions):
    return "\n".join([prototypes, *bindings(functions), ""])


def build(project, module, functions, parameter="x", header="", **settings):
    """Build and run a module. Return the text that it makes, and the build's `Output`."""
    heads = [f"torch::Tensor {name}(torch::Tensor {parameter}, int n)" for name in functions]
    bodies = (f"{head} {{ return {{{parameter}.n + {n}}}; }}" for n, head in enumerate(heads))
    project.write("f.cpp", "\n".join(["#include <mini.h>", *bodies, ""]))
    source = binding("".join(f"{head};  // why\n" for head in heads), functions)
    flags = [f"-DTORCH_EXTENSION_NAME={module}"]
    output = Mini(project, HEADER + header).build(
        source, "main.cpp", flags, more=["f.cpp"], **settings
    )
    library = ctypes.CDLL((project.root / "ext.so").rename(project.root / f"{module}.so"))
    start = getattr(library, f"PyInit_{module}")
    start.restype = ctypes.c_char_p
    return start().decode(), output


@pytest.mark.integration
def test_a_binding_with_other_names_reuses_the_assembly(project):
    assert build(project, "a", {"f": "F", "g": "g"})[0] == "a|f|F|20|g|g|21"
    functions = {"forward_10_times": "Adds 100% of $1, {f}.", "L3": "cuda_build_ext_doc_0_"}
    text, output = build(project, "L2_norm", functions, "input")
    assert text == "L2_norm|forward_10_times|Adds 100% of $1, {f}.|20|L3|cuda_build_ext_doc_0_|21"
    assert REUSED in output.of("main.cpp").events


@pytest.mark.integration
def test_verify_compares_a_binding_with_the_source_as_written(project):
    _, output = build(project, "name", {"f": "short", "longer": "a longer one"}, verify=True)
    assert {SHARED, "verified"} <= set(output.of("main.cpp").events)


@pytest.mark.integration
def test_a_name_that_is_a_macro_is_compiled_as_written(project):
    text, output = build(project, "a", {"f": "f"}, header="#define f renamed")
    assert text == "a|f|f|20"
    assert SHARED not in output.events


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "parameter", "library", "error"),
    [
        ("round", "x", "#include <math.h>", "overloaded"),
        ("f", "x", "namespace n { int f(); } using namespace n;", "overloaded"),
        ("f", "x", "inline namespace v1 { int f(); }", "overloaded"),
        ("f", "x", "enum { f };", "redeclared"),
        ("f", "n", "", "conflicting"),
        ("f", "default", "", "expected"),
    ],
)
def test_names_that_plain_gcc_refuses_are_refused(name, parameter, library, error, project):
    source = binding(f"torch::Tensor {name}(torch::Tensor {parameter}, int n);", name)
    with pytest.raises(CompileError) as failure:
        Mini(project, f"{library}\n{HEADER}").build(
            source, "main.cpp", ["-DTORCH_EXTENSION_NAME=m"]
        )
    assert error in failure.value.output


@pytest.mark.integration
def test_a_name_that_only_a_namespace_has_is_shared(project):
    _, output = build(project, "a", {"f": "f"}, header="namespace at { int f(); }")
    assert SHARED in output.events


PLAIN = "torch::Tensor f(torch::Tensor x);"


@pytest.mark.parametrize(
    ("prototypes", "functions", "flag"),
    [
        (PLAIN, "f", "-O2"),
        (PLAIN, "f", "-g"),
        (PLAIN, "f", "-DTORCH_EXTENSION_NAME=again"),
        (PLAIN, "g", ""),
        (PLAIN, {"f": "two\nlines"}, ""),
        (PLAIN + "torch::Tensor f(int x);", "f", ""),
        ("double cbrt(double x);", "cbrt", ""),
        ("torch::Tensor f(long long);", "f", ""),
        ("torch::Tensor f(long double);", "f", ""),
        ("torch::Tensor f(int n = 1);", "f", ""),
        ('extern "C" ' + PLAIN, "f", ""),
        ("torch::Tensor f(torch::Tensor x) { return x; }", "f", ""),
        ("// a \\\n" + PLAIN, "f", ""),
    ],
)
def test_any_other_source_or_flag_rules_out_sharing(prototypes, functions, flag):
    flags = ["-DTORCH_EXTENSION_NAME=m"]
    assert read_binding(binding(PLAIN, "f"), flags)
    assert read_binding(binding(prototypes, functions), [*flags, flag]) is None


@pytest.mark.slow
def test_with_torchs_headers(tmp_path):
    output = Script(tmp_path / "project", tmp_path / "cache").build(
        """
        import torch
        for name, verify in (("first", "1"), ("second", "0"), ("third_one", "0")):
            os.environ["CUDA_BUILD_EXT_VERIFY"] = verify
            head = f"torch::Tensor {name}(const torch::Tensor& x, int64_t n)"
            code = f"{head} {{ return x * n + {len(name)}; }}"
            module = load_inline(f"{name}_module", f"{head};", code, functions={name: "Scales."})
            assert module.__name__ == f"{name}_module"
            assert getattr(module, name).__doc__.startswith(f"{name}(arg0: torch.Tensor")
            assert "Scales." in getattr(module, name).__doc__
            assert getattr(module, name)(torch.ones(1), 3).item() == 3 + len(name)
        """
    )
    # `verify` stores no step, so only the third load finds the assembly.
    first, second, third = (each.events for each in output.sources if each.source.endswith(".cpp"))
    assert {SHARED, "verified"} <= set(first)
    assert REUSED not in second
    assert REUSED in third
