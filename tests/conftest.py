import os

import pytest
from hypothesis import settings
from needs import needs
from projects import Project, clean_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*names): skip unless these programs are on PATH")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        needs(*mark.args)


@pytest.fixture(autouse=True)
def no_user_settings(monkeypatch, tmp_path):
    clean = clean_environment(CUDA_BUILD_EXT_CACHE_DIR=tmp_path / "cache")
    for name in os.environ.keys() - clean.keys():
        monkeypatch.delenv(name)
    for name, value in clean.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project", tmp_path / "cache")


@pytest.fixture(params=["1", "0"], ids=["fast", "plain"])
def either_way(request):
    return {"CUDA_BUILD_EXT_FAST": request.param}


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One for all of xdist's workers, for sources that include torch's headers."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-cache"
