"""Files with equal headers are parsed once, and runs of them are read as one array."""

import gc
import os

import numpy as np
import pytest

import zarrloader as zl
from tests.support import digests
from zarrloader.errors import SourceError
from zarrloader.ingestion.plan import portion
from zarrloader.ingestion.plan.portion import SourcePortion

FILES = 20


def save(folder, arrays):
    folder.mkdir(parents=True)
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)


def numbered(shape, dtype="<f4", order="C"):
    values = np.arange(FILES * int(np.prod(shape))).reshape(FILES, *shape)
    return [np.asarray(array, dtype, order) for array in values]


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (numbered((3, 4, 2), ">i4", "F"), {"sample_axis": "none"}),
        (numbered((3, 4, 2)), {"sample_axis": 1, "dtype": {"x": "int16"}}),
        (numbered((3, 4), order="F"), {"sample_axis": 0, "fields": {"x": "0[:, 1:3]"}}),
        (numbered((), "M8[s]"), {"sample_axis": "none"}),
        (numbered((3,))[:9] + numbered((5,))[9:], {"sample_axis": "none"}),
    ],
)
def test_files_read_together_give_what_they_give_in_turn(tmp_path, monkeypatch, arrays, options):
    save(tmp_path / "raw/train", arrays)
    save(tmp_path / "raw/test", arrays[::-1])
    slabs, read = [], SourcePortion._read_joined
    monkeypatch.setattr(SourcePortion, "_read_joined", lambda *arguments: slabs.append(read(*arguments)) or slabs[-1])
    together = zl.ingest(tmp_path / "raw", tmp_path / "together", **options)
    assert slabs and None not in slabs
    monkeypatch.setattr(portion, "alike_runs", lambda segments, *limits: ([segment] for segment in segments))
    in_turn = zl.ingest(tmp_path / "raw", tmp_path / "in turn", **options)
    assert digests(together) == digests(in_turn)


def test_files_of_one_size_keep_their_own_headers(tmp_path):
    arrays = numbered((4,))
    arrays[7] = arrays[7].astype(">f4")
    save(tmp_path / "raw", arrays)
    repo = zl.ingest(tmp_path / "raw", tmp_path / "repo", sample_axis="none")
    assert repo.read(slice(None), "x")["x"].tolist() == np.array(arrays).tolist()


def test_a_file_that_shrinks_is_named(tmp_path, monkeypatch):
    save(tmp_path / "raw", numbered((4,)))
    read = SourcePortion._read_joined
    monkeypatch.setattr(
        SourcePortion, "_read_joined", lambda *arguments: os.truncate(tmp_path / "raw/13.npy", 130) or read(*arguments)
    )
    with pytest.raises(SourceError, match=r"/13\.npy.* changed"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", sample_axis="none")


def test_a_value_that_does_not_fit_is_blamed_on_its_file(tmp_path):
    arrays = numbered((4,))
    arrays[13][2] = 0.5
    save(tmp_path / "raw", arrays)
    with pytest.raises(SourceError, match=r"/13\.npy: in"):
        zl.ingest(tmp_path / "raw", tmp_path / "repo", sample_axis="none", dtype={"x": "int32"})


def test_the_collector_gets_its_settings_back(tmp_path):
    before = gc.get_threshold()
    with pytest.raises(SourceError):
        zl.ingest(tmp_path / "nothing", tmp_path / "repo")
    assert gc.get_threshold() == before
