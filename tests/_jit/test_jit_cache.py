"""Which stored library the JIT cache accepts. The libraries and compilers here are fakes."""

import dataclasses

import fakes
import pytest

from cuda_build_ext._cache.manifest import Files, Manifest
from cuda_build_ext._cache.store import FileHashes, digest_of
from cuda_build_ext._cli import main
from cuda_build_ext._environment import Environment
from cuda_build_ext._jit import architecture_list
from cuda_build_ext._jit.cache import Found, JitCache
from cuda_build_ext._jit.machine import ToolchainQuery
from cuda_build_ext._jit.request import JitRequest
from cuda_build_ext._settings import Settings
from cuda_build_ext._toolchain.architectures import Arch
from cuda_build_ext._toolchain.gpus import Gpu

QUERY = ToolchainQuery(
    compilers=["c++"], links=[], headers=[], framework=None, needs_nvcc=False, is_native=False
)


class Machine:
    """A source that includes a header of the toolchain's, and two directories with a compiler."""

    def __init__(self, directory):
        self.directory = directory
        self.source, self.header = directory / "a.cu", directory / "system/n.h"
        for name in ("system", "bin", "other-bin"):
            (directory / name).mkdir()
        for name in ("bin", "other-bin"):
            fakes.script(directory / name / "c++", "exit 1")
        self.source.write_text("source")
        self.header.write_text("header")

    def cache(self, gpus=(), settings=None, path="bin", **variables):
        known = [Gpu("Fake GPU", Arch.from_number(number)) for number in gpus]
        request = JitRequest("m", "module", "torch", {}, [str(self.source)], {}, None, None, known)
        environment = Environment({"PATH": str(self.directory / path), **variables})
        return JitCache(str(self.directory / "cache"), request, environment, settings or Settings())

    def store(self, archs="", is_portable=False, is_pinned=False, **keywords):
        cache, digest = self.cache(**keywords), digest_of(b"library")
        library = cache.library_path(digest)
        library.parent.mkdir(parents=True)
        library.write_bytes(b"library")
        inputs = Files("/", FileHashes(cache.store)).contents([str(self.source), str(self.header)])
        cache.put(
            digest,
            Manifest(inputs),
            {},
            archs=archs,
            is_portable=is_portable,
            is_pinned=is_pinned,
            query=QUERY,
            toolchain_paths=[str(self.header.parent)],
        )
        return Found(library, {})


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("path", ["bin", "no-compiler"])
@pytest.mark.parametrize("changed", ["source", "header", "library"])
def test_a_changed_file_is_a_miss(changed, path, machine):
    library = machine.store()
    assert machine.cache(path=path).find() == library
    {"source": machine.source, "header": machine.header, "library": library.library}[
        changed
    ].write_text("")
    assert machine.cache(path=path).find() is None


def test_only_an_image_with_no_compiler_may_lack_the_toolchains_headers(machine):
    library = machine.store()
    machine.header.unlink()
    assert machine.cache(path="no-compiler").find() == library
    assert machine.cache().find() is None


def test_another_compiler_is_a_miss_unless_it_is_known_not_to_work(machine):
    library = machine.store()
    assert machine.cache(path="other-bin").find() is None
    assert machine.cache(path="other-bin").find(can_compile=False) == library


def test_with_no_compiler_a_tools_variable_may_be_unset_but_not_different(machine):
    library = machine.store(CUDA_HOME="/one")
    assert machine.cache().find() is None
    assert machine.cache(path="no-compiler").find() == library
    assert machine.cache(path="no-compiler", CUDA_HOME="/two").find() is None


@pytest.mark.parametrize(
    ("built", "gpus", "is_found"),
    [
        ("8.0", ["86"], True),
        ("8.6", ["80"], False),
        ("8.0", ["87"], False),
        ("8.0", ["80", "90"], False),
        ("8.0+PTX", ["80", "90"], True),
        ("10.0a", ["103"], False),
        ("10.0f", ["103"], True),
        ("10.0f", ["120"], False),
        ("8.0", [], False),
        ("", ["90"], True),
    ],
)
def test_a_library_must_run_on_every_gpu(built, gpus, is_found, machine):
    library = machine.store(archs=built)
    assert machine.cache(gpus).find() == (library if is_found else None)


def test_with_no_gpu_a_library_for_all_of_torchs_architectures_is_found(machine):
    library = machine.store(archs="8.0;9.0", is_portable=True)
    assert machine.cache().find() == library


def exported(monkeypatch, text):
    """Pretend that this process was started with that list."""
    monkeypatch.setattr(architecture_list, "_inherited_list", lambda: text)


def test_pinned_architectures_must_cover_the_gpus_or_the_users_list(machine):
    library = machine.store(archs="8.0", is_pinned=True)
    assert machine.cache().find() == machine.cache(["86"]).find() == library
    assert machine.cache(["90"]).find() is None
    assert machine.cache(TORCH_CUDA_ARCH_LIST="8.6").find() == library
    assert machine.cache(TORCH_CUDA_ARCH_LIST="8.0;9.0").find() is None


def test_a_gpu_that_the_pins_rule_out_causes_no_further_build(machine):
    library = machine.store(archs="8.0", is_pinned=True, gpus=["75", "80"])
    assert machine.cache(["80", "75"]).find() == library
    assert machine.cache(["75"]).find() is None


@pytest.mark.parametrize(
    ("inherited", "assigned", "gpus", "counts"),
    [
        (None, "7.0;8.0", ["90"], "7.0;8.0;native"),
        ("7.5 8.0 9.0", "9.0", ["90"], "9.0"),
        ("9.0", "8.0", [], "8.0"),
        ("8.0 9.0", "", ["90"], None),
        ("8.0 9.0", "", [], "8.0 9.0"),
        (None, "banana", ["90"], "banana"),
    ],
)
def test_a_list_that_the_program_assigns(inherited, assigned, gpus, counts, machine, monkeypatch):
    exported(monkeypatch, inherited)
    environment = machine.cache(gpus, TORCH_CUDA_ARCH_LIST=assigned).environment
    assert environment.get("TORCH_CUDA_ARCH_LIST") == counts


def test_the_users_list_counts_in_place_of_the_gpus(machine, monkeypatch):
    exported(monkeypatch, "8.0")
    library = machine.store(archs="8.0", TORCH_CUDA_ARCH_LIST="8.0")
    assert machine.cache(["90"], TORCH_CUDA_ARCH_LIST="8.0").find() == library
    assert machine.cache(["80"], TORCH_CUDA_ARCH_LIST="8.0;9.0").find() is None


def test_native_stands_for_the_gpus_of_the_machine_that_loads(machine):
    library = machine.store(archs="8.0", TORCH_CUDA_ARCH_LIST="native")
    assert machine.cache(["80"], TORCH_CUDA_ARCH_LIST="native").find() == library
    assert machine.cache(["90"], TORCH_CUDA_ARCH_LIST="native").find() is None


@pytest.mark.parametrize(
    ("asked", "difference"),
    [
        ({"gpus": ["90"]}, "it is for 8.0, and not for 9.0"),
        ({"CUDA_BUILD_EXT_ARCHS": "9.0a"}, "it is for 8.0, and not for 9.0a"),
        ({"CUDA_HOME": "/two"}, "CUDA_HOME was not set, and is /two"),
        ({"CFLAGS": "-O1"}, "CFLAGS was not set, and is -O1"),
        ({"settings": Settings(repair=True)}, "CUDA_BUILD_EXT_REPAIR was False, and is True"),
    ],
)
def test_a_miss_is_explained(asked, difference, machine):
    machine.store(archs="8.0")
    explanation = machine.cache(**asked).explain_miss(can_compile=False)
    assert explanation == [f"the cached build differs: {difference}"]


def test_the_cache_command_lists_modules_by_name(machine, capsys):
    found = machine.store(archs="8.0;9.0")
    assert main(["cache"]) == 0
    assert "module    m: 1 build (0.0 MiB), for 8.0;9.0\n" in capsys.readouterr().out
    found.library.unlink()
    assert main(["cache"]) == 0
    assert "m: " not in capsys.readouterr().out


def test_a_setting_that_is_added_later_is_in_the_key(machine):
    def key_with(settings):
        return machine.cache(settings=settings).key.digest

    later = dataclasses.make_dataclass(
        "Later", [("new", bool, False)], bases=(Settings,), frozen=True
    )
    assert key_with(later(new=True)) != key_with(later())
    assert key_with(Settings(verbose=True, launcher="sccache")) == key_with(Settings())
