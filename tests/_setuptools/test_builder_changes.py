"""Finding a project's changes to torch's builder and to setuptools' compiler. No compiler runs."""

import functools
import types

import fakes
import pytest
import setuptools  # noqa: F401  # it provides distutils

from cuda_build_ext._setuptools.compiler_changes import CompilerWatch
from cuda_build_ext._setuptools.torch_changes import TorchChanges, find_changes
from cuda_build_ext._setuptools.torch_fallback import BuilderChanges


@pytest.fixture
def builder(monkeypatch):
    """The real `torch.utils.cpp_extension`, as if it had been imported under these variables."""
    from torch.utils import cpp_extension

    monkeypatch.setattr(cpp_extension, "CUDA_HOME", cpp_extension._find_cuda_home())
    monkeypatch.setattr(cpp_extension, "CUDNN_HOME", None)
    return cpp_extension


def disguised(original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    return wrapper


def recompiled(original):
    """As a project gets that edits a function's source, and runs it in torch's module."""
    code = original.__code__.replace(co_filename="<string>")
    return types.FunctionType(code, original.__globals__)


def test_torch_as_it_is_has_no_changes(builder):
    assert find_changes() == TorchChanges()


@pytest.mark.parametrize(
    "patch",
    [
        disguised,
        recompiled,
        lambda original: functools.cache(disguised(original)),
        lambda original: functools.update_wrapper(functools.partial(original), original),
        lambda original: original.__globals__["_nt_quote_args"],
        lambda original: None,
    ],
    ids=["wraps", "recompiled", "cached", "partial", "another of torch's", "none"],
)
def test_a_function_that_is_not_torchs_own_is_a_patch(patch, builder, monkeypatch):
    monkeypatch.setattr(builder, "_get_cuda_arch_flags", patch(builder._get_cuda_arch_flags))
    assert find_changes() == TorchChanges(patches=["_get_cuda_arch_flags"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SHARED_FLAG", "-shared -s"),
        ("TORCH_LIB_PATH", "/elsewhere"),
        ("IS_HIP_EXTENSION", True),
        ("min_supported_cpython", "0x03070000"),
        ("subprocess", types.SimpleNamespace()),
    ],
)
def test_another_value_for_a_constant_is_a_patch(name, value, builder, monkeypatch):
    monkeypatch.setattr(builder, name, value)
    assert find_changes() == TorchChanges(patches=[name])


@pytest.mark.parametrize("method", ["build_extensions", "build_extension"])
def test_a_replaced_or_added_method_of_torchs_command_is_a_patch(method, builder, monkeypatch):
    command = builder.BuildExtension
    monkeypatch.setattr(command, method, disguised(getattr(command, method)))
    assert find_changes() == TorchChanges(patches=[f"BuildExtension.{method}"])


def test_a_change_to_a_check_is_a_patch_too(builder, monkeypatch):
    monkeypatch.setattr(builder, "_check_cuda_version", lambda *arguments: None)
    monkeypatch.setattr(builder.BuildExtension, "_check_abi", lambda self: None)
    monkeypatch.setitem(builder.CUDA_GCC_VERSIONS, "99.0", ())
    names = ["BuildExtension._check_abi", "CUDA_GCC_VERSIONS", "_check_cuda_version"]
    assert find_changes() == TorchChanges(patches=names)


def test_changes_that_need_no_other_builder(builder, monkeypatch):
    monkeypatch.setattr(builder, "COMMON_NVCC_FLAGS", [])  # every build reads it
    monkeypatch.setattr(builder, "COMMON_MSVC_FLAGS", [])
    monkeypatch.setattr(builder, "load", disguised(builder.load))
    assert find_changes() == TorchChanges()


def test_directories_become_variables(builder, monkeypatch, tmp_path):
    monkeypatch.setattr(builder, "CUDA_HOME", tmp_path)
    monkeypatch.setattr(builder, "CUDNN_HOME", "/cudnn")
    assert find_changes() == TorchChanges(variables={"CUDNN_HOME": "/cudnn"})
    fakes.script(tmp_path / "bin/nvcc", "")
    assert find_changes().variables == {"CUDA_HOME": str(tmp_path), "CUDNN_HOME": "/cudnn"}


@pytest.fixture
def compiler():
    from distutils import ccompiler, sysconfig

    made = ccompiler.new_compiler()
    sysconfig.customize_compiler(made)
    return made


def test_flags_that_our_builds_read_are_no_change(compiler):
    compiler.compiler_so.append("-DN=5")
    compiler.compiler_so_cxx.append("-DN=5")
    compiler.linker_so.append("-s")
    assert CompilerWatch().find_changes(compiler) == []


def test_other_changes_to_the_compiler_are_found(compiler):
    compiler.spawn = disguised(compiler.spawn)
    compiler.linker_so[0] = "./wrapper"
    compiler.compiler_so_cxx.append("-DN=5")
    assert CompilerWatch().find_changes(compiler) == ["spawn", "linker_so", "compiler_so_cxx"]


def test_ninja_bypasses_a_wrapper_only_if_that_is_inside_our_proxy(compiler):
    watch = CompilerWatch()
    with watch.installing_proxies(compiler):
        assert watch.find_changes(compiler) == []
        compiler.compile = disguised(compiler.compile)
        assert watch.bypassed_by_ninja(watch.find_changes(compiler)) == []
    with watch.installing_proxies(compiler):
        assert watch.bypassed_by_ninja(watch.find_changes(compiler)) == ["compile"]


def test_changes_are_named_in_full():
    assert not BuilderChanges()
    changes = BuilderChanges(in_torch=["SHARED_FLAG"], in_compiler=["spawn"], in_nvcc=True)
    assert str(changes) == "torch.utils.cpp_extension.SHARED_FLAG, compiler.spawn, PYTORCH_NVCC"
