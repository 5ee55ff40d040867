"""A wrapper that `build_extension` puts around `compiler.compile` is carried out, and quickly."""

import sys
import textwrap

import fakes
import pytest
from projects import architectures_in, function, kernel, run

pytestmark = pytest.mark.integration

COMMAND = """
import os, threading
class Mine(BuildExtension):
    names = {{}}
    def finalize_options(self):
        self.parallel = {parallel}
        super().finalize_options()
    def build_extension(self, ext):
        if not hasattr(self.compiler, "is_wrapped"):
            inner = self.compiler.compile
            def wrapper(sources, **keywords):
{wrapper}
            self.compiler.compile, self.compiler.is_wrapped = wrapper, True
        self.names[threading.get_ident()] = ext.name
{ending}
"""
ADDS_A_MACRO = "return inner(sources, **{**keywords, 'macros': [('N', '5')]})"
OWN_DIRECTORY = """\
directory = os.path.join(keywords["output_dir"], self.names[threading.get_ident()])
return inner(sources, **{**keywords, "output_dir": directory})"""
# Compiling a source waits until that of the other has begun, so one at a time would fail.
SIDE_BY_SIDE = """\
for pair in "a b" "b a"; do
  case " $* " in *[/\\ ]${pair% *}.cpp\\ *)
    touch $MARKS/${pair% *}.begun
    timeout 20 sh -c "until [ -e $MARKS/${pair#* }.begun ]; do sleep 0.05; done" || exit 1;;
  esac
done
exec g++ "$@"
"""


def set_up(project, wrapper, *extensions, parallel=None, ending="super().build_extension(ext)"):
    """Write a setup.py whose `build_extension` wraps `compile`, and then runs `ending`."""
    preamble = COMMAND.format(
        parallel=parallel,
        wrapper=textwrap.indent(wrapper, " " * 16),
        ending=textwrap.indent(ending, " " * 8),
    )
    return project.setup(*extensions, command="Mine", preamble=preamble)


def side_by_side(project):
    """Return the variables under which a.cpp and b.cpp compile only at the same time."""
    compiler = fakes.script(project.root / "bin/g++", SIDE_BY_SIDE)
    return {"CXX": compiler, "MAX_JOBS": 2, "MARKS": project.root}


@pytest.mark.parametrize("kind", ["CppExtension", "Extension"])
def test_sources_compile_side_by_side_under_a_wrapper(kind, project):
    project.write("a.cpp", 'extern "C" int b();\n' + function("N + b()"))
    project.write("b.cpp", function("N * 10", "b"))
    # The project's `parallel` counts extensions, so it doesn't limit the jobs to one.
    set_up(project, ADDS_A_MACRO, f"{kind}('ext', ['a.cpp', 'b.cpp'])", parallel=1)
    assert project.build(**side_by_side(project)).binaries == []  # another builder linked
    assert project.value() == 55


@pytest.mark.parametrize(
    "wrapper", [OWN_DIRECTORY, ADDS_A_MACRO], ids=["own directory", "one directory"]
)
@pytest.mark.slow
def test_parallel_extensions_compile_side_by_side_with_their_own_flags(wrapper, project):
    project.write("a.cpp", "")
    project.write("b.cpp", "")
    project.write("both.cpp", function("OWN"))
    extensions = [
        f"CppExtension('{name}', ['{source}', 'both.cpp'], extra_compile_args=['-DOWN={number}'])"
        for name, source, number in [("ext", "a.cpp", 1), ("other", "b.cpp", 2), ("c", "a.cpp", 3)]
    ]
    ending = "super().build_extension(ext)\nassert os.path.isfile(self.get_ext_fullpath(ext.name))"
    set_up(project, wrapper, *extensions, parallel=2, ending=ending).build(**side_by_side(project))
    assert [project.value(name) for name in ("ext", "other", "c")] == [1, 2, 3]


def test_parallel_extensions_compile_side_by_side_under_run(project):
    project.write("a.cpp", function(1))
    project.write("b.cpp", function(2))
    extensions = "CppExtension('ext', ['a.cpp'])", "CppExtension('other', ['b.cpp'])"
    set_up(project, OWN_DIRECTORY, *extensions, parallel=2)
    script = project.root / "setup.py"
    unchanged = script.read_text().replace(
        "from cuda_build_ext ", "from torch.utils.cpp_extension "
    )
    assert "cuda_build_ext" not in unchanged
    script.write_text(unchanged)
    command = [sys.executable, "-m", "cuda_build_ext", "run", sys.executable, "setup.py"]
    variables = project.environment(**side_by_side(project))
    output = run([*command, "build_ext", "--inplace"], cwd=project.root, env=variables)
    assert "compiler.compile" in output
    assert (project.value(), project.value("other")) == (1, 2)


def test_c_is_still_c_in_a_plain_extension_among_parallel_ones(project):
    project.write("a.cpp", function("N"))
    project.write("c.c", "int value(void) { return sizeof('x'); }\n")  # 1 in C++
    extensions = (
        "CppExtension('ext', ['a.cpp'])",
        "Extension('plain', ['c.c'])",
        "CppExtension('other', ['a.cpp'])",
    )
    set_up(project, ADDS_A_MACRO, *extensions, parallel=2).build()
    assert [project.value(name) for name in ("ext", "plain", "other")] == [5, 4, 5]


def test_a_failure_on_another_thread_fails_the_build_unless_it_is_optional(project):
    project.write("a.cpp", function(1))
    project.write("b.cpp", "#error no good")
    broken = "CppExtension('other', ['b.cpp'], optional='OPTIONAL' in os.environ)"
    set_up(project, OWN_DIRECTORY, "CppExtension('ext', ['a.cpp'])", broken, parallel=2)
    output = project.build(ok=False, **side_by_side(project))
    assert "error: torch's builder failed for other" in output
    assert "optional extension other" in project.build(OPTIONAL=1)
    assert project.value() == 1


def test_an_override_that_holds_a_lock_does_not_hang(project):
    project.write("a.cpp", function("N"))
    ending = "with self.names.setdefault('lock', threading.Lock()): super().build_extension(ext)"
    extensions = "CppExtension('ext', ['a.cpp'])", "CppExtension('other', ['a.cpp'])"
    set_up(project, ADDS_A_MACRO, *extensions, parallel=2, ending=ending).build()
    assert (project.value(), project.value("other")) == (5, 5)


def test_the_users_j_keeps_the_order_of_extensions(project):
    project.write("a.cpp", '#include "n.h"\n' + function("N"))
    ending = """\
with open("n.h", "w") as header:
    header.write(f"#define N {len(ext.name)}\\n")
super().build_extension(ext)"""
    extensions = "CppExtension('ext', ['a.cpp'])", "CppExtension('other', ['a.cpp'])"
    set_up(project, OWN_DIRECTORY, *extensions, parallel="self.parallel", ending=ending).build(
        "-j2"
    )
    assert (project.value(), project.value("other")) == (3, 5)


def test_force_reaches_the_directory_that_a_wrapper_chose(project):
    project.write("a.cpp", function(1))
    set_up(project, OWN_DIRECTORY, "CppExtension('ext', ['a.cpp'])").build()
    (compiled,) = project.root.glob("build/*/ext/a.o")
    first_built = compiled.stat().st_mtime_ns
    project.build("--force")
    assert compiled.stat().st_mtime_ns > first_built


@pytest.mark.slow
def test_parallel_cuda_extensions_keep_their_own_architectures(project):
    project.write("a.cpp", function(1))
    project.write("a.cu", kernel(host="N"))
    pinned = "{'nvcc': ['-gencode=arch=compute_89,code=sm_89']}"
    extensions = (
        "CppExtension('ext', ['a.cpp'])",
        f"CUDAExtension('pinned', ['a.cu'], extra_compile_args={pinned})",
        "CUDAExtension('default', ['a.cu'])",
    )
    set_up(project, ADDS_A_MACRO, *extensions, parallel=3).build()
    assert (project.value("pinned"), project.value("default")) == (5, 5)
    assert "sm_89" in architectures_in(project.library("pinned"))
    assert architectures_in(project.library("default")) == {"sm_80"}


@pytest.mark.slow
def test_a_replacement_that_calls_nothing_of_torchs_still_compiles_cuda(project):
    project.write("a.cu", kernel(host="N"))
    wrapper = """\
keywords['macros'] = [('N', '5')]
return type(self.compiler).compile(self.compiler, sources, **keywords)"""
    set_up(project, wrapper, "CUDAExtension('ext', ['a.cu'])").build()
    assert project.value() == 5


def test_verify_fails_if_no_call_of_another_builder_takes_the_fast_path(project):
    project.write("a.cpp", function("N"))
    set_up(project, ADDS_A_MACRO, "Extension('ext', ['a.cpp'], optional=True)")
    output = project.build(ok=False, CUDA_BUILD_EXT_VERIFY=1)
    assert "error: verify has nothing to compare" in output
    assert "compiler.compile" in output
    assert "CUDA_BUILD_EXT_VERIFY=0" in output


def test_with_options_debug_gives_debug_information_under_a_wrapper(project):
    project.write("a.cpp", function("N"))
    set_up(project, ADDS_A_MACRO, "Extension('ext', ['a.cpp'])")
    script = project.root / "setup.py"
    based_on = "class Mine(BuildExtension.with_options(debug=True))"
    script.write_text(script.read_text().replace("class Mine(BuildExtension)", based_on))
    project.build(CFLAGS="-O2", CXXFLAGS="-O2")  # in place of Python's flags, which have -g
    assert ".debug_info" in run(["readelf", "-S", project.library()])
