"""A repository from rows in memory, with no file, reader or guess."""

from dataclasses import replace

import numpy as np
import pytest
import zarr

import zarrloader as zl
from tests.support import digests, everything, run, same_bits
from zarrloader.rows import Csr, as_rows
from zarrloader.storage import open_storage
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.writing.batches import IterableStream
from zarrloader.writing.commit import commit
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import choose_geometry
from zarrloader.writing.shards import write_shards
from zarrloader.writing.specs import FieldSpec, WriteSettings
from zarrloader.writing.stream import SeekableStream, Workload

ROWS = 700
RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.standard_normal((ROWS, 4, 5)).astype("f4"),
    "counts": (RNG.integers(1, 9, (ROWS, 200)) * (RNG.random((ROWS, 200)) < 0.04)).astype("i4"),
    "kind": np.array(["cat", "dog", None], object)[np.arange(ROWS) % 3],
    "name": np.array([f"row {i}" for i in range(ROWS)], object),
    "day": np.datetime64("2020-01-01") + np.arange(ROWS),
}
SPECS = [FieldSpec(name, values.shape[1:], values.dtype) for name, values in ARRAYS.items()]
SMALL = WriteSettings(chunk_bytes=1024, shard_bytes=8192)


def batches(size, start=0, stop=ROWS):
    for low in range(start, stop, size):
        yield {name: values[low : min(stop, low + size)] for name, values in ARRAYS.items()}


def write(place, stream, mode=Mode.CREATE, settings=SMALL):
    transaction = Transaction(open_storage(place), mode)
    geometry = choose_geometry(SPECS, stream, settings, transaction.base)
    with Executors() as executors, transaction:
        commit(transaction, write_shards(transaction, geometry, stream, executors))
    return zl.open(place)


def assert_holds(repo, rows):
    found = everything(repo)
    for name, values in ARRAYS.items():
        if values.dtype == object:
            assert found[name].tolist() == values[rows].tolist()
        else:
            same_bits(found[name], values[rows])
    assert repo.verify() == []


class HeldRows(SeekableStream):
    """``ARRAYS``, as a stream that promises ``rows`` of them."""

    rows, workload, shuffle_barriers = ROWS, Workload(), [500]

    def __init__(self, fields=(), start=0, stop=0):
        self.fields, self.range = fields, slice(start, stop)

    def slabs(self):
        yield {field.name: field.layout.adopt(as_rows(ARRAYS[field.name][self.range])) for field in self.fields}

    def portion(self, fields, start, stop, memory, scratch):
        return HeldRows(fields, start, stop)

    def samples(self, fields, count):
        return list(HeldRows(fields, 0, count).slabs())

    def fingerprint(self, start, stop):
        return "held"

    def seek_cost(self, row):
        return 0


def test_a_generator_of_unknown_length(place):
    repo = write(place, IterableStream(SPECS, batches(37)))
    assert_holds(repo, slice(None))
    assert [(field.layout, field.kind) for field in repo.fields.values()] == [
        ("dense", "number"),
        ("sparse", "number"),
        ("dense", "category"),
        ("dense", "text"),
        ("dense", "time"),
    ]
    order = [row for batch in repo.loader(return_rows=True) for row in batch["_row"].tolist()]
    assert sorted(order) == list(range(ROWS)) and repo.info()["shards"] > 20


def test_the_bytes_depend_on_the_rows_alone(tmp_path):
    def refilled(size):
        """A generator that reuses its arrays, and gives the counts as CSR."""
        buffers = {name: values[:size].copy() for name, values in ARRAYS.items()}
        for batch in batches(size):
            for name, values in batch.items():
                buffers[name][:] = values
            yield buffers | {"counts": Csr.from_dense(buffers["counts"])}

    streams = [
        IterableStream(SPECS, batches(1)),
        IterableStream(SPECS, batches(ROWS)),
        IterableStream(SPECS, refilled(7)),
    ]
    repos = [write(tmp_path / str(number), stream) for number, stream in enumerate([HeldRows(), *streams])]
    assert all(digests(repo) == digests(repos[0]) for repo in repos)
    same_bits(zarr.open_group(repos[-1].path, mode="r")["x"][:], ARRAYS["x"])


def test_a_seekable_stream_is_shuffled_between_its_barriers(tmp_path):
    repo = write(tmp_path / "repo", HeldRows(), settings=replace(SMALL, shuffle=True))
    origin = np.array([int(name.split()[1]) for name in everything(repo, "name")])
    assert sorted(origin[:500]) == list(range(500)) and origin[:500].tolist() != list(range(500))
    assert_holds(repo, origin)


def test_a_stream_that_ends_early_commits_nothing(tmp_path):
    stream = HeldRows()
    stream.rows = ROWS + 1
    with pytest.raises(RuntimeError, match="ended 1 rows early"):
        write(tmp_path / "repo", stream)
    assert not (tmp_path / "repo").exists()


def test_append_and_overwrite(tmp_path):
    write(tmp_path / "repo", IterableStream(SPECS, batches(50, 0, 333))).split({"train": 0.5, "test": 0.5})
    grown = write(tmp_path / "repo", IterableStream(SPECS, batches(50, 333)), Mode.APPEND)
    assert_holds(grown, slice(None))
    assert sum(grown.manifest().splits.values()) == ROWS
    assert_holds(write(tmp_path / "repo", IterableStream(SPECS, batches(9, 100, 200)), Mode.OVERWRITE), slice(100, 200))


@pytest.mark.parametrize("mode", [Mode.APPEND, Mode.OVERWRITE])
def test_a_generator_that_raises_leaves_the_old_state(tmp_path, mode):
    def failing():
        yield from batches(50)
        raise ZeroDivisionError

    before = digests(write(tmp_path / "repo", IterableStream(SPECS, batches(50, 0, 333))))
    files = open_storage(tmp_path).list().keys()
    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "repo", IterableStream(SPECS, failing()), mode)
    assert digests(zl.open(tmp_path / "repo")) == before and open_storage(tmp_path).list().keys() == files
    assert_holds(zl.open(tmp_path / "repo"), slice(333))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": ARRAYS["x"][:9].astype("f8")}, "In batch 78, a sample of x is 4 x 5 float64"),
        ({"day": ARRAYS["day"][:8]}, "Batch 78 has 9 rows of x and 8 of day"),
        ({"other": np.arange(9)}, "Batch 78 has the fields"),
    ],
)
def test_a_batch_that_does_not_fit_is_named(tmp_path, change, message):
    with pytest.raises(zl.ZarrloaderError, match=message):
        write(tmp_path / "repo", IterableStream(SPECS, [*batches(9), next(batches(9)) | change]))
    assert not (tmp_path / "repo").exists()


def test_no_rows_and_a_shuffle_of_unknown_length_are_refused(tmp_path):
    with pytest.raises(zl.ZarrloaderError, match="no rows"):
        write(tmp_path / "repo", IterableStream(SPECS, []))
    with pytest.raises(zl.ZarrloaderError, match="cannot be shuffled"):
        write(tmp_path / "repo", IterableStream(SPECS, batches(9)), settings=replace(SMALL, shuffle=True))


def test_writing_loads_no_reader():
    code = "import sys, zarrloader.writing.batches, zarrloader.writing.commit; print(*sys.modules)"
    assert not {"zarrloader.sources", "zarrloader.ingestion"} & set(run("-c", code).stdout.split())
