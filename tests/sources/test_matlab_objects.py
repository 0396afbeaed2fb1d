"""MATLAB's objects, written by mat-io, and EEGLAB's pairs of files."""

import re
import shlex
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io

import zarrloader as zl
from tests.support import run, same_bits
from zarrloader.sources.file import Source
from zarrloader.sources.matlab import objects
from zarrloader.sources.registry import read_contents
from zarrloader.storage import open_storage

with pd.option_context("future.infer_string", True):  # importing it sets this for good
    import matio

versions = pytest.mark.parametrize("version", ["v7", "v7.3"])
X = np.random.default_rng(0).random((6, 4))
WORDS = ["cat", "dög", "日本", None, "😀", ""]


def save(path, variables, version):
    matio.save_to_mat(str(path), variables, version=version)
    return path


def strings(words):
    return np.array([np.nan if word is None else word for word in words], np.dtypes.StringDType(na_object=np.nan))


def contents_of(path):
    return read_contents(Source(open_storage(path.parent), path.name, path.name, path.stat().st_size, ""))


@versions
def test_strings_and_times_beside_an_array(tmp_path, load, version):
    days = np.array(["1500-01-02", "2020-02-29T10:00:00.250", "NaT", "1969-12-31", "2500-01-01", "1970"], "M8[ms]")
    record = np.empty((1, 1), [("kind", "O"), ("score", "O")])
    record[0, 0] = strings("uvuvuv")[:, None], X[:, :1]
    variables = {"x": X, "y": strings(WORDS)[:, None], "day": days[:, None], "meta": record}
    found = load(save(tmp_path / "a.mat", variables, version))
    same_bits(found["x"], X), same_bits(found["score"], X[:, 0]), same_bits(found["day"], days.astype("M8[us]"))
    assert found["y"].tolist() == [word or None for word in WORDS]  # an empty label is missing
    assert found["kind"].tolist() == list("uvuvuv")


@versions
@pytest.mark.parametrize("rows", [6, 300])
def test_a_table_gives_a_field_for_each_variable(tmp_path, load, monkeypatch, version, rows):
    monkeypatch.setattr(objects, "_MOST_KEPT_BYTES", 1000)
    numbers = np.arange(rows)
    kinds = pd.Categorical.from_codes(numbers % 3 - 1, ["low", "high"])
    columns = {"a": numbers / 2, "b": numbers.astype("i2"), "kind": kinds, "name": [f"n{i}" for i in numbers]}
    path = save(tmp_path / "a.mat", {"T": pd.DataFrame(columns)}, version)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "a.mat")
    for source in (path, tmp_path / "a.zip"):
        found = load(source)
        same_bits(found["a"], columns["a"]), same_bits(found["b"], columns["b"])
        assert found["kind"].tolist() == [None, "low", "high"] * (rows // 3)
        assert found["name"].tolist() == columns["name"]
        assert load.repo.verify(sources=True) == []


@versions
def test_a_timetable_has_its_times(tmp_path, load, version):
    times = pd.date_range("2020-01-01", periods=6, freq="h", name="Time")
    found = load(save(tmp_path / "a.mat", {"T": pd.DataFrame({"a": X[:, 0]}, times)}, version))
    same_bits(found["a"], X[:, 0]), same_bits(found["Time"], times.to_numpy().astype("M8[us]"))


@versions
def test_a_note_is_no_field_but_a_label_is(tmp_path, load, version):
    for number, word in enumerate("ab"):
        variables = {"x": X + number, "note": strings(["hello"])[None], "label": strings([word])[None]}
        save(tmp_path / f"{number}.mat", variables, version)
    found = load(tmp_path, sample_axis="none")
    assert found["label"].tolist() == ["a", "b"] and "note" not in found
    assert load(tmp_path, sample_axis="none", fields={"x": "x", "n": "note"})["n"].tolist() == ["hello"] * 2


@versions
def test_the_extra_and_the_limit_are_named(tmp_path, monkeypatch, version):
    path = save(tmp_path / "a.mat", {"x": X, "y": strings(WORDS)[:, None]}, version)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matio", None)
        objects._import_matio.cache_clear()
        (skipped,) = contents_of(path).skipped
    assert "MATLAB string" in skipped.reason and "zarrloader[matlab]" in skipped.reason and skipped.nbytes
    monkeypatch.setattr(objects, "MOST_LOADED_BYTES", 50)
    assert "limit" in contents_of(path).skipped[0].reason


def test_pandas_keeps_its_options(tmp_path):
    path = save(tmp_path / "a.mat", {"x": X, "y": strings(WORDS)[:, None]}, "v7")
    code = (
        "import sys, pandas, zarrloader; before = pandas.options.future.infer_string; zarrloader.inspect(sys.argv[1]); "
        "print('matio' in sys.modules, pandas.options.future.infer_string == before)"
    )
    assert run("-c", code, path).stdout.split() == ["True", "True"]


@pytest.mark.parametrize("trials", [1, 3])
def test_an_eeglab_signal_in_an_fdt_is_named_with_a_way_in(tmp_path, load, trials):
    signal = np.random.default_rng(0).random((4, 20, trials)).astype("f4")
    signal.ravel("F").tofile(tmp_path / "s.fdt")
    eeg = {"nbchan": 4.0, "pnts": 20.0, "trials": float(trials), "times": np.arange(20.0), "data": "s.fdt"}
    scipy.io.savemat(tmp_path / "s.set", {"EEG": eeg} if trials > 1 else eeg, appendmat=False)
    with pytest.raises(zl.ZarrloaderError, match="EEGLAB.*s.fdt") as error:
        load(tmp_path / "s.set")
    source, layout = re.search(r"the source (.+) with --raw ([\w,]+)", str(error.value)).groups()
    same_bits(load(shlex.split(source), raw=layout)["x"], np.ascontiguousarray(signal.T.squeeze()))
