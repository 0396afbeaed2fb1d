"""Tells which lines between a delimited table's header and its footer are rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from zarrloader.arrays import Array
from zarrloader.tables.dialect import Dialect
from zarrloader.tables.pages import line_ends, outside_quotes

_BYTE_ORDER_MARK = "\ufeff".encode()


@dataclass(frozen=True)
class RowLines:
    """Every line is a row, except for blank lines, comments, and repeats of the header in files that were joined."""

    dialect: Dialect
    #: The number of columns.
    width: int
    #: The lines of the header, without their ends.
    header: tuple[bytes, ...]
    #: Whether a line of nothing but delimiters is a row of missing values, and not a spreadsheet's empty row.
    keeps_empty_rows: bool
    #: Whether a line that begins with # may be a comment.
    has_comments: bool
    #: Whether the first column holds text, so that a row may begin with # too.
    has_text_first: bool

    @property
    def padding(self) -> bytes:
        """The characters that an empty row may consist of."""
        return f"{self.dialect.delimiter} \t\r\n\x1a".encode()

    def ends(self, text: bytes, is_last: bool) -> Array:
        """The positions at which the lines of a text end. The last line of a file need not have a line end."""
        ends = line_ends(text, ord(self.dialect.terminator))
        if self.dialect.has_quotes:
            between = b" \t" if self.dialect.is_aligned else self.dialect.delimiter.encode()
            between += b" " * self.dialect.is_spaced
            ends = outside_quotes(text, ends, between, is_last)
        return np.append(ends, len(text)) if is_last and not (len(ends) and ends[-1] == len(text) - 1) else ends

    def choose(self, text: bytes, ends: Array) -> tuple[Array, bool]:
        """Return a mask of the lines that are rows, and whether any other line must be removed before Arrow parses
        them.
        """
        starts = np.append(0, ends[:-1] + 1)
        characters = np.frombuffer(text + b"\n" if ends[-1] == len(text) else text, np.uint8)
        stops = ends - ((ends > starts) & (characters[ends - 1] == ord("\r")))
        lengths, first, last = stops - starts, characters[starts], characters[stops - 1]
        is_row = np.ones(len(ends), bool) if self.width == 1 else lengths > 0

        # Find the few lines that might not be rows with array operations, and then examine only those in Python.
        is_padding = np.zeros(256, bool)
        is_padding[list(self.padding + b'"')] = True
        suspects = is_padding[first] & is_padding[last] & (lengths <= 4 * self.width + 200) & (self.width > 1)
        suspects &= is_padding[characters[np.minimum(starts + 1, stops)]]
        suspects |= (first == ord("#")) | (first == _BYTE_ORDER_MARK[0])
        for line in self.header:
            suspects |= (lengths == len(line)) & (first == line[0]) & (last == line[-1])
        has_other_lines = False
        for number in np.flatnonzero(suspects & is_row).tolist():
            if not self.is_row(line := text[starts[number] : stops[number]]):
                is_row[number] = False
                has_other_lines |= bool(line.strip(b"\r"))
        return is_row, has_other_lines

    def is_row(self, line: bytes) -> bool:
        if line.removeprefix(_BYTE_ORDER_MARK) in self.header:
            return False
        delimiter = self.dialect.delimiter.encode()
        if self.width > 1 and not line.replace(b'""', b"").strip(self.padding):
            return self.keeps_empty_rows and not self.dialect.is_aligned and line.count(delimiter) == self.width - 1
        if self.has_comments and line.startswith(b"#"):
            cells = next(self.dialect.lines(line.decode(errors="replace"))).cells
            return len(cells) == self.width and (self.has_text_first or not line.startswith(b"# "))
        return True

    def rows_only(self, text: bytes) -> bytes:
        """Remove the lines that are not rows from a text."""
        ends = self.ends(text, True)
        is_row, _ = self.choose(text, ends)
        edges = np.append(0, ends + 1)[np.flatnonzero(np.diff(is_row, prepend=False, append=False))].tolist()
        return b"".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2]))

    def numbers(self, text: bytes, ends: Array, first_line: int) -> Array:
        """The number that an editor shows for each line. A quoted cell may span several of the editor's lines."""
        return first_line + np.searchsorted(line_ends(text, ord(self.dialect.terminator)), np.append(0, ends[:-1] + 1))
