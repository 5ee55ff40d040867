"""Whole installs of projects that don't use torch's builder as it is."""

import shutil

import pytest
from build_systems import PROGRAMS, Installed
from projects import HAS_FAST_PATH, architectures_in, run

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture
def installed(tmp_path):
    return Installed(tmp_path / "project", tmp_path / "cache")


@pytest.mark.parametrize("kind", PROGRAMS)
def test_an_sdist_gets_the_wanted_architecture_and_is_compiled_once(kind, installed):
    sdist = installed.of_kind(kind).sdist()
    first = installed.install("--arch", "9.0", sdist)
    assert len(first.by("fast" if HAS_FAST_PATH else "plain")) == 3
    second = installed.install("--arch", "9.0", sdist)
    assert (second.compiled, len(second.cached)) == ([], 3)

    (library,) = installed.site.glob("demo*.so")
    assert architectures_in(library) == {"sm_90"}
    assert str(installed.cache) not in run(["readelf", "-d", library])
    shutil.rmtree(installed.cache)
    installed.python("import torch, demo; torch.ops.demo.add_one_and_double")


@pytest.mark.skipif(not HAS_FAST_PATH, reason="verify compares the fast path")
@pytest.mark.parametrize("kind", PROGRAMS)
def test_verify_passes(kind, installed):
    output = installed.of_kind(kind).install(
        "--arch", "9.0", installed.root, CUDA_BUILD_EXT_VERIFY=1
    )
    assert output.events.count("verified") == 3


@pytest.mark.needs("cmake", "make")
@pytest.mark.parametrize(
    ("name", "version", "library", "archs"),
    [
        ("pybind11-cuda-pypi", "0.4", "gpu_library*.so", {"sm_90"}),  # with CMake's old FindCUDA
        ("vesin-torch", "0.6.2", "libvesin_torch*.so", None),  # it compiles kernels at run time
    ],
)
def test_a_public_sdist_that_uses_cmake(name, version, library, archs, installed):
    arguments = ("--arch", "9.0", "--no-binary", name, f"{name}=={version}")
    assert installed.install(*arguments).compiled
    second = installed.install(*arguments)
    assert second.cached and not second.compiled
    built = next(installed.site.rglob(library))
    if archs:
        assert architectures_in(built) == archs
