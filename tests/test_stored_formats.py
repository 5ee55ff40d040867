"""Files that earlier versions wrote must open today. tests/samples/README.md describes them.

A cached result may be compiled again, so these tests ask for right values and never for cache hits.
"""

import hashlib
import json
import platform
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from index import small_torch
from loads import Script, module
from projects import clean_environment, run

from cuda_build_ext import open_result
from cuda_build_ext._binary.artifact import find_artifact
from cuda_build_ext._binary.build_record import RECORD_FILE, merged_json
from cuda_build_ext._cache import keys
from cuda_build_ext._cache.store import Store
from cuda_build_ext._cli import main
from cuda_build_ext._environment import Environment
from cuda_build_ext._settings import Settings, read_settings
from cuda_build_ext._settings.declared import declared_extensions
from cuda_build_ext._toolchain.torch_install import torch_directory

SAMPLES = Path(__file__).parent / "samples"
WHEEL = SAMPLES / "3ae4734/demo-1.0-cp310-abi3-linux_x86_64.whl"
MERGED_WHEEL = SAMPLES / "87bc635" / WHEEL.name
TOOL = [sys.executable, "-m", "cuda_build_ext"]

needs_x86_64 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the samples' libraries are for x86-64"
)


def unpacked(archive, directory):
    """Unpack a sample, or an archive with an absolute path, and return the new directory."""
    directory.mkdir(mode=0o755, parents=True)
    shutil.unpack_archive(SAMPLES / archive, directory, "zip")
    for path in directory.rglob("*"):
        path.chmod(0o755)  # whatever the umask, since a cache that others can write to is refused
    return directory


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def stored_record(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"demo-1.0.dist-info/{RECORD_FILE}").decode()


def with_fake_torch(directory, version):
    """Return the environment of a Python that has this version of torch."""
    wheel = small_torch(directory / version, version)
    site = unpacked(wheel, directory / version / "site-packages")
    return clean_environment(PYTHONPATH=site, CUDA_BUILD_EXT_CACHE_DIR=directory / "cache")


def assert_same_shape(old, new, place="the top"):
    """Every key must still be there, with its type. Null stands for a value of any type."""
    if old is None:
        return
    assert type(new) is type(old), place
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), place
        for key in old:
            assert_same_shape(old[key], new[key], f"{place}: {key}")
    elif isinstance(old, list) and old:
        assert new, place
        assert_same_shape(old[0], new[0], f"{place}: its first item")


def test_every_key_of_pyproject_toml_is_read(tmp_path):
    shutil.copyfile(SAMPLES / "3ae4734/settings.toml", tmp_path / "pyproject.toml")
    settings = read_settings(Environment({}), str(tmp_path))
    on = "strict verbose trust_cache verify compile_commands cpu_only skip local_version manylinux"
    off = "system_toolkits cache fast import_check"
    expected = {
        **dict.fromkeys(on.split(), True),
        **dict.fromkeys(off.split(), False),
        "archs": "8.0;9.0a",
        "force_archs": "8.6",
        "min_cuda": (12, 1),
        "cache_dir": str(tmp_path / "elsewhere"),
        "cache_size": 500 * 1024**2,
        "launcher": "off",
        "launcher_timeout": 2.5,
        "timeline": str(Path("timeline.json").absolute()),
        "torch_python": ".venv",
        "prebuilt": "off",
    }
    assert {name: getattr(settings, name) for name in expected} == expected

    (extension,) = declared_extensions(str(tmp_path))
    expected = {
        "name": "demo._C",
        "sources": ("csrc/**/*.cu",),
        "include_dirs": ("include",),
        "defines": ("ONE=1",),
        "libraries": ("m",),
        "library_dirs": ("lib",),
        "cxx_flags": ("-O1", "-Wall"),
        "nvcc_flags": ("-O1",),
        "link_flags": ("-s",),
        "depends": ("table.txt",),
        "archs": "8.0",
        "source_archs": (("csrc/*.cu", "9.0a"),),
        "rdc": True,
        "limited_api": (3, 10),
        "stable_abi": (2, 10),
        "optional": True,
    }
    assert {name: getattr(extension, name) for name in expected} == expected
    cpu = extension.cpu
    assert (cpu.sources, cpu.defines, cpu.libraries) == (("cpu.cpp",), ("CPU",), ("dl",))


def test_a_wheels_record_is_read_whole():
    (record,) = find_artifact(str(WHEEL)).records
    assert (record.torch, record.toolkit, record.targets) == ("2.14.1", "13.0", {"demo._C": "8.0"})
    assert json.loads(record.to_json()).items() >= json.loads(stored_record(WHEEL)).items()


def test_a_merged_wheels_record_and_its_libraries_own_are_read_whole():
    artifact = find_artifact(str(MERGED_WHEEL))
    assert [record.torch for record in artifact.records] == ["2.11.0", "2.14.1"]
    old, new = json.loads(stored_record(MERGED_WHEEL)), json.loads(merged_json(artifact.records))
    assert new["format"] == old["format"] == 2
    for old_build, new_build in zip(old["builds"], new["builds"], strict=True):
        assert new_build.items() >= old_build.items()

    for record in artifact.records:
        (library,) = (one for path, one in artifact.libraries.items() if record.variant in path)
        own = library.record
        facts = own.torch, own.torch_cuda, own.toolkit, own.cxx11_abi, own.stable_abi
        assert facts == (record.torch, "13.0", "13.0", True, None)
        assert own.to_comment().encode() in library.file.data(
            library.file.section_named(".comment")
        )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sample", "torch"), [("inspect", "2.14.1"), ("inspect-failing", "2.11.0")]
)
def test_inspect_gives_every_key_of_its_json(sample, torch, tmp_path):
    old = json.loads((SAMPLES / f"3ae4734/{sample}.json").read_text())
    environment = with_fake_torch(tmp_path, torch)
    if old["loads"]:
        # The sample's library needs CUDA 13's runtime, and an x86-64 processor.
        runtime = torch_directory().parent / "nvidia/cu13/lib"
        if platform.machine() != "x86_64" or not runtime.is_dir():
            pytest.skip("needs x86-64, and a torch with CUDA 13")
        environment["LD_LIBRARY_PATH"] = str(runtime)
    command = [*TOOL, "inspect", "--json", WHEEL.name]
    new = json.loads(run(command, ok=old["loads"], cwd=WHEEL.parent, env=environment))
    assert_same_shape(old, new)
    for key in old.keys() - {"problems", "notes"}:
        assert new[key] == old[key], key


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sample", "cuda_home"), [("doctor", None), ("doctor-failing", "/nowhere")]
)
def test_doctor_gives_every_key_of_its_json(sample, cuda_home, project):
    old = json.loads((SAMPLES / f"3ae4734/{sample}.json").read_text())
    environment = project.environment(CUDA_HOME=cuda_home, CUDA_BUILD_EXT_VERBOSE=None)
    new = json.loads(run([*TOOL, "doctor", "--json"], ok=not old["problems"], env=environment))
    assert new["format"] == 1
    assert_same_shape(old, new)


@pytest.mark.parametrize(
    ("archive", "top"), [("cache.zip", "."), ("jit-directory.zip", "cuda-build-ext")]
)
def test_every_entry_of_a_cache_is_read_counted_and_pruned(archive, top, tmp_path, monkeypatch):
    cache = unpacked(f"3ae4734/{archive}", tmp_path / "old") / top
    monkeypatch.setenv("CUDA_BUILD_EXT_CACHE_DIR", str(cache))
    before, store = files_in(cache), Store(str(cache))
    counts = {kind.name: len(files_in(kind)) for kind in (cache / "v1").iterdir()}
    assert {"libraries", "loads", "witnesses"} <= counts.keys()
    assert {kind: usage.entries for kind, usage in store.usage().items()} == counts
    for path in before:
        kind = path.parent.parent.name
        key, _, variant = path.name.partition(".")
        if kind not in ("libraries", "locks"):  # those are plain files
            assert list(store.variants(kind, key)) if variant else store.get(kind, key), path

    assert main(["cache", "prune"]) == 0
    assert files_in(cache) == before
    assert main(["cache", "prune", "--size", "0"]) == 0
    assert files_in(cache) == []


def test_a_saved_result_opens():
    result = open_result(SAMPLES / "e3aea95/demo.result")
    assert (result.name, result.archs, result.kernels) == ("demo", "", ())
    assert list(map(str, result.diagnostics)) == ["main.cpp:1:2: warning: #warning old [-Wcpp]"]
    assert find_artifact(result.path).libraries[result.path].record.torch.startswith("2.14.1")


def test_cache_clear_removes_an_old_cache(tmp_path):
    cache = unpacked("3ae4734/cache.zip", tmp_path / "cache")
    assert main(["cache", "clear"]) == 0
    assert files_in(cache) == []


def test_no_result_of_0_1_0_is_used_again_since_it_could_be_wrong(tmp_path):
    """Every key now has the version of the cache's rules as a part, and no old key has it."""
    today = keys.load_key("m", "torch", [], Environment({}), Settings())
    assert keys.RULES in today.parts

    cache = unpacked("3ae4734/cache.zip", tmp_path / "cache")
    store = Store(str(cache))
    old_keys = [store.get("latest", path.name).about for path in files_in(cache / "v1/latest")]
    assert [keys.RULES in parts for parts in old_keys] == [False, False]


@pytest.mark.integration
def test_a_load_over_an_old_cache_and_jit_directory_gives_the_right_value(tmp_path):
    script = Script(tmp_path / "project", unpacked("3ae4734/cache.zip", tmp_path / "cache"))
    unpacked("3ae4734/jit-directory.zip", script.root / "build")
    script.write("a.cpp", module(2))
    script.run(
        """
        for is_warm in (False, True):
            check(2, "a.cpp", is_warm=is_warm)
            check(2, "a.cpp", is_warm=is_warm, build_directory="build")
        """
    )


@needs_x86_64
@pytest.mark.integration
def test_an_editable_install_imports_and_is_rebuilt_with_its_variables(tmp_path):
    root = unpacked("87bc635/editable.zip", tmp_path / "project")
    assert json.loads((root / ".cuda-build-ext/inputs.json").read_text())["format"] == 1
    environment = with_fake_torch(tmp_path, "2.14.1")

    def imported():
        code = "from demo import _C; print(_C.value)"
        return run([sys.executable, "-c", code], cwd=root, env=environment).splitlines()

    assert imported() == ["3"]  # from CXXFLAGS=-DTILE=3, which only the install had
    # The first rebuild is started by the old import check, and the second by today's.
    for more in (10, 20):
        (root / "csrc/value.cpp").write_text(f'extern "C" long value() {{ return TILE + {more}; }}')
        assert imported()[-1] == str(3 + more)
    assert imported() == ["23"]


@needs_x86_64
@pytest.mark.integration
def test_a_prebuilt_wheel_of_0_1_0_is_read_and_passed_over(tmp_path):
    root = unpacked("87bc635/editable.zip", tmp_path / "project")
    shutil.rmtree(root / "demo/_C")
    (root / "demo/_C.abi3.so").unlink()
    (root / "csrc/value.cpp").write_text('extern "C" long value() { return 2; }')
    published = tmp_path / "published"
    published.mkdir()
    shutil.copy(WHEEL, published)
    digest = hashlib.sha256(WHEEL.read_bytes()).hexdigest()
    (published / "SHA256SUMS").write_text(f"{digest}  {WHEEL.name}\n")
    environment = {**with_fake_torch(tmp_path, "2.14.1"), "CUDA_BUILD_EXT_PREBUILT": str(published)}
    code = "from cuda_build_ext import backend; backend.build_wheel('dist')"
    output = run([sys.executable, "-c", code], cwd=root, env=environment)
    assert any(WHEEL.name in line and "0.2.0" in line for line in output.splitlines()), output

    (wheel,) = (root / "dist").iterdir()
    assert json.loads(stored_record(wheel)).keys() >= json.loads(stored_record(WHEEL)).keys()
    site = unpacked(wheel, tmp_path / "site")
    code = "from demo import _C; print(_C.value)"
    assert run([sys.executable, "-c", code], cwd=site, env=environment) == "2\n"
