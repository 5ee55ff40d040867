"""The note that the fast path failed for a source lapses when a new attempt could succeed."""

import os
import shutil
import tempfile
import time
from dataclasses import replace

import pytest
from projects import run

from cuda_build_ext._build.cache_session import CacheSession
from cuda_build_ext._build.context import current_context
from cuda_build_ext._build.planning import plan_extension
from cuda_build_ext._build.scheduler.step import CompileSteps
from cuda_build_ext._build.shared_cache import SharedCache
from cuda_build_ext._build.state import SourceState
from cuda_build_ext._plan.commands import BuildPlan
from cuda_build_ext._request import ExtensionSpec

pytestmark = pytest.mark.integration


def test_a_remembered_fallback_outlasts_only_edits_to_its_source(project, tmp_path, monkeypatch):
    context = current_context()
    root = str(project.root)
    spec = ExtensionSpec("ext", "ext.so", ("a.cpp",), ("first", "last"), uses_framework=False)

    def start(spec=spec, cache_tag="fast", force=False):
        extension = plan_extension(spec, root, context)
        scratch = tempfile.mkdtemp(dir=tmp_path)
        plan = BuildPlan(root, (extension,), None, force=force)
        session = CacheSession(plan, context, scratch, SharedCache())
        source = SourceState(extension.compiles[0], extension, scratch)
        session.set_key(source, cache_tag)
        return session, source

    def is_remembered(**arguments):
        session, source = start(**arguments)
        reason = session.remembered_fallback(source)
        assert reason in (None, "the reason")
        return reason is not None

    project.write("last/n.h", "")
    project.write("a.cpp", "#include <n.h>\n")
    session, source = start()
    depfile = os.path.join(source.directory, "a.d")
    source.latest_steps = CompileSteps((), (depfile,))
    session.remember_fallback(source, "the reason")
    command = [source.command.executable, *source.command.flags, "-c", "a.cpp", "-o", source.object]
    run([*command, "-MD", "-MF", depfile], cwd=root)
    session.store_object(source)

    project.write("a.cpp", "#include <n.h>\nint edited;")
    assert is_remembered()
    assert not is_remembered(force=True)
    assert not is_remembered(cache_tag="another release's fast path")
    assert not is_remembered(spec=replace(spec, macros=("-DOTHER",)))
    project.write("first/n.h", "")
    assert not is_remembered()
    shutil.rmtree(project.root / "first")
    project.write("last/n.h", "int fixed;")
    assert not is_remembered()
    project.write("last/n.h", "")
    assert is_remembered()
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert not is_remembered()
