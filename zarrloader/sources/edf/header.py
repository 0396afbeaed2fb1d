"""Reads and checks the header of an EDF or BDF file. What it says about the patient and the date is not kept."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from zarrloader.sources.edf.annotations import EdfAnnotations, decode_text
from zarrloader.sources.edf.records import (
    HEADER_BYTES,
    HEADER_SIZE,
    KIND,
    RECORD_COUNT,
    RECORD_SECONDS,
    SIGNAL_COUNT,
    EdfRecords,
    place_of,
)
from zarrloader.sources.edf.signals import EdfChannel, EdfSignals
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Contents, Format, Variable
from zarrloader.text import printable

#: The value of ``Contents.format`` for both EDF and BDF.
EDF = "edf"
ANNOTATIONS = "annotations"
_EDF_START, _BDF_START = b"0       ", b"\xffBIOSEMI"
_ANNOTATION_LABELS = ("EDF Annotations", "BDF Annotations")
_UNKNOWN_COUNT = -1
_MOST_RECORD_BYTES = 256 << 20
#: A step is the physical value of one digital unit. float32 rounds a value of up to this many steps by at most a 128th
#: of a step.
_MOST_STEPS_IN_FLOAT32 = 2**17
_FLOAT32_RANGE = 1e-20, 1e20


class Recording(EdfAnnotations):
    """The data of a file's only variable: its annotations, together with the list of its channels.

    ``ingestion.recordings`` makes variables of the channels later, once it knows which channels all the files have.
    """

    def __init__(self, records: EdfRecords, signals: tuple[int, ...], channels: Mapping[str, EdfChannel]) -> None:
        super().__init__(records, signals)
        self.channels = channels


def recording_of(contents: Contents) -> Recording:
    recording = contents.variables[0].data
    assert isinstance(recording, Recording)
    return recording


def with_each_channel(contents: Contents) -> list[Variable]:
    """A file's variables, with one more for each channel of a recording. ``inspect`` lists these for ``--field``."""
    if contents.format != EDF:
        return contents.variables
    recording, floats = recording_of(contents), np.dtype(np.float64)
    signals = (EdfSignals(recording.records, [channel.number], [1], floats) for channel in recording.channels.values())
    return [*map(Variable, recording.channels, signals), *contents.variables]


def _recognises(head: bytes) -> bool:
    """A text table may begin with the same zero and spaces as EDF, but it has line breaks, which a header lacks."""
    return head.startswith(_BDF_START) or (head.startswith(_EDF_START) and b"\n" not in head[:HEADER_BYTES])


def _read_header(file: OpenSource) -> Contents:
    header = _whole_header(file)
    records = _find_records(file, header)
    labels = [_text(label) for label in _entries(header, "label")]
    ordinary = {number: label for number, label in enumerate(labels) if label not in _ANNOTATION_LABELS}
    if ordinary and not 1e-9 < records.seconds < math.inf:
        raise file.damaged(f"its header says that a data record lasts {records.seconds:g} seconds")
    signals = records.decoded(header, b"") if ordinary else ()
    channels = tuple(zip(_names(list(ordinary.values())), (_channel(number, signals[number]) for number in ordinary)))
    others = tuple(number for number in range(len(labels)) if number not in ordinary)
    recording = Recording(records, others, _shared(channels))
    if ordinary and header[KIND][3:5] == b"+D":
        _refuse_gaps(file, recording)
    return Contents(EDF, [Variable(ANNOTATIONS, recording, "column", identifier=True)])


def _whole_header(file: OpenSource) -> bytes:
    """Read the header. The number of signals has four digits, so a header has at most 2.6 MB."""
    first = file.bytes(0, HEADER_BYTES)
    signals, size = _integer(file, first[SIGNAL_COUNT], "signals"), _integer(file, first[HEADER_SIZE], "header bytes")
    if signals < 1 or size != HEADER_BYTES * (1 + signals):
        raise file.damaged(f"its header claims {size:,} bytes for {signals:,} signals, which do not fit together")
    return file.bytes(0, size)


def _find_records(file: OpenSource, header: bytes) -> EdfRecords:
    """Work out the size and the number of the data records, and check them against the file's size."""
    lengths = tuple(_integer(file, entry, "samples in a data record") for entry in _entries(header, "samples"))
    if min(lengths) < 1:
        raise file.damaged(f"its header gives a signal {min(lengths):,} samples in a data record")
    claimed = _integer(file, header[RECORD_COUNT], "data records")
    seconds = float(_text(header[RECORD_SECONDS]).replace(",", "."))
    records = EdfRecords(claimed, seconds, lengths, header.startswith(_BDF_START))
    if records.record_bytes > _MOST_RECORD_BYTES:
        raise file.unread(
            f"a data record is larger than the limit of {_MOST_RECORD_BYTES >> 20} MB. Save it with shorter records"
        )
    count, left_over = divmod(file.size - len(header), records.record_bytes)
    if not count:
        raise file.damaged("it has no whole data record")
    # A recorder writes the count last, so it is unknown in a file that was not closed.
    if left_over or claimed not in (count, _UNKNOWN_COUNT):
        kind = "bdf" if records.is_bdf else "edf"
        raise file.damaged(
            f"it is truncated, or its header is wrong: it holds {count:,} data records"
            f"{' and part of another' if left_over else ''}, and its header counts {claimed:,}. Copy it again, or "
            f"keep the whole records with edfio.read_{kind}(path).write(new_path)"
        )
    return replace(records, count=count)


def _entries(header: bytes, entry: str) -> list[bytes]:
    """The raw bytes of one entry of the header, such as "label", for each signal."""
    signals = len(header) // HEADER_BYTES - 1
    joined = header[place_of(entry, signals)]
    width = len(joined) // signals
    return [joined[start : start + width] for start in range(0, len(joined), width)]


def _text(raw: bytes) -> str:
    return printable(decode_text(raw.replace(b"\0", b" ")).strip())


def _integer(file: OpenSource, raw: bytes, counted: str) -> int:
    try:
        return int(_text(raw))
    except ValueError:
        raise file.damaged(f"its header has {_text(raw)!r} for the number of {counted}") from None


def _names(labels: list[str]) -> list[str]:
    """Turn labels into distinct names that ``--field`` can list. A repeated label gets a number, as in T8-P8#2."""
    names: dict[str, None] = {}
    seen: Counter[str] = Counter()
    for label in labels:
        name = label = label.replace(",", ";").replace("::", ":") or "-"
        while name in names:
            seen[label] += 1
            name = f"{label}#{seen[label] + 1}"
        names[name] = None
    return list(names)


def _channel(number: int, signal: Any) -> EdfChannel:
    units = _text(signal.physical_dimension.encode("latin-1"))
    rate = float(f"{signal.sampling_frequency:.12g}")  # 77 samples in 0.7 s are 110 Hz, and not 110.00000000000001
    try:
        (low, high), (digital_low, digital_high) = signal.physical_range, signal.digital_range
        step = abs((high - low) / (digital_high - digital_low))
    except (ValueError, ZeroDivisionError):
        return EdfChannel(number, units, rate, False, False)
    largest, (finest, coarsest) = max(abs(low), abs(high)), _FLOAT32_RANGE
    fits_float32 = largest <= step * _MOST_STEPS_IN_FLOAT32 and finest < step < coarsest
    return EdfChannel(number, units, rate, 0 < step < math.inf, fits_float32)


@lru_cache(maxsize=256)
def _shared(channels: tuple[tuple[str, EdfChannel], ...]) -> dict[str, EdfChannel]:
    """Return one dict for all files with equal channels, because there may be thousands of such files."""
    return dict(channels)


def _refuse_gaps(file: OpenSource, recording: Recording) -> None:
    """Refuse a recording with pauses.

    Records are in order and never overlap, so the first and the last show any gap.
    """
    records = recording.records
    first = recording.start_of(file, 0)
    lacking = recording.start_of(file, records.count - 1) - first - (records.count - 1) * records.seconds
    if abs(lacking) > 0.5 / max(channel.rate for channel in recording.channels.values()):
        raise file.unread(
            f"it is discontinuous (EDF+D), with gaps of {lacking:g} s in all, so its samples and its times would not "
            "agree. Save each continuous part as a file of its own"
        )


FORMAT = Format("EDF", (".edf", ".bdf"), _recognises, _read_header)
