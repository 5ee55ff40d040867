"""`verify` fails when the two programs differ or when it compares nothing, and only then."""

import pytest
from mini_torch import Mini
from outcomes import sources_with
from projects import call, function, kernel

from cuda_build_ext import BuildError

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("a.cpp", function("at::f(1)"), "the host code of .*value"),
        (
            "a.cu",
            "__global__ void k(int* p) { *p = at::f(1); }",
            r"the device code .*\.text\._Z1kPi",
        ),
    ],
)
def test_verify_fails_when_the_programs_differ(name, source, message, project, lossy):
    header = "namespace at { constexpr int f(long) { return 0; } constexpr int f(int lost) { return 1; } }"
    with pytest.raises(BuildError, match=message):
        Mini(project, header).build(source, name, verify=True)


@pytest.mark.parametrize("side", ["fast", "plain"])
@pytest.mark.slow
def test_verify_is_not_misled_by_code_that_varies_from_run_to_run(side, project, in_workers):
    # cicc does so only now and then, so one side's first PTX is changed here.
    in_workers(f"""
import functools, pathlib
from cuda_build_ext._fastpath import verify
compare = verify._compare_cubins
@functools.wraps(compare)
def after_an_odd_run(context, runner, device_pass):
    path = verify._twin if {side!r} == "plain" else str
    ptx = pathlib.Path(path(device_pass.ptx_file))
    ptx.write_text(ptx.read_text().replace("12345", "54321"))
    cubin = verify.value_after(device_pass.ptxas[0], "-o")
    usual = pathlib.Path(path(cubin)).read_bytes()
    runner.run(["ptxas", "-arch=sm_80", str(ptx), "-o", path(cubin)])
    assert verify.machine_code.kernel_differences(usual, pathlib.Path(path(cubin)).read_bytes())
    runner.result.events.append("varied")
    compare(context, runner, device_pass)
verify._compare_cubins = after_an_odd_run
compare_cuda = verify.compare_cuda
@functools.wraps(compare_cuda)
def with_another_fatbin(context, runner, nvcc):
    pathlib.Path(verify._twin(nvcc.fatbin_file)).write_bytes(b"")
    compare_cuda(context, runner, nvcc)
verify.compare_cuda = with_another_fatbin""")
    output = Mini(project, "").build(kernel(device=12345), verify=True)
    assert {"varied", "verified"} <= set(output.of("a.cu").events)


def test_verify_fails_when_the_device_link_drops_a_kernel(project, in_workers):
    # The host's object lists the kernels that it launches, and the device link keeps only those.
    in_workers("""
import functools, pathlib
from cuda_build_ext._fastpath import host
assemble = host.assemble
@functools.wraps(assemble)
def without_the_list(context, runner, nvcc):
    if context.source == "a.cu":
        path = pathlib.Path(context.path("host.s"))
        start, section, rest = path.read_text().partition(".nvHRKE")
        path.write_text(start + section + rest.replace("dropped", "unknown", 1))
    assemble(context, runner, nvcc)
host.assemble = without_the_list""")
    source = "__global__ void {0}() {{}}\nvoid launch_{0}() {{ {0}<<<1, 1>>>(); }}\n"
    project.write("b.cu", source.format("kept"))
    with pytest.raises(BuildError, match=r"in the linked library, .*_Z7droppedv"):
        Mini(project, "").build(
            source.format("dropped"), nvcc_flags=["-rdc=true"], more=["b.cu"], dlink=(), verify=True
        )
    assert not (project.root / "ext.so").exists()


@pytest.mark.parametrize(
    ("flags", "fast", "cause"),
    [([], False, "`fast` is off"), (["-fno-ident"], True, "no source takes the fast path")],
)
def test_verify_fails_when_it_compares_nothing(flags, fast, cause, project):
    with pytest.raises(BuildError, match=f"verify has nothing to compare: {cause}"):
        Mini(project, "").build(function(1), "a.cpp", flags, fast=fast, verify=True)


def test_verify_fails_when_every_source_falls_back(project, lossy):
    mini = Mini(project, "namespace at { inline int f() { int lost = 1; return lost; } }")
    with pytest.raises(BuildError, match="verify has nothing to compare"):
        mini.build(function("at::f()"), "a.cpp", verify=True)


def test_verify_compares_again_when_nothing_has_changed(project):
    for _ in range(2):
        output = Mini(project, "").build(function(1), "a.cpp", verify=True)
        assert sources_with("verified", output) == ["a.cpp"]
        assert "verified a.cpp" in output  # the user is told so too


def test_a_macro_that_breaks_only_unused_code_is_no_error_except_to_verify(project):
    mini = Mini(project, "#define DIM 3\nnamespace at { template <int DIM> struct Unneeded {}; }")
    mini.build(function("DIM"), "a.cpp")
    assert call(project.root / "ext.so") == 3
    with pytest.raises(BuildError, match=r"mini\.h"):
        mini.build(function("DIM"), "a.cpp", verify=True)


def test_verify_is_not_misled_by_macros_that_depend_on_optimisation(project):
    source = "#ifdef __OPTIMIZE__\n#define N 1\n#else\n#define N 0\n#endif\n" + function("N")
    assert "verified" in Mini(project, "").build(source, "a.cpp", ["-O2"], verify=True).events


@pytest.mark.slow
def test_verify_is_not_misled_by_a_stack_protector(project):
    """Ubuntu's g++ has this flag by default."""
    source = (
        "#include <ATen/ATen.h>\nat::Tensor row(at::Tensor a, int i) { return a.index({i}); }\n"
    )
    project.cuda(source + kernel(), extra_compile_args=["-Xcompiler=-fstack-protector-strong"])
    assert "verified" in project.build(CUDA_BUILD_EXT_VERIFY=1).events
