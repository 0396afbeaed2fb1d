"""Texts that are very long or very many take other paths through a write, and must give the same store."""

import json
import tempfile

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import zarrloader as zl
from tests.support import digests, everything, run
from zarrloader.storage.spill import Spill
from zarrloader.text import natural_bytes, natural_key
from zarrloader.writing import text_sort, vocabulary

awkward_texts = st.lists(st.text("\0\1\2 /a0019é😀", max_size=9) | st.text(), unique=True)


@given(awkward_texts)
def test_natural_bytes_sort_like_natural_keys(texts):
    assert sorted(texts, key=natural_bytes) == sorted(texts, key=natural_key)


@given(awkward_texts, st.sampled_from(["", "a long start that all share " * 9]))
def test_texts_are_sorted_through_a_file(texts, start):
    texts = [start + text for text in texts]
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryFile() as file:
        patch.setattr(text_sort, "_COMPARED_BYTES", 1)
        spilled = text_sort.SpilledTexts(Spill(file, None))
        spilled.add(texts)
        assert sum(spilled.in_natural_order(), []) == sorted(texts, key=natural_key)


@pytest.mark.parametrize("dtype", [{}, {"name": "category"}], ids=str)
def test_vocabularies_are_the_same_from_memory_and_from_the_pieces(tmp_path, monkeypatch, dtype):
    rng = np.random.default_rng(0)
    for part in (1, 2):
        names = np.char.add("é", rng.integers(0, 9000 * part, 3000).astype("U"))
        np.savez(tmp_path / f"{part}.npz", x=np.ones(3000), name=names, label=rng.choice(names[:500], 3000))

    def ingest(target):
        zl.ingest(tmp_path / "1.npz", target, dtype=dtype)
        return zl.ingest(tmp_path / "2.npz", target, append=True)

    from_memory = ingest(tmp_path / "a")
    monkeypatch.setattr(vocabulary, "_MOST_UNIT_BYTES", 10)
    from_pieces = ingest(tmp_path / "b")
    assert digests(from_pieces) == digests(from_memory)
    assert everything(from_pieces, "name")[3000:].tolist() == names.tolist()


def save_documents(path, count):
    documents = [f"document {number} " + "é word " * (number % 4000) for number in range(count)]
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(count, dtype="f4")
        file["text"] = np.array(documents, h5py.string_dtype())
    return documents


def test_long_texts_get_short_chunks_and_the_data_id_of_long_ones(tmp_path):
    documents = save_documents(tmp_path / "a.h5", 2500)
    repo = zl.ingest(tmp_path / "a.h5", tmp_path / "repo")
    stored = zarr.open_group(repo.path, mode="r")["text"]
    assert stored.chunks == (64,) and stored[:].tolist() == everything(repo, "text").tolist() == documents
    assert repo.info()["id"] == "14ebc4677b37bf0fdc02177f13295945"  # as the first release gives


INGEST = """
import json, sys, zarrloader as zl, zarrloader.api, zarrloader.ingestion.job, h5py
def memory(key): return int(open("/proc/self/status").read().split(key + ":")[1].split()[0]) >> 10
before = memory("VmRSS")
try:
    zl.ingest(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3])).verify()
except zl.ZarrloaderError as error:
    print(error, file=sys.stderr)
print(memory("VmHWM") - before)
"""


@pytest.fixture(scope="module")
def long_texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "a.h5"
    save_documents(path, 16_000)  # 250 MB
    yield path
    path.unlink()


@pytest.mark.parametrize("shuffle", [False, True])
def test_long_texts_stay_within_memory(long_texts, tmp_path, shuffle):
    done = run("-c", INGEST, long_texts, tmp_path / "repo", json.dumps({"memory": "200MB", "shuffle": shuffle}))
    assert int(done.stdout) < 200 and len(zl.open(tmp_path / "repo")) == 16_000


def test_a_held_row_is_refused_from_a_sixth_of_the_memory_on_and_before_it_is_read(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (2, 200 << 20))
    # A choice with a step is never streamed.
    options = {"memory": "1199MB", "sample_axis": 0, "fields": {"x": "x[:, ::-1]"}}
    done = run("-c", INGEST, tmp_path / "a.npy", tmp_path / "repo", json.dumps(options))
    assert "more than a sixth of --memory" in done.stderr
    assert int(done.stdout) < 200  # the row's own size
    np.save(tmp_path / "b.npy", np.ones((2, 10 << 20), np.uint8))
    assert len(zl.ingest(tmp_path / "b.npy", tmp_path / "repo", memory="60MB", sample_axis=0)) == 2
