"""A build under conda-forge's Python, whose default flags differ from other Pythons'."""

import pytest
from installers import SITE, conda_create, source_copy
from projects import call, clean_environment, run

pytestmark = pytest.mark.needs("conda")


def test_cpp_takes_the_fast_path_and_a_second_build_does_no_work(project, tmp_path):
    python = conda_create(tmp_path / "conda", "python=3.12", "pip") / "bin/python"
    alone = clean_environment(PYTHONPATH=None)
    run([python, "-m", "pip", "install", source_copy(tmp_path / "source")], env=alone)
    # This torch may be for another Python. A build only reads its files, and never imports it.
    (tmp_path / "site").mkdir()
    for path in (SITE / "torch", SITE / "nvidia", *SITE.glob("torch-*.dist-info")):
        (tmp_path / "site" / path.name).symlink_to(path)
    project.copy_in("half")

    def build():
        variables = project.environment(PYTHONPATH=tmp_path / "site")
        return run([python, *project.command()[1:]], cwd=project.root, env=variables)

    first = build()
    assert f"-B {tmp_path}/conda/" in first, "this Python no longer has the flags under test"
    for fallback in ("no fast path", "the plain way", "not shortened"):
        assert fallback not in first, first
    assert "1 compiled" in first and " -shared " in first
    assert ".cpython-312-" in project.library().name
    assert call(project.library()) == 5

    second = build()
    assert "0 compiled, 1 from the cache" in second, second
    assert " -shared " not in second, second
    assert call(project.library()) == 5
