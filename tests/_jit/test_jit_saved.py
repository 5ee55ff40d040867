"""A saved result: where it loads, and what is refused before any of its code is."""

import hashlib
import io
import json
import sys
from pathlib import Path

import pytest
from loads import KERNEL, module
from projects import clean_environment, run

from cuda_build_ext import BuildError, build, open_result
from cuda_build_ext._jit import saved
from cuda_build_ext._toolchain.architectures import Arch
from cuda_build_ext._toolchain.gpus import Gpu

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """The bytes of a saved module whose value is 7. Its source is gone."""
    directory = tmp_path_factory.mktemp("builder")
    source = directory / "a.cu"
    source.write_text(module(7, KERNEL))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_BUILD_EXT_CACHE_DIR", str(directory / "cache"))
        result = build("moved", source, archs="8.0")
    stream = io.BytesIO()
    assert result.save(stream) == result.save(directory / "moved.result")
    assert stream.getvalue() == (directory / "moved.result").read_bytes()
    source.unlink()
    Path(result.path).unlink()
    return stream.getvalue()


def edited(contents, edit):
    """Return a saved result with other JSON, and the right hash for that."""
    first, _, line, library = contents.split(b"\n", 3)
    about = json.loads(line)
    edit(about)
    body = json.dumps(about).encode() + b"\n" + library
    return io.BytesIO(b"\n".join([first, hashlib.sha256(body).hexdigest().encode(), body]))


def test_it_loads_with_no_compiler_sources_or_cache(contents, tmp_path):
    (tmp_path / "elsewhere").write_bytes(contents)
    digest = contents.split(b"\n")[1].decode()
    code = f"""if True:
        from cuda_build_ext import open_result
        result = open_result("elsewhere", sha256={digest!r})
        assert result.load() is open_result("elsewhere").load()
        print(result.load().value, result.name, result.archs, result.kernels[0].name)
    """
    variables = clean_environment(PATH="/nowhere", HOME="/nowhere", CUDA_BUILD_EXT_COMPILE="never")
    output = run([sys.executable, "-c", code], cwd=tmp_path, env=variables)
    assert output.splitlines()[-1] == "7 moved 8.0 kernel()"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data[:40], "is damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "is damaged"),
        (lambda data: data.replace(b'"moved"', b'"other"', 1), "is damaged"),
        (lambda data: data.replace(b"result 1", b"result 2", 1), "has format 2"),
        (lambda data: data[data.index(b"\x7fELF") :], "is not a saved result"),
        (lambda data: b"", "is not a saved result"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, contents):
    with pytest.raises(BuildError, match=message):
        open_result(io.BytesIO(damage(contents)))


def test_another_result_than_the_expected_one_is_refused(contents):
    with pytest.raises(BuildError, match="is another result"):
        open_result(io.BytesIO(contents), sha256="0" * 64)


@pytest.mark.parametrize("change", [{"name": "../moved"}, {"kind": "executable"}, {"facts": {}}])
def test_json_that_save_never_writes_is_refused(change, contents):
    with pytest.raises(BuildError, match="did not write it"):
        open_result(edited(contents, lambda about: about.update(change)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda needs: needs.update(python="cpython-39-x"), "built for cpython-39-x, and this is"),
        (lambda needs: needs["torch"].update(torch="2.1.0"), "built for torch 2.1.0, and this is"),
        (lambda needs: needs["torch"].update(torch_cuda="11.8"), "with CUDA 11.8"),
        (lambda needs: needs.update(cpu="another"), "ties it to another CPU"),
    ],
)
def test_a_result_for_another_environment_is_not_loaded(edit, message, contents):
    result = open_result(edited(contents, lambda about: edit(about["requires"])))
    with pytest.raises(BuildError, match=message):
        result.load()
    assert result.path not in Path("/proc/self/maps").read_text()


def test_a_result_for_another_gpu_is_not_loaded(contents, monkeypatch):
    gpus = [Gpu("Old", Arch(8, 6)), Gpu("New", Arch(9, 0))]
    monkeypatch.setattr(saved, "known_gpus", lambda: gpus)
    result = open_result(io.BytesIO(contents))
    with pytest.raises(BuildError, match=r"can't run on New \(9\.0\).*\n  fix: .*archs='9\.0'"):
        result.load()
    assert result.path not in Path("/proc/self/maps").read_text()
    gpus.pop()
    assert result.load().value == 7
