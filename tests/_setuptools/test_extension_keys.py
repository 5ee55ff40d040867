"""A setup.py can say all that pyproject.toml can."""

import json
import sys
import tarfile
from dataclasses import fields, replace

import fakes
import pytest
from projects import call, function, kernel, run
from setuptools import Distribution

from cuda_build_ext import BuildExtension, CppExtension, CUDAExtension, SettingError
from cuda_build_ext._backend.extensions import make_extension
from cuda_build_ext._build.context import current_context
from cuda_build_ext._plan.project_flags import for_source, with_settings
from cuda_build_ext._request import ExtensionSpec
from cuda_build_ext._settings import Settings
from cuda_build_ext._settings.declared import DeclaredExtension, declared_extensions
from cuda_build_ext._setuptools import declarations
from cuda_build_ext._setuptools.translate import with_source_tables

EVERY_KEY = {
    "name": "demo._C",
    "sources": ["csrc/**/*.cu", "csrc/*.cpp"],
    "include_dirs": ["csrc"],
    "include_packages": ["nvidia-cutlass"],
    "defines": ["ONE=1", "PLAIN"],
    "libraries": ["m"],
    "library_dirs": ["lib"],
    "cxx_flags": "-O1 -Wall",
    "nvcc_flags": ["-O2"],
    "source_flags": {"csrc/a.cu": ["-DA"]},
    "link_flags": ["-s"],
    "depends": ["csrc/*.txt"],
    "generate": ["python", "-c", "pass"],
    "openmp": True,
    "supported_archs": {"csrc/hopper/*": "9.0a"},
    "archs": "8.0",
    "source_archs": {"csrc/a.cu": "8.6"},
    "rdc": True,
    "limited_api": "3.11",
    "stable_abi": "2.10",
    "optional": True,
    "cpu": {"sources": ["csrc/*.cpp"], "defines": ["CPU"], "libraries": ["dl"]},
}


@pytest.fixture
def context(project, monkeypatch):
    for name in ("a.cu", "hopper/b.cu", "main.cpp", "table.txt"):
        project.write(f"csrc/{name}", "")
    monkeypatch.chdir(project.root)
    return replace(current_context(), reporter=fakes.Transcript())


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {as_toml(item)}' for key, item in value.items()) + "}"
    return json.dumps(value)


def spec_of(extension, context):
    declarations.finish(extension, context)
    spec = ExtensionSpec("e", "e.so", tuple(extension.sources), nvcc_flags=("-O2", "-arch=sm_80"))
    return with_source_tables(spec, extension, context)


@pytest.mark.parametrize("cpu_only", [False, True])
def test_each_key_means_the_same_as_an_argument(cpu_only, context, project):
    assert EVERY_KEY.keys() == {key.name for key in fields(DeclaredExtension)}
    project.write("pyproject.toml", f"[tool.cuda-build-ext]\nextensions = [{as_toml(EVERY_KEY)}]")
    (table,) = declared_extensions(str(project.root))
    declared, constructed = make_extension(table), CUDAExtension(**EVERY_KEY)
    context = replace(context, settings=Settings(cpu_only=cpu_only))
    assert spec_of(declared, context) == spec_of(constructed, context)
    assert {**vars(declared), "declared": None} == {**vars(constructed), "declared": None}

    assert constructed.py_limited_api and "torch_python" not in constructed.libraries
    assert ("cudart" in constructed.libraries) != cpu_only
    assert constructed.depends == ["csrc/table.txt"]
    macros = dict(constructed.define_macros)
    assert macros["Py_LIMITED_API"] == "0x030B0000"
    assert macros["TORCH_TARGET_VERSION"] == "0x020a000000000000"
    if cpu_only:
        assert constructed.sources == ["csrc/main.cpp"] and "CPU" in macros and "ONE" not in macros
        assert len(context.reporter.warnings) == 2  # each says that it builds the variant
    else:
        assert constructed.sources == ["csrc/a.cu", "csrc/hopper/b.cu", "csrc/main.cpp"]
        assert constructed.extra_compile_args == {
            "cxx": ["-O1", "-Wall"],
            "nvcc": ["-O2", "-rdc=true"],
        }


def test_keys_add_to_torchs_arguments_and_none_is_no_value():
    flags = ["-O3"]
    extension = CUDAExtension("a", "a.cu", extra_compile_args=flags, nvcc_flags=("-G",), archs=None)
    assert extension.extra_compile_args == {"cxx": ["-O3"], "nvcc": ["-O3", "-G"]}
    assert flags == ["-O3"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"supported_archs": "8.0+"}, r'(?s)a: supported_archs: .*">=8\.9"'),
        ({"supported_archs": {"a.cu": "=>8.0"}}, "is not a comparison"),
        ({"source_flags": ["-O1"]}, r'(?s)must be a table.*\["-O1"\]'),
        ({"rdc": "maybe"}, "a: rdc: 'maybe' is not true or false"),
    ],
)
def test_a_bad_value_is_refused_at_once(arguments, says):
    with pytest.raises(SettingError, match=says):
        CppExtension("a", ["a.cpp"], **arguments)


def test_every_matching_glob_adds_its_flags_and_settings_still_win(context):
    table = {"csrc/**/*.cu": "-DALL", "./csrc/hopper/*": ["-arch=sm_90a"], "**/*.cpp": "-O3"}
    spec = spec_of(CUDAExtension("a", EVERY_KEY["sources"], source_flags=table), context)
    assert dict(spec.source_flags) == {
        "csrc/a.cu": ("-O2", "-arch=sm_80", "-DALL"),
        "csrc/hopper/b.cu": ("-O2", "-DALL", "-arch=sm_90a"),
        "csrc/main.cpp": ("-O3",),
    }
    for_debugger = with_settings(spec, Settings(debug=True), None)
    assert for_source(for_debugger, "csrc/main.cpp").cxx_flags == ("-O3", "-g", "-O0")
    assert "-O2" not in for_source(for_debugger, "csrc/a.cu").nvcc_flags


@pytest.mark.parametrize("key", ["source_archs", "supported_archs", "source_flags"])
def test_a_glob_that_matches_no_source_is_a_warning(key, context):
    spec_of(CUDAExtension("a", "csrc/*.cu", **{key: {"csrc/sm100/*.cu": "10.0a"}}), context)
    (warning,) = context.reporter.warnings
    assert f"{key.replace('_', '-')}: 'csrc/sm100/*.cu' matches none of its" in warning


def test_an_extension_without_such_keys_needs_no_context(monkeypatch):
    monkeypatch.setattr(BuildExtension, "context", None)
    distribution = Distribution({"ext_modules": [CUDAExtension("a", ["a.cu"], rdc=True)]})
    command = BuildExtension(distribution)
    command.ensure_finalized()
    assert command.extensions[0].sources == ["a.cu"]


@pytest.mark.integration
def test_a_setup_py_generates_sources_and_gives_one_its_own_flags(project):
    project.write("gen.py", f"open('csrc/made.cpp', 'w').write({function('N', 'made')!r})")
    project.write("csrc/a.cu", kernel(host="N"))
    project.write("cpu/a.cpp", function(0))
    project.setup(
        "CUDAExtension('ext', ['csrc/*'], generate='python gen.py', cxx_flags='-DN=1',"
        " source_flags={'csrc/*.cu': ['-DN=2']}, cpu={'sources': ['cpu/*.cpp']})"
    )
    project.build()
    assert (call(project.library(), "made"), project.value()) == (1, 2)
    environment = project.environment(CUDA_BUILD_EXT_CPU_ONLY=1)
    run([sys.executable, "setup.py", "-q", "sdist"], cwd=project.root, env=environment)
    with tarfile.open(project.root / "dist/demo-1.tar.gz") as sdist:
        assert {"demo-1/csrc/a.cu", "demo-1/cpu/a.cpp", "demo-1/gen.py"} <= set(sdist.getnames())
