"""Formats from outside the package, installed as pip would and used through the command line."""

import os
import re
import struct
import tomllib

import numpy as np
import pytest

import zarrloader as zl
from tests.support import PROJECT, everything, run, same_bits
from zarrloader import formats
from zarrloader.sources.registry import extensions

PAGE = (PROJECT / "docs/guides/plugins.md").read_text()
X = np.arange(60, dtype="f4").reshape(20, 3)


def blocks(language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


class Site:
    """A folder of installed packages, and the command line with that folder on its path."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, package, code, entry_points):
        info = self.folder / f"{package}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[zarrloader.formats]", *lines]))
        (self.folder / f"{package}.py").write_text(code)

    def install_example(self, more_code=""):
        group = tomllib.loads(blocks("toml"))["project"]["entry-points"]["zarrloader.formats"]
        self.install("gridformat", blocks("python") + more_code, group)

    def ingest(self, source, to, *options, status=0):
        """What it printed as notices and errors, on one line."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(self.folder), str(PROJECT)])}
        done = run("-m", "zarrloader", "ingest", source, "--to", to, *options, status=status, env=environment)
        return " ".join(done.stderr.split())


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


def save_grid(path, values):
    path.write_bytes(struct.pack("<4sII", b"GRID", *values.shape) + values.astype("<f4").tobytes())


def save_bits(path, values):
    path.write_bytes(struct.pack("<4sII", b"BITS", *values.shape) + np.packbits(values, axis=1).tobytes())


def test_the_documented_format_is_found_in_a_folder_and_mixes_with_ours(site, raw, tmp_path):
    site.install_example()
    save_grid(raw / "0.grid", X[:8])
    save_grid(raw / "1.GRID", X[8:15])
    np.save(raw / "2.npy", X[15:])
    site.ingest(raw, tmp_path / "repo")
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), X)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_documented_decoder_reads_along_either_axis(site, raw, tmp_path, axis):
    site.install_example()
    bits = np.random.default_rng(0).random((20, 11)) < 0.5
    save_bits(raw / "0.bits", bits)
    site.ingest(raw / "0.bits", tmp_path / "repo", "--sample-axis", axis)
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), np.moveaxis(bits, axis, 0))


#: Leaves a file named after each process that reads a header or values.
TRACED = """
import os, pathlib, time

def traced(method, kind):
    def call(*args):
        pathlib.Path(__file__).with_name(f"{kind}-{os.getpid()}").touch()
        time.sleep(0.0002)  # headers that are quicker than this stay in the first process
        return method(*args)
    return call

with pathlib.Path(__file__).with_name("importers").open("a") as importers:
    print(os.getpid(), file=importers)
PackedBits.__init__ = traced(PackedBits.__init__, "header")
PackedBits.reader = traced(PackedBits.reader, "values")
"""


def test_a_plugin_works_in_worker_processes(site, raw, tmp_path):
    site.install_example(TRACED)
    bits = np.random.default_rng(0).random((2500, 4, 11)) < 0.5  # enough files for processes to pay
    for number, values in enumerate(bits):
        save_bits(raw / f"{number}.bits", values)
    site.ingest(raw, tmp_path / "repo", "--workers", 2, "--sample-axis", 0)
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), bits.reshape(-1, 11))
    parent = (site.folder / "importers").read_text().split()[0]
    for kind in ("header", "values"):
        assert {path.name for path in site.folder.glob(f"{kind}-*")} - {f"{kind}-{parent}"}


def plugin(recognises, read_header="None"):
    return f"from zarrloader.formats import *\nFORMAT = Format('odd', ('.odd', '.npy'), {recognises}, {read_header})"


def test_a_plugin_cannot_take_over_a_built_in_format(site, raw, tmp_path):
    site.install("greedy", plugin("lambda head: True", "lambda file: 1 / 0"), {"all": "greedy:FORMAT"})
    np.save(raw / "0.npy", X)
    site.ingest(raw, tmp_path / "repo")
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), X)


def test_broken_plugins_are_named_and_the_rest_still_work(site, raw, tmp_path):
    site.install_example()
    site.install("unloadable", "import no_such_module", {"a": "unloadable:FORMAT"})
    site.install("mistyped", "FORMAT = 3", {"b": "mistyped:FORMAT"})
    site.install("clumsy", plugin("lambda head: head[9999]"), {"c": "clumsy:FORMAT"})
    save_grid(raw / "0.grid", X[:8])
    np.save(raw / "1.npy", X[8:])
    said = site.ingest(raw, tmp_path / "repo")
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), X)
    assert said.count("'a' of the package unloadable cannot be loaded") == 1 and "no_such_module" in said
    assert "'b' of the package mistyped cannot be loaded" in said and "is not a zarrloader.formats.Format" in said
    assert "'c' of the package clumsy failed while it looked at a file" in said


@pytest.mark.parametrize(
    ("read_header", "cause"),
    [
        ("lambda file: file.nothing", "AttributeError"),
        ("lambda file: None", "returned NoneType, not Contents"),
        ("lambda file: Contents('odd', [Variable('x', [1])])", "whose data is a Data"),
    ],
)
@pytest.mark.slow
def test_a_plugin_that_fails_on_a_file_is_named(site, raw, tmp_path, read_header, cause):
    site.install("clumsy", plugin("lambda head: True", read_header), {"odd": "clumsy:FORMAT"})
    (raw / "0.odd").write_bytes(b"odd")
    np.save(raw / "1.npy", X)
    said = site.ingest(raw, tmp_path / "repo", status=1)
    assert "0.odd" in said and "'odd' of the package clumsy failed on it" in said and cause in said
    site.ingest(raw, tmp_path / "repo", "--on-error", "skip")
    same_bits(everything(zl.open(tmp_path / "repo"), "x"), X)


def test_a_truncated_or_unknown_file_gets_the_usual_message(site, raw, tmp_path):
    site.install_example()
    save_grid(raw / "short.grid", X)
    os.truncate(raw / "short.grid", 100)
    assert "it is truncated, or its header" in site.ingest(raw / "short.grid", tmp_path / "repo", status=1)
    (raw / "other.grid").write_bytes(b"something else")
    assert "Parquet, Arrow, bits or grid file" in site.ingest(raw / "other.grid", tmp_path / "repo", status=1)


@pytest.mark.parametrize("wrong", [".grid", ("grid",), (".GRID",), ("",), [".grid"]])
def test_extensions_that_would_match_wrongly_are_refused(wrong):
    with pytest.raises(zl.ZarrloaderError, match="tuple of endings in lower case"):
        formats.Format("grid", wrong, bool, print)


def test_the_built_in_extensions():
    expected = ".npy .npz .mat .h5 .hdf5 .hdf .he5 .h5ad .loom .nc .nc4 .netcdf .edf .bdf .nii .nii.gz"
    assert " ".join(extensions()) == expected


def test_every_public_name_is_documented():
    assert [name for name in formats.__all__ if f"`{name}" not in PAGE] == []


@pytest.mark.parametrize("answer", ["X[:0]", "X.tolist()", "X[:, :2]", "X.astype('f8')", "np.tile(X, (2, 1))", "1 / 0"])
@pytest.mark.slow
def test_a_reader_that_breaks_its_promise_is_named(site, raw, tmp_path, answer):
    code = f"""
import numpy as np
from zarrloader.formats import *
X = np.ones((7, 3), "f4")
class Own(Data):
    shape, dtype = X.shape, X.dtype
    access = lambda self, axis, remote: Access.RANDOM
    reader = lambda self, file, axis: lambda start, stop: {answer}
FORMAT = Format("own", (".own",), lambda head: head == b"own", lambda file: Contents("own", [Variable("x", Own())]))
"""
    site.install("careless", code, {"own": "careless:FORMAT"})
    (raw / "a.own").write_text("own")
    assert "a.own: the format plugin 'own' of the package careless" in site.ingest(raw, tmp_path / "repo", status=1)
