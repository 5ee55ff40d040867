"""Atomic writes, and temporary directories in a `TMPDIR` of any name."""

import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import fakes
import pytest
from loads import KERNEL, Script, module
from projects import kernel, run

from cuda_build_ext import _files


@pytest.mark.integration
@pytest.mark.parametrize("name", ["me@uni.edu", "a b,c:d é (x) 'q' #="])
@pytest.mark.slow
def test_a_build_uses_tmpdir(name, project, tmp_path, either_way):
    directory, seen = tmp_path / name, tmp_path / "seen"
    directory.mkdir()
    compiler = fakes.script(tmp_path / "bin/g++", f'realpath "$TMPDIR" >> {seen}; exec g++ "$@"')
    project.cuda("#include <c10/macros/Macros.h>\n" + kernel(7))
    project.build(TMPDIR=directory, CXX=compiler, **either_way)
    assert project.value() == 7
    assert all(line.startswith(str(directory)) for line in seen.read_text().splitlines())
    assert not list(directory.iterdir())
    assert project.build(TMPDIR=directory, CXX=compiler, **either_way).cached == ["a.cu"]


@pytest.mark.integration
def test_inline_sources_compile_in_an_oddly_named_directory_and_are_cached(tmp_path):
    directory = tmp_path / "a b,é"
    directory.mkdir()
    script = Script(tmp_path / "project", tmp_path / "cache")
    code = (
        f"assert load_inline('m', '', {module(7, KERNEL)!r}, no_implicit_headers=True).value == 7"
    )
    assert script.build(code, TMPDIR=directory).compiled
    again = script.build(code, TMPDIR=directory)
    assert again.cached
    assert not again.compiled


def test_a_name_that_nvcc_would_expand_is_passed_over_with_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "$HOME").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "$HOME"))
    with _files.temporary_directory() as directory:
        assert "$" not in os.path.realpath(directory)
    assert f"in place of {tmp_path}/$HOME" in capsys.readouterr().err


def test_on_windows_any_name_is_used_and_leftovers_are_removed(tmp_path, monkeypatch):
    parent = tmp_path / "C:\\Users\\A B\\Temp"
    with subprocess.Popen(["true"]) as ended:
        leftover = parent / f"{_files._prefix()}{ended.pid}-x"
        leftover.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(parent))
    monkeypatch.setattr(_files, "os", SimpleNamespace(**{**vars(os), "name": "nt"}))
    monkeypatch.delattr(os, "getuid")
    with _files.temporary_directory() as directory:
        assert os.path.dirname(directory) == str(parent)
    assert not leftover.exists()


def test_the_directory_of_a_killed_build_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    dies = (
        "import os\n"
        "from cuda_build_ext._files import temporary_directory\n"
        "with temporary_directory() as directory:\n"
        "    print(directory, flush=True)\n"
        "    os._exit(0)"
    )
    abandoned = run([sys.executable, "-c", dies]).strip()
    assert os.path.isdir(abandoned)
    with _files.temporary_directory() as live, _files.temporary_directory():
        assert os.path.isdir(live)
        assert not os.path.exists(abandoned)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyError), _files.replacing(path) as staged:
        staged.write_text("half of the n")
        raise KeyError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_a_process_that_has_a_library_open_keeps_the_old_one(tmp_path):
    library = tmp_path / "ext.so"
    library.write_text("old")
    (tmp_path / "linked").write_text("new")
    with library.open() as in_use:
        _files.publish(str(tmp_path / "linked"), str(library))
        assert in_use.read() == "old"
    assert library.read_text() == "new"
