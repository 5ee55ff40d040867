"""How `install` reads and rewrites the options of pip and uv. Nothing is installed or compiled."""

import json
import os
from importlib.metadata import PathDistribution
from pathlib import Path
from types import SimpleNamespace

import fakes
import pytest
import uv
from packaging.requirements import Requirement

from cuda_build_ext import BuildError
from cuda_build_ext._backend.install_request import as_arguments
from cuda_build_ext._environment import Environment
from cuda_build_ext._run.build_requirements import requirement_to_fetch
from cuda_build_ext._run.install import choose_installer, rebuild_arguments, uv_installer
from cuda_build_ext._run.installed_packages import PackageReport, source_requirement
from cuda_build_ext._run.installers import UvPlan, torch_constraints, uv_options
from cuda_build_ext._run.pip_resolver import can_replace_torch


def with_pip(line):
    context = SimpleNamespace(framework=fakes.torch(), environment=Environment(dict(os.environ)))
    return choose_installer(line.split(), context)


def with_uv(line, **variables):
    environment = Environment({"PATH": os.path.dirname(uv.find_uv_bin()), **variables})
    return uv_installer(line.split(), environment)


def installed(directory, name="demo", version="1.0+cu130", requires=(), direct_url=None):
    """Write a package's metadata as an installer would."""
    lines = [f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requires]
    (directory / "METADATA").write_text("\n".join(lines))
    if direct_url:
        (directory / "direct_url.json").write_text(json.dumps(direct_url))
    return PathDistribution(directory)


def test_another_environment_is_refused():
    with pytest.raises(BuildError, match="the environment that it runs in"):
        with_pip("--python elsewhere demo")


@pytest.mark.parametrize("make_installer", [with_pip, with_uv])
def test_a_rebuild_keeps_the_index_the_destination_and_the_settings(make_installer, tmp_path):
    index = (tmp_path / "index").as_uri()
    installer = make_installer(f"-qU -i {index} --target /site -Cdebug=true demo other")
    report = PackageReport(installed(tmp_path), {}, [], [], was_built=False)
    arguments = rebuild_arguments(installer, report)
    assert arguments[:5] == ["--force-reinstall", "--upgrade", "--no-deps", "--no-binary", "demo"]
    assert arguments[-1] == "demo==1.0"
    assert {f"--index-url={index}", "--target=/site"} <= set(arguments)
    assert any(argument.endswith("=debug=true") for argument in arguments)
    assert {"other", "--quiet"}.isdisjoint(arguments)


@pytest.mark.parametrize(
    ("line", "variables", "kept", "constraint_files"),
    [
        ("-qU demo", {}, "--quiet --upgrade demo", ["torch.txt"]),
        ("--force-reinstall --link-mode symlink --cache-dir c demo", {}, "demo", ["torch.txt"]),
        ("-c a.txt demo", {"UV_CONSTRAINT": "b.txt"}, "demo", ["a.txt", "torch.txt"]),
        ("demo", {"UV_CONSTRAINT": "a.txt b.txt"}, "demo", ["a.txt", "b.txt", "torch.txt"]),
        ("-r pylock.toml", {}, "--requirements=pylock.toml", []),
    ],
)
def test_the_options_that_uv_gets(line, variables, kept, constraint_files):
    installer = with_uv(line, **variables)
    options = uv_options(installer.request, installer.environment, Path("torch.txt"), Path("empty"))
    assert as_arguments(options) == [
        *kept.split(),
        *("--no-build-isolation", "--cache-dir=empty", "--link-mode=copy"),
        *(f"--constraints={name}" for name in constraint_files),
    ]


def test_uvs_working_directory_comes_from_its_option_or_else_its_variable(tmp_path):
    missing = str(tmp_path / "missing")
    assert with_uv("demo").directory == os.getcwd()
    assert with_uv("demo", UV_WORKING_DIR=str(tmp_path)).directory == str(tmp_path)
    assert with_uv(f"--directory {tmp_path} a", UV_WORKING_DIR=missing).directory == str(tmp_path)
    with pytest.raises(BuildError, match="doesn't exist"):
        with_uv("demo", UV_WORKING_DIR=missing)


@pytest.mark.parametrize(
    ("changes", "in_the_environment", "with_target"),
    [
        (" + torch-scatter==2.1.2\n - torchvision==0.20", False, False),
        (" + torch==2.14.1", True, False),
        (" - torch==2.14.1\n + torch==2.15.0", True, True),
        (" ~ torch==2.14.1", True, True),
    ],
)
def test_whether_uvs_plan_changes_torch(changes, in_the_environment, with_target):
    plan = UvPlan(0, f"Resolved 2 packages\n{changes}\n")
    assert plan.changes_torch(installs_elsewhere=False) == in_the_environment
    assert plan.changes_torch(installs_elsewhere=True) == with_target


@pytest.mark.parametrize(
    ("text", "is_understood"),
    [
        ("Would install 1 package\n + demo==1", True),
        ("Would make no changes", True),
        ("Would update installer metadata", True),
        ("Would update installer metadata\nWould install 1 package\nadd torch==2.15.0", False),
        ("", False),
    ],
)
def test_a_plan_must_list_its_packages_or_say_that_none_changes(text, is_understood):
    assert UvPlan(0, f"Resolved 1 package\n{text}\n").is_understood == is_understood


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"target_dir": "/elsewhere"}, False),
        ({"target_dir": "/venv/site"}, True),
        ({"prefix_path": "/elsewhere"}, True),  # pip would first uninstall the environment's torch
        ({"prefix_path": "/elsewhere", "ignore_installed": True}, False),
        ({"root_path": "/", "ignore_installed": True}, True),
    ],
)
def test_which_options_of_pip_could_replace_torch(options, expected):
    defaults = dict.fromkeys(("target_dir", "prefix_path", "root_path", "ignore_installed"))
    parsed = SimpleNamespace(**{**defaults, **options})
    assert can_replace_torch(parsed, Path("/venv/site/torch")) == expected


def test_the_constraints_pin_torch_and_bound_its_dependencies(tmp_path):
    requires = ["sympy>=1.13", "cuda-toolkit[cublas]==13.0.2", "optree; extra == 'optree'"]
    torch = installed(tmp_path, "torch", "2.14.1", requires)
    assert torch_constraints(torch) == ["torch===2.14.1", "sympy>=1.13", "cuda-toolkit==13.0.2"]


@pytest.mark.parametrize(
    ("declared", "constraints", "fetched"),
    [
        ("helper[fast]>=1; python_version > '3'", [], "helper>=1"),
        ("My_Helper>=1", ["my-helper<2", "other<1", "not a requirement"], "My_Helper>=1,<2"),
        ("helper", ["helper<2; python_version < '3'"], "helper"),
        ("helper @ file:///helper", ["helper<2"], "helper @ file:///helper"),
        ("setuptools>=40,<60", [], "setuptools>=40"),
    ],
)
def test_what_is_fetched_for_a_build_requirement(declared, constraints, fetched):
    assert requirement_to_fetch(Requirement(declared), constraints) == Requirement(fetched)


GIT = {"vcs": "git", "commit_id": "abc123"}


@pytest.mark.parametrize(
    ("direct_url", "expected"),
    [
        (None, ["demo==1.0"]),
        ({"url": "file:///demo-1.0-py3-none-any.whl", "archive_info": {}}, ["demo==1.0"]),
        ({"url": "file:///demo.tar.gz", "archive_info": {}}, ["demo @ file:///demo.tar.gz"]),
        ({"url": "file:///a%20b", "dir_info": {}}, ["demo @ file:///a%20b"]),
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, ["--editable", "/a b"]),
        ({"url": "file:///repo", "vcs_info": GIT}, ["demo @ git+file://localhost/repo@abc123"]),
        (
            {"url": "https://example.com/repo", "vcs_info": GIT, "subdirectory": "cuda"},
            ["demo @ git+https://example.com/repo@abc123#subdirectory=cuda"],
        ),
    ],
)
def test_a_package_is_rebuilt_from_where_it_came_from(direct_url, expected, tmp_path):
    assert source_requirement(installed(tmp_path, direct_url=direct_url)) == expected


@pytest.mark.parametrize(
    ("text", "is_conflict"),
    [
        ("Because top==2 depends on torch<2 and torch===2.14.1, we can conclude", True),
        ("Because there is no version of torch==1.4 and top==2 depends on torch==1.4", True),
        ("Because top depends on triton==2.0 and triton==3.8.0, we can conclude", True),
        ("Because torch-scater was not found in the package registry and you require it", False),
        ("Because there is no version of top==9 and you require top==9", False),
    ],
)
def test_a_package_that_uv_cannot_find_is_no_conflict(text, is_conflict):
    assert UvPlan(1, f"No solution found when resolving:\n{text}").is_conflict == is_conflict
