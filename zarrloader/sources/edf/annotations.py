"""Reads the annotations of EDF+ and BDF+ files: timed texts, which are stored as signals of their own.

edfio's parser is not used, because it silently drops a text with a line break, and fails on a text in Latin-1.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from zarrloader.arrays import TEXT, text_array
from zarrloader.sources.edf.records import EdfRecords
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Data, RowReader

_MOST_ANNOTATIONS = 1_000_000
_SECONDS = rb"[0-9]{1,20}(?:[.,][0-9]{0,40})?(?:[eE][+-]?[0-9]{1,2})?"
_ANNOTATION = re.compile(rb"([+-]%b)(?:\x15(%b)?)?\x14(.*)" % (_SECONDS, _SECONDS), re.DOTALL)


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, or else Latin-1. The standard does not allow Latin-1, but writers use it."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


class _TimedTexts(NamedTuple):
    """A time and the texts that belong to it. The first one in each data record says when the record begins."""

    onset: float
    duration: float | None
    texts: list[str]


class EdfAnnotations(Data):
    """All of a file's annotations as one JSON text, with each one's onset, duration and text.

    Onsets are in seconds from the first sample.
    """

    def __init__(self, records: EdfRecords, signals: tuple[int, ...]) -> None:
        """``signals`` has the numbers of the signals that hold annotations."""
        self.shape, self.dtype = (), TEXT
        self.records, self.signals = records, signals

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: text_array([self._as_json(file)])

    def start_of(self, file: OpenSource, record: int) -> float:
        """The time at which a data record begins, in seconds after the start time in the header."""
        for timed in self._timed_texts(file, record, record + 1):
            return timed.onset
        raise file.damaged(f"its data record {record:,} does not say when it begins")

    def _as_json(self, file: OpenSource) -> str:
        found, start = [], None
        for onset, duration, texts in self._timed_texts(file, 0, self.records.count if self.signals else 0):
            if start is None:
                start = 0.0 if texts[0] else onset
            found += [{"onset": round(onset - start, 9), "duration": duration, "text": text} for text in texts if text]
            if len(found) > _MOST_ANNOTATIONS:
                raise file.unread(
                    f"it has more than the limit of {_MOST_ANNOTATIONS:,} annotations. Cut it into shorter recordings"
                )
        return json.dumps(sorted(found, key=lambda annotation: annotation["onset"]), ensure_ascii=False)

    def _timed_texts(self, file: OpenSource, start: int, stop: int) -> Iterator[_TimedTexts]:
        lengths, width = self.records.lengths, self.records.sample_bytes
        places = [(sum(lengths[:signal]) * width, lengths[signal] * width) for signal in self.signals]
        for low, high in self.records.blocks(start, stop):
            block = self.records.read(file, low, high)
            for record in range(0, len(block), self.records.record_bytes):
                for offset, size in places:
                    written = block[record + offset : record + offset + size].rstrip(b"\0 ")
                    yield from (_parse(file, each) for each in written.split(b"\0") if each)


def _parse(file: OpenSource, raw: bytes) -> _TimedTexts:
    found = _ANNOTATION.fullmatch(raw)
    if found is None:
        raise file.damaged(f"it has an annotation that does not begin with its time: {raw[:40]!r}")
    onset, duration = (number and number.replace(b",", b".") for number in found.group(1, 2))
    return _TimedTexts(float(onset), float(duration) if duration else None, decode_text(found[3]).split("\x14"))
