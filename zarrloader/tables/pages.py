"""Cuts a text file into pages. A page is about 4 MB of whole lines, which can be read and parsed by itself."""

from __future__ import annotations

import codecs
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.sources.file import OpenSource
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.tables.text_encoding import encoding_notice, encoding_of, is_utf8, not_text

PAGE_BYTES = 4 << 20
_MOST_LINE_BYTES = 64 << 20
#: This much of a file's beginning is read to find its encoding, dialect and header.
_HEAD_BYTES = 64 << 10
_QUOTE, _LF, _CR = b'"\n\r'

#: Returns the positions at which the lines of a text end. Its second argument says whether the text ends the file.
FindEnds = Callable[[bytes, bool], Array]


class Page(NamedTuple):
    """A page's range of bytes in the file, and its range of rows in the table."""

    offset: int
    size: int
    first_row: int
    rows: int
    #: For delimited text: the number of the page's first line, and whether it has lines that are not rows, such as
    #: comments.
    first_line: int = 1
    has_other_lines: bool = False


def page_number(pages: list[Page], row: int) -> int:
    """The number of the page that holds a row."""
    return bisect_right(pages, row, key=lambda page: page.first_row) - 1


class StrayQuote(Exception):
    """A cell begins with a quote but does not end with one. The argument is the text around the quote."""


class TextEncoding(NamedTuple):
    """A file's encoding. It is "ascii" until another character has been met."""

    name: str = "ascii"
    #: The byte order mark, without which a later page of UTF-16 cannot be decoded.
    mark: bytes = b""

    @property
    def is_utf8(self) -> bool:
        return self.name == "ascii" or is_utf8(self.name)


class PageReader:
    """Goes through a file once, and gives its text as UTF-8.

    ``told`` is ``--encoding``. Offsets count the file's bytes.
    """

    def __init__(self, file: OpenSource, told: str | None) -> None:
        self._file, self._told = file, told
        self.notices: list[str] = []
        self.encoding = TextEncoding()
        head = file.bytes(0, min(file.size, _HEAD_BYTES))
        if told or not head.isascii():
            self._choose_encoding(head, 0)
        #: The offset at which the text begins, after any byte order mark.
        self.start = len(self.encoding.mark)
        if b"\0" in self._read(self.start, b"", 8)[0][:2]:
            raise file.unread(f"it {not_text(told or 'UTF-8', 'in its first line')}")

    def _choose_encoding(self, raw: bytes, offset: int) -> None:
        """Choose the encoding from ``raw``, the first bytes of the file that are not all ASCII, which lie at
        ``offset``.
        """
        sample = raw
        if offset + len(raw) < self._file.size:  # the last character may be cut
            stops = (stop for stop in range(len(raw) & ~3, 0, -4) if raw[stop - 2 : stop].isascii())
            sample = raw[: next(stops, len(raw))]
        name = encoding_of(sample, self._told)
        marks = (raw[:size] for size in (4, 3, 2) if raw[:size].decode(name, "replace") in ("", "\ufeff"))
        self.encoding = TextEncoding(name, b"" if offset else next(marks, b""))
        said = encoding_notice(self._file.source.url, sample.decode(name, "ignore"), name, self._told)
        self.notices += [said] if said else []

    def first_lines(self, least: int) -> bytes:
        """The beginning of the text, with at least ``least`` line ends if the file has so many.

        The last line may be cut.
        """
        size = _HEAD_BYTES
        while True:
            text, _ = self._read(self.start, b"", size)
            if max(text.count(_LF), text.count(_CR)) >= least or self.start + size >= self._file.size:
                return text
            if (size := 4 * size) > _MOST_LINE_BYTES:
                return text

    def pages(self, offset: int, find_ends: FindEnds) -> Iterator[tuple[int, bytes, Array]]:
        """Yield each page's offset in the file, its text, and the positions in that text at which its lines end."""
        rest = b""
        while offset < self._file.size:
            stop_if_abandoned()
            size = max(PAGE_BYTES, 2 * len(rest))
            # The last page is never short, so that it holds all of a footer.
            text, raw = self._read(offset, rest, size if self._file.size - offset > 1.25 * size else 2 * size)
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
        """The number of bytes that some UTF-8 text has in the file's own encoding."""
        name = self.encoding.name
        return len(text) if self.encoding.is_utf8 else len(text.decode().encode(name)) - len("".encode(name))

    def _read(self, offset: int, known: bytes, size: int) -> tuple[bytes, bytes]:
        """Read ``size`` bytes from ``offset``, and return them both as UTF-8 and as the file has them.

        ``known`` has the first of these bytes, which are not read again, because going back in a compressed file is
        slow.
        """
        stop = min(self._file.size, offset + size)
        if known and self._file.path:
            known = b""
        raw = known + self._file.bytes(offset + len(known), stop - offset - len(known))
        if self.encoding.is_utf8 and raw.isascii():
            return raw, raw
        if self.encoding == TextEncoding():
            self._choose_encoding(raw, offset)
        name, mark = self.encoding
        try:
            text = codecs.getincrementaldecoder(name)().decode(mark + raw, final=stop == self._file.size)
        except UnicodeError as error:
            where = f"at byte {offset - len(mark) + getattr(error, 'start', 0):,}"
            raise self._file.unread(f"it {not_text(name, where)}") from None
        return raw if self.encoding.is_utf8 else text.removeprefix("\ufeff" if mark else "").encode(), raw


def read_page(file: OpenSource, page: Page, encoding: TextEncoding) -> bytes:
    """Read a page's text as UTF-8."""
    raw = file.bytes(page.offset, page.size)
    if encoding.is_utf8:
        return raw
    return (encoding.mark + raw).decode(encoding.name).removeprefix("\ufeff" if encoding.mark else "").encode()


def line_ends(text: bytes, terminator: int) -> Array:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == terminator)


def outside_quotes(text: bytes, places: Array, delimiters: bytes, is_last: bool) -> Array:
    """Keep those of ``places`` that do not lie inside a quoted cell. The text must begin at the start of a line."""
    if _QUOTE not in text:
        return places
    characters = np.frombuffer(text + b"\n", np.uint8)  # index -1 is then a line end too
    quotes = np.flatnonzero(characters == _QUOTE)
    borders = np.zeros(256, bool)
    borders[[*delimiters, _LF, _CR, _QUOTE]] = True
    if not borders[characters[quotes[::2] - 1]].all():
        quotes = _without_inner_quotes(text, quotes, delimiters)
    stray = quotes[1::2][~borders[characters[quotes[1::2] + 1]]]
    if len(stray) or (is_last and len(quotes) % 2):
        at = int(stray[0] if len(stray) else quotes[-1])
        raise StrayQuote(text[max(0, at - 30) : at + 30].decode(errors="replace"))
    return places[np.searchsorted(quotes, places) % 2 == 0]


def _without_inner_quotes(text: bytes, quotes: Array, delimiters: bytes) -> Array:
    """Drop the quotes in cells that do not begin with one, as in ``5" nail``. They are ordinary characters."""
    kept: list[int] = []
    for at in quotes.tolist():
        is_open = len(kept) % 2 == 1
        if is_open or at == 0 or text[at - 1] in (*delimiters, _LF, _CR) or kept[-1:] == [at - 1]:
            kept.append(at)
    return np.array(kept, np.int64)
