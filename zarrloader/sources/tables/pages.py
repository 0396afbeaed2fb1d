"""A text file cut into pages of whole lines, each of which can be read by itself."""

from __future__ import annotations

import codecs
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.sources.file import OpenSource
from zarrloader.sources.tables.decoding import ADVICE, MOST_NUL_SHARE, assume_encoding, encoding_notice, is_utf8
from zarrloader.storage.parallel import stop_if_abandoned

PAGE_BYTES = 4 << 20
_MOST_LINE_BYTES = 64 << 20
#: What an encoding is told from. It is a multiple of every encoding's unit.
_TELLING_BYTES = 64 << 10
#: UTF-32's come first, because one of them begins as UTF-16's does.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_QUOTE, _LF, _CR = b'"\n\r'

#: Where the lines of some text end. It is told whether the file ends there too.
FindEnds = Callable[[bytes, bool], Array]


class Page(NamedTuple):
    offset: int
    size: int
    first_row: int
    rows: int


def page_number(pages: list[Page], row: int) -> int:
    """Of the page that holds a row."""
    return bisect_right(pages, row, key=lambda page: page.first_row) - 1


class StrayQuote(Exception):
    """A cell begins with a quote, and does not end with one."""


class Pager:
    """Goes through a file once, and gives its text as UTF-8. Offsets are those of the file."""

    def __init__(self, file: OpenSource, told: str | None) -> None:
        self._file, self._told = file, told
        head = file.bytes(0, min(file.size, _TELLING_BYTES))
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        #: Where the text begins.
        self.start = len(mark)
        #: None while there has been nothing but ASCII.
        self.encoding = _MARKS.get(mark) or told
        self.notices: list[str] = []
        self._is_announced = False
        if self.encoding and codecs.lookup(self.encoding).name in ("utf-16", "utf-32"):
            self.encoding += "-le"
        if not self.encoding and head.count(0) > MOST_NUL_SHARE * len(head):
            raise self._not_text()

    def first_lines(self, least: int) -> bytes:
        """The beginning of the text, with at least so many line ends if there are. Its last line may be cut."""
        size = _TELLING_BYTES
        while True:
            text, _ = self._read(self.start, b"", size)
            if max(text.count(_LF), text.count(_CR)) >= least or self.start + size >= self._file.size:
                return text
            if (size := 4 * size) > _MOST_LINE_BYTES:
                return text

    def pages(self, offset: int, find_ends: FindEnds) -> Iterator[tuple[int, bytes, Array]]:
        """Each page's offset, its text, and where its lines end in that."""
        rest = b""
        while offset < self._file.size:
            stop_if_abandoned()
            text, raw = self._read(offset, rest, max(PAGE_BYTES, 2 * len(rest)))
            is_last = offset + len(raw) == self._file.size
            ends = find_ends(text, is_last)
            if is_last:
                yield offset, text, ends if len(ends) and ends[-1] == len(text) - 1 else np.append(ends, len(text))
                return
            page = text[: ends[-1] + 1] if len(ends) else b""
            size = self.size_in_file(page)
            if len(rest := raw[size:]) > _MOST_LINE_BYTES:
                raise self._file.damaged(
                    f"a line after byte {offset + size:,} is past the limit of {_MOST_LINE_BYTES >> 20} MB, "
                    "or has a quote that is never closed"
                )
            if page:
                yield offset, page, ends
            offset += size

    def size_in_file(self, text: bytes) -> int:
        if self.encoding is None or is_utf8(self.encoding):
            return len(text)
        return len(text.decode().encode(self.encoding))

    def _read(self, offset: int, known: bytes, size: int) -> tuple[bytes, bytes]:
        """As UTF-8, and as in the file. A packed file is slow to step back in, so what is ``known`` is not read."""
        stop = min(self._file.size, offset + size)
        if known and self._file.path:
            known = b""
        raw = known + self._file.bytes(offset + len(known), stop - offset - len(known))
        if raw.isascii() and (self.encoding is None or is_utf8(self.encoding)):
            return raw, raw
        self.encoding = self.encoding or self._assumed(raw)
        try:
            text = codecs.getincrementaldecoder(self.encoding)().decode(raw, final=stop == self._file.size)
        except UnicodeError as error:
            where = f"byte {offset + getattr(error, 'start', 0):,}"
            raise self._file.unread(f"it is not {self.encoding} text at {where}. Name its encoding, {ADVICE}") from None
        if not self._is_announced:
            self._is_announced = True
            said = encoding_notice(self._file.source.url, text, self.encoding, bool(self._told or self.start))
            self.notices += [said] if said else []
        return raw if is_utf8(self.encoding) else text.encode(), raw

    def _assumed(self, raw: bytes) -> str:
        """From the first lines that are more than ASCII."""
        first = int(np.argmax(np.frombuffer(raw, np.uint8) > 127))
        telling = raw[first : first + _TELLING_BYTES]
        if len(telling) == _TELLING_BYTES or len(raw) < self._file.size:
            telling = telling.rstrip(bytes(range(128, 256))) or telling  # its last character may be cut
        if (encoding := assume_encoding(b" " + telling)[1]) is None:
            raise self._not_text()
        return encoding

    def _not_text(self) -> Exception:
        return self._file.unread(f"it is not text in UTF-8 or Windows-1252. Name its encoding, {ADVICE}")


def read_page(file: OpenSource, page: Page, encoding: str | None) -> bytes:
    raw = file.bytes(page.offset, page.size)
    return raw if encoding is None or is_utf8(encoding) else raw.decode(encoding).encode()


def line_ends(text: bytes, terminator: int) -> Array:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == terminator)


def outside_quotes(text: bytes, places: Array, delimiter: int, is_last: bool) -> Array:
    """Those of some places that lie in no quoted cell. The text begins with a line."""
    if _QUOTE not in text:
        return places
    characters = np.frombuffer(text + b"\n", np.uint8)  # also what comes before the first
    quotes = np.flatnonzero(characters == _QUOTE)
    borders = np.zeros(256, bool)
    borders[[delimiter, _LF, _CR, _QUOTE]] = True
    if not borders[characters[quotes[::2] - 1]].all():
        quotes = _without_inner_quotes(text, quotes, delimiter)
    stray = quotes[1::2][~borders[characters[quotes[1::2] + 1]]]
    if len(stray) or (is_last and len(quotes) % 2):
        at = int(stray[0] if len(stray) else quotes[-1])
        raise StrayQuote(text[max(0, at - 30) : at + 30].decode(errors="replace"))
    return places[np.searchsorted(quotes, places) % 2 == 0]


def _without_inner_quotes(text: bytes, quotes: Array, delimiter: int) -> Array:
    """In a cell that does not begin with one, as in 5" nail, a quote is a character like any other."""
    kept: list[int] = []
    for at in quotes.tolist():
        is_open = len(kept) % 2 == 1
        if is_open or at == 0 or text[at - 1] in (delimiter, _LF, _CR) or kept[-1:] == [at - 1]:
            kept.append(at)
    return np.array(kept, np.int64)
