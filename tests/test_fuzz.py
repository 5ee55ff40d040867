"""Each of our parsers gives a result or its own clear error: no other exception, and no hang.

FUZZ_EXAMPLES=20000 runs them for longer.
"""

import fakes
import pytest
from fuzzing import LONG_RUNS, damaged, fuzz, soup, survives
from hypothesis import given
from hypothesis import strategies as st
from projects import kernel, run, section, toolkit

from cuda_build_ext._binary.artifact import Library
from cuda_build_ext._binary.build_record import BuildRecord, read_records
from cuda_build_ext._binary.elf import SHT_SYMTAB, Elf
from cuda_build_ext._binary.fatbin import read_images
from cuda_build_ext._binary.hints import diagnose
from cuda_build_ext._build.diagnostics import first_error
from cuda_build_ext._cache.include_scan import parse_depfile
from cuda_build_ext._cache.link_scan import parse_link_trace
from cuda_build_ext._cache.source_scan import scan_code
from cuda_build_ext._errors import BuildError
from cuda_build_ext._resources.import_check import mismatch
from cuda_build_ext._toolchain.architecture_choice import (
    ArchitectureChooser,
    Lists,
    NamedList,
    SourceNeeds,
)
from cuda_build_ext._toolchain.architecture_resolver import ArchitectureResolver
from cuda_build_ext._toolchain.architectures import ArchList, format_list
from cuda_build_ext._toolchain.toolkits import parse_version_output

RESOLVER = ArchitectureResolver(fakes.toolkit("13.0"), fakes.torch(), list, fakes.Transcript())
RECORD = BuildRecord("2.14.1+cu130", "13.0", "13.0", True, None, {"a._C": "8.0"}, "abc").to_json()


@st.composite
def overwritten(draw, sample, spans):
    """Draw a real binary in which a few bytes have changed, each inside one of the spans."""
    changed = bytearray(sample)
    for _ in range(draw(st.integers(1, 6))):
        at = draw(st.randoms()).choice(draw(st.sampled_from(spans)))
        changed[at] = draw(st.sampled_from([0, 1, 6, 11, 0x7F, 0xFF]))
    return bytes(changed)


@pytest.fixture(scope="module")
def nvcc_version():
    return run([toolkit().nvcc, "-V"])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The bytes of a small, undamaged library, and of its device code."""
    directory = tmp_path_factory.mktemp("real")
    (directory / "a.cu").write_text(kernel())
    nvcc = [toolkit().nvcc, "-c", "a.cu", "-arch=sm_80", "-Xcompiler=-fPIC", "--keep"]
    run(nvcc, cwd=directory)
    run(["g++", "-shared", "a.o", "-o", "a.so"], cwd=directory)
    return {
        "library": (directory / "a.so").read_bytes(),
        "fatbin": section(directory / "a.so", ".nv_fatbin"),
    }


@fuzz
@given(soup(*"8.0 90 12.0 10 0 sm_ compute_ a f +PTX ; , ( ) all native Ada -real .".split(), " "))
def test_architecture_lists(text):
    with survives(BuildError):
        archs = RESOLVER.from_list(text, "the list").archs
        assert ArchList.parse(format_list(archs)).archs == archs


@fuzz
@given(
    st.lists(
        soup(*"-gencode -arch -code = , [ ] arch= code= sm_ compute_ lto_ 80 90a 00 all".split()),
        max_size=4,
    )
)
def test_architecture_flags(flags):
    user = NamedList("8.6", "a list")
    for lists in (Lists(), Lists(user), Lists(user, is_forced=True)):
        with survives(BuildError):
            assert ArchitectureChooser(RESOLVER, lists).choose(SourceNeeds(tuple(flags))).flags


@fuzz
@given(st.data())
def test_nvccs_version(nvcc_version, data):
    pieces = soup("\n", ".", ",", "release ", "V", "9" * 5000)
    with survives(BuildError):
        assert parse_version_output(data.draw(damaged(nvcc_version, pieces))).major < 1000


@fuzz
@given(
    soup(*": \\ $$ # ( ) a.h error: undefined symbol: cospi".split(), " ", "\n", "\r\n", "\x1b[")
)
def test_depfiles_link_traces_and_diagnostics(text):
    with survives():
        assert all(parse_depfile(text) + parse_link_trace(text))
        assert len(first_error(text)) <= 11
        diagnose(text)


@fuzz
@given(
    st.lists(
        st.text("ab /#$:\t\u00e9", min_size=1).filter(lambda name: name.strip(":")), max_size=5
    )
)
def test_a_depfile_gives_back_the_paths_that_gcc_would_write(paths):
    escaped = (
        p.replace("$", "$$").replace("#", "\\#").replace(" ", "\\ ").replace("\t", "\\\t")
        for p in paths
    )
    assert parse_depfile("a.o: " + " \\\n ".join(escaped) + "\n") == paths


@fuzz
@given(
    damaged(RECORD, soup(*'" { } [ ] : , null true 1 1e999 \\u0000 \\ud800'.split(), "9" * 5000))
)
def test_build_records(text):
    with survives(BuildError):
        record = read_records(text)[0]
        assert read_records(record.to_json()) == [record]
        mismatch(vars(record), "2.14.1", "13.0", True)


@pytest.mark.integration
@fuzz
@given(st.data())
def test_binaries(real, data):
    library, fatbin = real["library"], real["fatbin"]
    # The ELF header, the tables that follow it, and the section headers at the end.
    tables = [range(4, 64), range(64, 3000), range(len(library) - 2000, len(library))]
    with survives(BuildError):
        file = Elf(data.draw(overwritten(library, tables)))
        assert Library(file).machine
        assert len(list(file.symbols(SHT_SYMTAB))) + len(file.versions_defined()) < len(library)
    with survives(BuildError):
        assert all(read_images(data.draw(overwritten(fatbin, [range(100)]))))


@pytest.mark.parametrize("text", LONG_RUNS.values(), ids=LONG_RUNS)
def test_a_long_run_of_one_token_does_not_hang(text):
    """Where a pattern backtracks, these take minutes."""
    with survives(BuildError):
        ArchList.parse(text[:10_000])
    with survives(BuildError):
        read_records(text.replace("(", "["))
    with survives():
        assert not scan_code(text.encode()).includes
        assert len(parse_depfile(f"a: {text}")) <= len(text)
        parse_link_trace(text)
        first_error(text)
        diagnose(text)
