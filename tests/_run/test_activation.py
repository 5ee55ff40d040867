"""`activate` and `deactivate`, and the progress that a first compile shows."""

import io
import sys

import pytest
from loads import Script, module
from notebooks import run_cells
from projects import clean_environment, run

from cuda_build_ext import build_inline, build_many

pytestmark = pytest.mark.integration


def test_it_works_before_and_after_torchs_builder_is_imported_and_can_be_undone(tmp_path):
    script = Script(tmp_path / "project", tmp_path / "cache")
    script.write("a.cpp", module(4))
    script.run(
        """
        import subprocess
        def is_ours(loaded):
            return loaded.value == 4 and "/v1/libraries/" in loaded.__file__
        variables, finders = dict(os.environ), list(sys.meta_path)

        activate()
        activate()
        assert "torch.utils.cpp_extension" not in sys.modules
        from torch.utils import cpp_extension
        imported_meanwhile = cpp_extension.load
        assert is_ours(imported_meanwhile("m", ["a.cpp"]))
        in_child = "import sys; assert any('AfterImport' in str(each) for each in sys.meta_path)"
        subprocess.check_call([sys.executable, "-c", in_child])
        deactivate()
        assert (dict(os.environ), sys.meta_path) == (variables, finders)

        names, imported_before = dict(vars(cpp_extension)), cpp_extension.load
        assert imported_before.__code__.co_filename == cpp_extension.__file__
        activate()
        assert is_ours(imported_before("m", ["a.cpp"]))
        deactivate()
        assert vars(cpp_extension) == names
        cpp_extension._jit_compile = lambda *_, **__: "torch's"
        assert imported_meanwhile("m", ["a.cpp"]) == "torch's"
        """,
        TORCH_EXTENSIONS_DIR=tmp_path / "extensions",
    )


@pytest.mark.slow  # it downloads Jupyter's kernel
def test_a_notebook_gets_our_loader_and_sees_progress(tmp_path):
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-compile",
            "-t",
            tmp_path / "jupyter",
            "ipykernel",
        ]
    )
    (tmp_path / "a.cpp").write_text(module(4))
    cells = [
        "import cuda_build_ext\ncuda_build_ext.activate()",
        "from torch.utils.cpp_extension import load\nassert load('m', ['a.cpp']).value == 4",
        "[*cuda_build_ext.build_many([{'name': 'other', 'sources': 'a.cpp'}])];",
    ]
    variables = clean_environment(
        PYTHONPATH=tmp_path / "jupyter", CUDA_BUILD_EXT_CACHE_DIR=tmp_path / "cache"
    )
    _, one, many = run_cells(cells, tmp_path, variables)
    assert "\rcompiling m [" in one and "compiled m in " in one
    assert "] 0/1 programs" in many and "\r1/1 programs" in many


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_a_compile_shows_progress_and_it_leaves_a_clean_line(monkeypatch):
    def shown(call):
        monkeypatch.setattr(sys, "stderr", Terminal())
        call()
        return sys.stderr.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    program = {"name": "demo", "cpp_sources": "int a;", "no_implicit_headers": True}
    first = shown(lambda: build_inline(**program))
    assert first.startswith("\rcompiling demo [") and first.endswith(" \r") and "\n" not in first
    assert shown(lambda: build_inline(**program)) == ""
    assert "1/2 programs, 1 failed" in shown(lambda: list(build_many([{}, program])))
    assert shown(lambda: list(build_many([program], progress=False))) == ""
