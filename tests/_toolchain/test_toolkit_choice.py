"""Which CUDA toolkit a build gets, and what it says when none fits torch."""

import os
import sys

import fakes
import pytest
from projects import architectures_in, clean_environment, run

from cuda_build_ext import BuildError
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.compilers import Unusable
from cuda_build_ext._toolchain.toolkit_choice import ToolkitChooser
from cuda_build_ext._version import Version


def make_chooser(installed, cuda_home=None, torch_cuda="13.0", **settings):
    """Make a chooser for a machine whose toolkits are given by their versions."""
    found = [fakes.toolkit(item) if isinstance(item, str) else item for item in installed]
    named = fakes.toolkit(cuda_home, "CUDA_HOME") if cuda_home else None
    return ToolkitChooser(
        named, lambda: found, fakes.torch(torch_cuda), Settings(**settings), fakes.Transcript()
    )


def chosen(*arguments, **keywords):
    return str(make_chooser(*arguments, **keywords).checked().release)


def test_the_toolkit_closest_to_torchs_wins():
    assert chosen(["12.8", "13.5", "13.0"]) == "13.0"
    assert chosen(["13.0", "12.0", "12.9"], torch_cuda="12.8") == "12.9"


def test_min_cuda_rules_out_older_toolkits():
    assert chosen(["13.0", "13.5"], min_cuda=Version(13, 1)) == "13.5"
    with pytest.raises(BuildError, match=r"needs CUDA 13\.1 or newer"):
        chosen(["13.0"], min_cuda=Version(13, 1))


def test_a_major_mismatch_names_both_versions_and_a_toolkit_that_fits():
    with pytest.raises(BuildError) as raised:
        chosen(["13.0"], cuda_home="12.8")
    assert str(raised.value) == (
        "nvcc 12.8 cannot build for this torch (2.14.1, built with CUDA 13.0)\n"
        "  nvcc: /opt/cuda-12.8/bin/nvcc, chosen by CUDA_HOME\n"
        "  fix:  unset CUDA_HOME  (to use the CUDA 13.0 found in /opt/cuda-13.0)"
    )


def test_a_major_mismatch_says_how_to_install_a_toolkit_that_fits():
    with pytest.raises(BuildError, match=r'pip install "cuda-toolkit\[nvcc.*==13\.0\.\*'):
        chosen(["12.8"])
    with pytest.raises(BuildError, match=r"conda install .*cuda-nvcc=12\.8"):
        chosen(["13.0"], torch_cuda="12.8")


def test_a_minor_mismatch_warns_and_fails_under_strict():
    chooser = make_chooser(["13.0"], cuda_home="13.5")
    assert chooser.checked().release == (13, 5)
    assert len(chooser.reporter.warnings) == 1
    with pytest.raises(BuildError, match="strict"):
        chosen(["13.5"], strict=True)


def test_the_error_for_no_nvcc_lists_the_broken_ones():
    with pytest.raises(BuildError, match=r"(?s)needs nvcc.*/x/nvcc: it is broken.*pip install"):
        chosen([Unusable("/x/nvcc", "PATH", "it is broken")])


@pytest.mark.integration
def test_a_build_passes_over_a_wrong_major_on_path_but_not_in_cuda_home(project, tmp_path):
    old_bin = fakes.fake_nvcc(tmp_path / "old", "12.0").parent
    project.cuda().build(PATH=f"{old_bin}:{os.environ['PATH']}")
    assert architectures_in(project.library()) == {"sm_80"}
    assert "fix:  unset CUDA_HOME  (to use" in project.build(ok=False, CUDA_HOME=old_bin.parent)


@pytest.mark.integration
def test_a_build_names_a_cpu_only_torch_as_the_cause(project, tmp_path):
    output = project.cuda().build(ok=False, PYTHONPATH=fakes.fake_torch(tmp_path / "site"))
    assert "torch 2.14.1+cpu is a CPU-only build" in output
    assert not list(project.root.glob("*.so"))


@pytest.mark.integration
def test_a_build_reads_min_cuda_from_pyproject(project):
    project.cuda().write("pyproject.toml", '[tool.cuda-build-ext]\nmin-cuda = "99.1"\n')
    assert "needs CUDA 99.1 or newer" in project.build(ok=False)


@pytest.mark.integration
def test_run_puts_the_toolkit_that_min_cuda_asks_for_on_path(tmp_path):
    newer_bin = fakes.fake_nvcc(tmp_path / "conda", "13.99").parent
    variables = clean_environment(
        PATH=tmp_path, CONDA_PREFIX=newer_bin.parent, CUDA_BUILD_EXT_MIN_CUDA="13.99"
    )
    find_nvcc = ["/bin/sh", "-c", "command -v nvcc > found"]
    command = [sys.executable, "-m", "cuda_build_ext", "run", "--", *find_nvcc]
    run(command, env=variables, cwd=tmp_path)
    assert (tmp_path / "found").read_text() == f"{newer_bin}/nvcc\n"
