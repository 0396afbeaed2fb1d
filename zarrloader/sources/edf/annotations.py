"""The annotations of EDF+ and BDF+.

edfio's parser is not used, since it drops a text with a line break in silence, and fails on one in Latin-1.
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
    """The standard asks for ASCII in headers and UTF-8 in annotations. Writers also use Latin-1 for both."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


class _TimedTexts(NamedTuple):
    """A time with its texts. The first of each record tells when that record begins."""

    onset: float
    duration: float | None
    texts: list[str]


class EdfAnnotations(Data):
    """One text of JSON, which lists each annotation's onset from the first sample, its duration and its text."""

    def __init__(self, records: EdfRecords, signals: tuple[int, ...]) -> None:
        """``signals`` are the numbers of those that hold annotations."""
        self.shape, self.dtype = (), TEXT
        self.records, self.signals = records, signals

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: text_array([self._as_json(file)])

    def start_of(self, file: OpenSource, record: int) -> float:
        """In seconds after the time in the header."""
        for stamp in self._stamps(file, record, record + 1):
            return stamp.onset
        raise file.damaged(f"its data record {record:,} does not say when it begins")

    def _as_json(self, file: OpenSource) -> str:
        found, start = [], None
        for onset, duration, texts in self._stamps(file, 0, self.records.count if self.signals else 0):
            if start is None:
                start = 0.0 if texts[0] else onset
            found += [{"onset": round(onset - start, 9), "duration": duration, "text": text} for text in texts if text]
            if len(found) > _MOST_ANNOTATIONS:
                raise file.unread(f"it has more than the limit of {_MOST_ANNOTATIONS:,} annotations. Cut it")
        return json.dumps(sorted(found, key=lambda annotation: annotation["onset"]), ensure_ascii=False)

    def _stamps(self, file: OpenSource, start: int, stop: int) -> Iterator[_TimedTexts]:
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
