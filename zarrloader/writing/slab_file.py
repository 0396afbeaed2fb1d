"""``SlabFile``, a temporary file for slabs that must wait until they can be written."""

from __future__ import annotations

import pickle
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from zarrloader.arrays import Array, DType
from zarrloader.rows import Rows, Streamed
from zarrloader.storage.spill import Spill
from zarrloader.writing.pieces import decode_frame, encode_frame
from zarrloader.writing.stream import Slab

#: The offset and the size of some bytes in the file.
Record = tuple[int, int]


class _SavedRuns(NamedTuple):
    """Takes the place of a streamed row in a pickled slab, and says where its values are in the file."""

    shape: tuple[int, ...]
    dtype: DType
    is_ragged: bool
    records: list[Record]


class SlabFile:
    """Saves slabs and gives them back. Any thread may use it.

    Pickling is safe here: the slabs are arrays of numbers or of checked text, and the file has no name, so nobody else
    can write to it. The values of a streamed row are copied to the file run by run, and are later streamed from there.
    """

    def __init__(self, scratch: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._spill, self._lock = Spill(self._file, scratch), threading.Lock()

    def close(self) -> None:
        self._file.close()

    def put(self, about: Any, slab: Slab) -> Record:
        saved = {name: self._saved(rows) for name, rows in slab.items()}
        return self._write(pickle.dumps((about, saved), pickle.HIGHEST_PROTOCOL))

    def get(self, record: Record) -> tuple[Any, Slab]:
        about, saved = pickle.loads(self._read(record))
        return about, {name: self._restored(rows) for name, rows in saved.items()}

    def _saved(self, rows: Rows) -> Rows | _SavedRuns:
        if not isinstance(rows, Streamed):
            return rows
        return _SavedRuns(
            rows.shape, rows.dtype, rows.is_ragged, [self._write(encode_frame(run)) for run in rows.runs()]
        )

    def _restored(self, saved: Rows | _SavedRuns) -> Rows:
        if isinstance(saved, Rows):
            return saved

        def read() -> Iterator[Array]:
            return (decode_frame(self._read(record), saved.dtype, (), "of a large row") for record in saved.records)

        return Streamed(saved.shape, saved.dtype, read, saved.is_ragged)

    def _write(self, data: bytes) -> Record:
        with self._lock:
            return self._spill.put(data), len(data)

    def _read(self, record: Record) -> bytes:
        with self._lock:
            return self._spill.get(*record)
