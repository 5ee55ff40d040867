"""What `install` shows of a build's output."""

import fakes
import pytest

from cuda_build_ext._run import build_log

NOISE = "copying a.py\n" * 100


@pytest.mark.parametrize(
    ("output", "first", "last"),
    [
        ("one\ntwo\n", "one", "two"),
        (f"{NOISE}set FOO first\n", "copying a.py", "set FOO first"),
        (f"{NOISE}CMake Error at a.txt:3:\n  no Torch\n", "CMake Error at a.txt:3:", "  no Torch"),
        (f"{NOISE}a.cu(1): error: bad\nnext\n  fix:  mend it\n{NOISE}", "a.cu(1): error: bad", "  fix:  mend it"),
        (f"{NOISE}a.cu(1): error: bad\nCMake Error at a.cmake:2:\n", "a.cu(1): error: bad", "a.cu(1): error: bad"),
        (f"fatal: not a git repository\n{NOISE}a.cu(1): error: bad\n", "a.cu(1): error: bad", "a.cu(1): error: bad"),
        (f"error: harmless\n{NOISE}CMake Error at a.txt:3:\n", "CMake Error at a.txt:3:", "CMake Error at a.txt:3:"),
    ],
)  # fmt: skip
def test_the_excerpt_of_a_failed_build(output, first, last):
    lines = build_log.excerpt(output)
    assert (lines[0], lines[-1]) == (first, last) and len(lines) <= 30


def test_the_latest_step_of_each_build_is_its_progress(tmp_path):
    (tmp_path / "1.log").write_text(f"[1/3] Building a.o\n[2/3] Building b.o\n{NOISE}")
    (tmp_path / "2.log").write_text(NOISE)
    (tmp_path / "3.log").write_bytes(b"\xff\n[ 50%] Linking\n")
    assert build_log.latest_steps(tmp_path) == ["[2/3] Building b.o", "[ 50%] Linking"]


def test_a_quiet_build_that_succeeds_leaves_no_log(tmp_path):
    (tmp_path / "1.log").write_text(NOISE)
    context = type("Context", (), {"reporter": fakes.Transcript(), "store": None})
    build_log.keep(tmp_path, False, context)
    assert context.reporter.lines == []
