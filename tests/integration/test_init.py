import json
import runpy
import shutil
import sys

import jsonschema
import pytest
from installers import Demo, unpacked
from projects import REPOSITORY, clean_environment, run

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
def test_the_workflow_passes_actionlint(tmp_path):
    assert shutil.which("actionlint"), "conda install -c conda-forge actionlint"
    init(tmp_path / "demo")
    assert run(["actionlint", tmp_path / "demo/.github/workflows/wheels.yml"]) == ""


@pytest.mark.slow
def test_clangd_reads_the_compile_commands(tmp_path, shared_cache):
    assert shutil.which("clangd"), "conda install -c conda-forge clang-tools clang"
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


def test_the_schema_takes_what_the_reader_takes():
    validator = jsonschema.Draft202012Validator(
        json.loads((REPOSITORY / "docs/schema.json").read_text())
    )
    table = tomllib.loads(
        'archs = [8.0, "9.0a"]\nmin-cuda = 12.8\n[[extensions]]\nname = "a"\nsources = "a.cu"\n'
        'defines = { A = 1 }\nsource-archs = { "a.cu" = 9.0 }\ncpu = { sources = ["a.cpp"] }'
    )
    validator.validate(table)
    for wrong in ({"fast": "quick"}, {"fats": True}, {"extensions": [{"name": "a"}]}):
        assert not validator.is_valid(wrong)
