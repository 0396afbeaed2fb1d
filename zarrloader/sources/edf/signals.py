"""Describes the channels of an EDF or BDF file, and reads several channels as one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array, DType
from zarrloader.sources.edf.records import EdfRecords
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader


class EdfChannel(NamedTuple):
    #: The channel's position among all the signals of its file, including those that hold annotations.
    number: int
    units: str
    rate: float
    #: Whether the header gives the ranges that turn the stored integers into physical values.
    is_calibrated: bool
    #: Whether float32 is precise enough for the physical values.
    fits_float32: bool


class EdfSignals(Data):
    """An array of time by channels, for channels that have the same rate.

    With a float ``dtype`` it holds physical values, and with an integer ``dtype`` the stored integers.
    """

    def __init__(self, records: EdfRecords, numbers: Sequence[int], factors: Sequence[float], dtype: DType) -> None:
        """Each channel is multiplied by its entry in ``factors``, which converts its units to the wanted ones."""
        self._records, self._numbers, self._factors = records, numbers, factors
        self._per_record = records.lengths[numbers[0]]
        self.shape, self.dtype = (records.count * self._per_record, len(numbers)), dtype

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE if axis else Access.RANDOM

    def stored_fraction(self) -> float:
        return self._records.sample_bytes / self.dtype.itemsize

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        assert axis == 0
        records, per_record = self._records, self._per_record
        header = file.bytes(0, records.header_bytes)

        def read(start: int, stop: int) -> Array:
            low, high = next(records.blocks(start // per_record, -(-stop // per_record)))
            signals = records.decoded(header, records.read(file, low, high))
            values = np.empty((self.shape[1], (high - low) * per_record), self.dtype)
            for row, number, factor in zip(values, self._numbers, self._factors):
                row[:] = signals[number].data * factor if self.dtype.kind == "f" else signals[number].digital
            return np.ascontiguousarray(values.T[start - low * per_record : stop - low * per_record])

        return read
