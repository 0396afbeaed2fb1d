"""A matrix with columns that its file lacks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zarrloader.casting import Cast
from zarrloader.rows import Csr
from zarrloader.sources.dense import shared_reader
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader, Samples

ABSENT = -1
_EXACT = Cast(advice=", which it needs to hold NaN. Ask for integers, and so zeros, with --dtype.")


class Widened(Data):
    """Samples by features, read along its first axis only.

    ``columns`` has each feature's place in ``inner``, whose samples run along ``axis``. An absent one is NaN or zero.
    """

    def __init__(self, inner: Data, axis: int, columns: Sequence[int], with_nan: bool) -> None:
        self._inner, self._axis, self._columns = inner, axis, columns
        self.with_nan = with_nan
        self.shape = (inner.shape[axis], len(columns))
        self.dtype = np.result_type(inner.dtype, np.float16 if inner.dtype.kind == "f" else np.float32)
        if not with_nan:
            self.dtype = inner.dtype
        self.nonzeros = inner.nonzeros

    @property
    def serial(self) -> bool:
        return self._inner.serial

    def share(self) -> float:
        return self._inner.share()

    def access(self, axis: int, remote: bool) -> Access:
        return self._inner.access(self._axis, remote)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_inner = shared_reader(file, self._inner, self._axis)
        columns = np.array(self._columns)
        present = np.flatnonzero(columns != ABSENT)
        taken, width = columns[present], len(columns)

        def read(start: int, stop: int) -> Samples:
            rows = read_inner(start, stop)
            if isinstance(rows, Csr):
                rows = rows.columns(taken)
                return Csr(rows.data, present[rows.indices].astype(np.int32), rows.indptr, width)
            assert isinstance(rows, np.ndarray)
            out = np.full((len(rows), width), np.nan if self.with_nan else 0, self.dtype)
            out[:, present] = _EXACT.apply(rows[:, taken], self.dtype, f"In {file.source.url}")
            return out

        return read
