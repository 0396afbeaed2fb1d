"""Finds the data records of an EDF or BDF file, and has edfio decode some of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zarrloader.arrays import spans
from zarrloader.errors import needs_extra
from zarrloader.sources.file import OpenSource

#: The header has this many bytes about the file, and as many again for each signal.
HEADER_BYTES = 256
#: The positions of the entries in the part about the file.
HEADER_SIZE, KIND, RECORD_COUNT = slice(184, 192), slice(192, 236), slice(236, 244)
RECORD_SECONDS, SIGNAL_COUNT = slice(244, 252), slice(252, 256)
#: The width in bytes of each entry about a signal. The header has the labels of all signals, then all their
#: transducers, and so on.
_WIDTHS = {"label": 16, "transducer": 80, "units": 8, "physical": 16, "digital": 16, "filter": 80, "samples": 8}
_BLOCK_BYTES = 2 << 20


def place_of(entry: str, signals: int) -> slice:
    """The range of the header that holds one entry, such as "label", for all of so many signals."""
    widths = list(_WIDTHS.values())
    start = HEADER_BYTES + signals * sum(widths[: list(_WIDTHS).index(entry)])
    return slice(start, start + signals * _WIDTHS[entry])


@dataclass(frozen=True, slots=True)
class EdfRecords:
    """The layout of a file's data records: there are ``count`` of them, and each lasts ``seconds``."""

    count: int
    seconds: float
    #: How many samples each signal has in one record.
    lengths: tuple[int, ...]
    is_bdf: bool

    @property
    def sample_bytes(self) -> int:
        return 3 if self.is_bdf else 2

    @property
    def record_bytes(self) -> int:
        return sum(self.lengths) * self.sample_bytes

    @property
    def header_bytes(self) -> int:
        return HEADER_BYTES * (1 + len(self.lengths))

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Divide a range of records into ranges that are small enough to decode at once."""
        return spans(start, stop, max(1, _BLOCK_BYTES // self.record_bytes))

    def read(self, file: OpenSource, start: int, stop: int) -> bytes:
        return file.bytes(self.header_bytes + start * self.record_bytes, (stop - start) * self.record_bytes)

    def decoded(self, header: bytes, records: bytes) -> Any:
        """Decode some records into edfio's signals.

        edfio would load all of a BDF file or a remote file, so it is given a small file of just these records.
        """
        with needs_extra("edf"):
            import edfio

        # Some writers use zero bytes and decimal commas. edfio would then take the signal as uncalibrated.
        mended = bytearray(header.replace(b"\0", b" "))
        for numbers in (RECORD_SECONDS, place_of("physical", len(self.lengths))):
            mended[numbers] = mended[numbers].replace(b",", b".")
        mended[RECORD_COUNT] = b"%-8d" % (len(records) // self.record_bytes)
        # Without labels, edfio lists the signals of annotations too, so that all keep their numbers.
        labels = place_of("label", len(self.lengths))
        mended[labels] = b" " * len(mended[labels])
        read = edfio.read_bdf if self.is_bdf else edfio.read_edf
        return read(bytes(mended) + records, header_encoding="latin-1").signals
