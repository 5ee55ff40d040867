import contextlib
import json
import runpy
import sys

import jsonschema
import pytest
from installers import Demo, unpacked
from projects import REPOSITORY, clean_environment, run

from cuda_build_ext import SettingError
from cuda_build_ext._config.environment import Environment
from cuda_build_ext._config.read import declared_extensions, read_settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

URL = "git+https://example.com/cuda-build-ext.git"


def init(*arguments, ok=True):
    return run([sys.executable, "-m", "cuda_build_ext", "init", "--from", URL, *arguments], ok=ok)


@pytest.mark.slow
def test_the_new_project_builds_and_passes_its_test(tmp_path, shared_cache):
    init(tmp_path / "My-Kernels")
    project = Demo(tmp_path / "My-Kernels", shared_cache)
    assert f'"cuda-build-ext @ {URL}"' in (project.root / "pyproject.toml").read_text()
    site = unpacked(project.wheel(), tmp_path / "site")
    command = [sys.executable, "-m", "pytest", "-q", project.root / "tests"]
    assert "1 passed" in run(command, cwd=site, env=clean_environment())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/axpy.cu").write_text("mine")
    assert "csrc/axpy.cu" in init(tmp_path, "--name", "demo", ok=False)
    assert [each.name for each in tmp_path.rglob("*")] == ["csrc", "axpy.cu"]
    assert "can't name a package" in init(tmp_path / "1 2", ok=False)


@pytest.mark.slow
@pytest.mark.needs("actionlint")
def test_the_workflow_passes_actionlint(tmp_path):
    init(tmp_path / "demo")
    assert run(["actionlint", tmp_path / "demo/.github/workflows/wheels.yml"]) == ""


@pytest.mark.slow
@pytest.mark.needs("clangd")
def test_clangd_reads_the_compile_commands(tmp_path, shared_cache):
    init(tmp_path / "demo")
    project = Demo(tmp_path / "demo", shared_cache)
    project.wheel({"compile-commands": "true"})
    output = run(["clangd", "--check=csrc/axpy.cu", "--check-locations=false"], cwd=project.root)
    assert "Loaded compilation database" in output


def test_the_generated_docs_are_current():
    generator = runpy.run_path(REPOSITORY / "tools/generate_docs.py")
    for name, text in generator["files"]().items():
        assert (REPOSITORY / "docs" / name).read_text() == text, (
            "python tools/generate_docs.py docs"
        )


EXTENSION = '[[tool.cuda-build-ext.extensions]]\nname = "a"\nsources = "a.cu"\n'


@pytest.mark.parametrize(
    ("toml", "is_valid"),
    [
        ('archs = [8.0, "9.0a"]\nmin-cuda = 12.8\ncache-size = "1G"\nlauncher-timeout = 5', True),
        (EXTENSION + 'defines = { A = 1 }\nsource-archs = { "a.cu" = 9.0 }', True),
        (
            EXTENSION + 'cpu = { sources = ["a.cpp"] }\nlimited-api = 3.10\ncxx-flags = "-a -b"',
            True,
        ),
        ('extensions = { name = "a", sources = ["a.cu"] }', True),
        ('fast = "quick"', False),
        ("fats = true", False),
        ("cache-dir = 3", False),
        ('extensions = [{ name = "a" }]', False),
        (EXTENSION + 'source = "a.cu"', False),
        (EXTENSION + 'cpu = { defines = ["A"] }', False),
        (EXTENSION + 'source-archs = "9.0"', False),
    ],
)
def test_the_schema_and_the_reader_agree(toml, is_valid, tmp_path):
    text = f"[tool.cuda-build-ext]\n{toml}\n"
    schema = json.loads((REPOSITORY / "docs/schema.json").read_text())
    table = tomllib.loads(text)["tool"]["cuda-build-ext"]
    assert jsonschema.Draft202012Validator(schema).is_valid(table) == is_valid

    (tmp_path / "pyproject.toml").write_text(text)
    with contextlib.nullcontext() if is_valid else pytest.raises(SettingError):
        read_settings(Environment({}), str(tmp_path))
        assert len(declared_extensions(str(tmp_path))) == ("extensions" in table)
