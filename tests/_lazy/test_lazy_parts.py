"""The parts of `lazy` that need no compiler."""

import re
from types import SimpleNamespace

import pytest

from cuda_build_ext._build.long_builds import is_long
from cuda_build_ext._errors import BuildError
from cuda_build_ext._fastpath.tree_shake.syntax import mask
from cuda_build_ext._lazy import bundle, deferral, guard, guesses, kernel_lists
from cuda_build_ext._lazy.kernel_store import KernelDirectory
from cuda_build_ext._lazy.ptx import Module
from cuda_build_ext._toolchain.architectures import Arch

GLOBAL = "__attribute__((global))"


@pytest.mark.parametrize(
    ("text", "bodies"),
    [
        (
            f"{GLOBAL} void k(int n = int{{1}}) {{ f('}}'); {{}} }} int g() {{ 1; }}",
            [" f('}'); {} "],
        ),
        (f"{GLOBAL} void k(); void g() {{ 1; }}", []),
        (f'{GLOBAL} void k() {{\n# 7 "a.cu"\n}}', []),
        (f'const char* s = "{GLOBAL} void k() {{ 1; }}";', []),
        (f'auto s = R"x(\n{GLOBAL} void k() {{ 1; }})x";', []),
        (f"template <> {GLOBAL} void k<A{{}}>() {{ 1; }}", []),
        (f"template <class T> {GLOBAL} void k(T) requires requires (T t) {{ t; }} {{ 1; }}", []),
    ],
)
def test_the_bodies_that_are_guarded(text, bodies):
    guarded = guard.guard_kernels(text, mask(text))
    assert re.findall(r"(?s)__\)\)\) \{(.*?)\} else \{ constexpr", guarded) == bodies
    assert guarded.count("\n") == text.count("\n")


PTX = """.version 9.0
.func (.param .b32 result) helper(.param .b32 x);
.global .align 4 .u32 counter;
.const .align 4 .b8 table[16] = {1, 2};
.global .align 1 .b8 $str$1[3] = {104, 105};
.extern .shared .align 16 .b8 dynamic[];
.func (.param .b32 result) helper(.param .b32 x)
{
\tld.const.u32 %r1, [table+4];
}
.func pure()
{
\tret; // counter
}
.visible .entry kernel(
\t.param .u64 kernel_param_0
)
{
\tBODY
}
.visible .entry other()
{
\tst.global.u32 [counter], 1;
}
\t.file 1 "a.cu"
"""


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("mov.u64 %rd1, $str$1; mov.u32 %r1, dynamic; call.uni\n\tpure,\n\t();", ""),
        ("red.global.add.u32 [counter], 1;", "it uses the device variable counter"),
        ("call.uni (retval0),\n\thelper,\n\t(param0);", "it uses the device variable table"),
        ("mov.u64 %rd1, pure;", "it takes the address of pure"),
        (
            "call (retval0),\n\t%rd1,\n\t(param0), prototype_0;",
            "it calls through a function pointer",
        ),
    ],
)
def test_why_a_kernel_can_not_be_in_a_module_of_its_own(body, reason):
    assert Module(PTX.replace("BODY", body)).reason_to_share("kernel") == reason


def test_an_excerpt_has_what_a_kernel_uses_and_no_more():
    excerpt = Module(PTX.replace("BODY", "call.uni (retval0), helper, (param0);")).excerpt("kernel")
    found = re.findall(r"\.version|\.file|table\[16|helper\(|pure|other|counter|dynamic", excerpt)
    assert found == [".version", "helper(", "table[16", "helper(", ".file"]


def test_the_runtime_s_functions_that_rule_deferring_out():
    handled = ["cudaLaunchKernel_ptsz", "__cudaLaunchKernel", "cudaMemcpyToSymbol_ptds", "cuInit"]
    handled += ["__cudaRegisterFatBinary", "cudaMemcpyAsync", "cudaGetDeviceProperties_v2", "puts"]
    assert deferral.reason_in_symbols(handled) == ""
    for name in ("cudaGraphAddNode", "cudaGraphAddMemcpyNodeToSymbol", "cudaLaunchSomethingNew"):
        assert name in deferral.reason_in_symbols([*handled, name])


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [("75", None), ("86", "8.0"), ("90", "9.0a"), ("103", "10.0f"), ("120", "9.0+PTX")],
)
def test_the_image_for_a_gpu(gpu, expected):
    targets = [bundle.Target(number, "", ["-o"], []) for number in ("80", "90", "90a", "100f")]
    targets += [bundle.Target(number, "", [], []) for number in ("80", "90")]
    target = bundle.Source.target_for(SimpleNamespace(targets=targets), Arch.from_number(gpu))
    assert (target and str(target.arch)) == expected


def test_the_guesses_after_a_forward_kernel():
    def name(template, size, is_causal):
        return f"_ZN2my{len(template)}{template}ILi{size}ELb{is_causal}EEEvPf"

    def source(path, template):
        names = [name(template, size, flag) for size in (32, 64, 128) for flag in (0, 1)]
        return SimpleNamespace(path=path, kernels=names)

    sources = {
        "f": source("attention_fwd.cu", "forward"),
        "b": source("attention_bwd.cu", "backward"),
        "o": source("other.cu", "other"),
    }
    library = SimpleNamespace(digests=list(sources), source=sources.get)
    guessed = guesses.likely_next(library, bundle.Kernel("f", Arch(9, 0), 3))
    assert guessed[0].name_in(library) == name("backward", 64, 1)
    assert {kernel.digest for kernel in guessed} == {"b"}


def test_lists_of_kernels_as_they_are_saved_and_joined():
    entries = {(Arch(9, 0), "_Z1kv"), (Arch(12, 0), "*my sources/a.cu")}
    text = kernel_lists.format_list(entries)
    saved = "\ufeff" + text.replace("\n", " \r\n")
    assert kernel_lists.parse_list(saved + "\n" + saved, "list") == entries
    with pytest.raises(BuildError, match="list, line 4, is not"):
        kernel_lists.parse_list(text + "kernel\n", "list")
    with pytest.raises(BuildError, match="unknown format"):
        kernel_lists.parse_list(text.replace("list 1", "list 2"), "list")


def test_a_kernel_file_and_a_list_in_format_1_open(tmp_path):
    (tmp_path / "0123").mkdir()
    (tmp_path / "0123/sm_90.7").write_bytes(b"cbe kernel 1" + bytes.fromhex("fffc9630") + b"fatbin")
    assert KernelDirectory(tmp_path).read(bundle.Kernel("0123", Arch(9, 0), 7)) == b"fatbin"
    listed = "# cuda-build-ext kernel list 1\n9.0 _Z1kv\n"
    assert kernel_lists.parse_list(listed, "list") == {(Arch(9, 0), "_Z1kv")}


def test_which_builds_are_long():
    assert not is_long(passes_left=9, slowest_step=12, jobs=2)
    assert is_long(passes_left=72, slowest_step=0, jobs=2)
    assert is_long(passes_left=1, slowest_step=60, jobs=16)
    assert not is_long(passes_left=0, slowest_step=60, jobs=16)
