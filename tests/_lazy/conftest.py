"""One lazy build of tests/packages/deferred, of which each test gets a copy of the library."""

import shutil

import pytest
from lazy_programs import Program, build_fake_runtime
from projects import Project


@pytest.fixture(scope="session")
def deferred(tmp_path_factory):
    """The directory that has the built library, and the fake runtime. Its sources are gone."""
    directory = tmp_path_factory.mktemp("deferred")
    project = Project(directory / "project", directory / "cache").copy_in("deferred")
    output = project.build(CUDA_BUILD_EXT_LAZY=1, TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX")
    assert output.events.count("deferred") == 2
    shutil.move(project.library(), directory / "ext.so")
    shutil.rmtree(project.root)
    shutil.rmtree(project.cache)
    build_fake_runtime(directory)
    return directory


@pytest.fixture
def program(deferred, tmp_path):
    """A program that uses the library, which has been moved into a package's directory."""
    (tmp_path / "the package").mkdir()
    library = shutil.copy(deferred / "ext.so", tmp_path / "the package")
    return Program(library, deferred / "fake_cudart.so", tmp_path)
