"""Describes Cell Ranger's text output: a Matrix Market file of genes by cells, with lists of the barcodes and genes.

The matrix is the source, and the two lists are its ``partners``.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, text_array
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import MOST_HEADER_BYTES, Access, Contents, Data, RowReader, Variable
from zarrloader.sources.sparse import MOST_LENGTH, canonical
from zarrloader.sources.transpose import Entries, rows_from_entries

#: The positions of the two lists in ``Source.partners``.
_BARCODES, _FEATURES = 0, 1
#: Counts get the type that they have in Cell Ranger's HDF5 files.
_VALUE_TYPES: dict[str, DType] = {
    "integer": np.dtype("int32"),
    "real": np.dtype("float64"),
    "double": np.dtype("float64"),
}
_MOST_LINE_BYTES = 1 << 20
#: The share of the memory budget that is parsed at a time. Sorting the entries takes several times the text's size.
_TEXT_SHARE = 1 / 16
_LEAST_STEP, _HEADER_STEP = 4 << 10, 64 << 10


class _MatrixMarketHeader(NamedTuple):
    shape: tuple[int, int]
    entries: int
    dtype: DType
    #: The byte at which the entries begin.
    start: int


def read_header(file: OpenSource) -> Contents:
    header = _read_matrix_header(file)
    barcodes, features = (_partner(file, number) for number in (_BARCODES, _FEATURES))
    if features.size > MOST_HEADER_BYTES:
        raise file.unread(
            f"its list of genes is larger than the limit of {MOST_HEADER_BYTES >> 20} MB. "
            f"Check that {features.source.url} is the right file"
        )
    genes = tuple(map(_gene_name, _lines(features)))
    cells = sum(1 for _ in _lines(barcodes))
    if header.shape not in ((len(genes), cells), (cells, len(genes))):
        raise file.unread(
            f"it is {header.shape[0]:,} x {header.shape[1]:,}, but {features.source.url} has {len(genes):,} lines and "
            f"{barcodes.source.url} has {cells:,}. Check that the three belong together, and have no line of titles"
        )
    cell_axis = 1 if header.shape == (len(genes), cells) else 0
    matrix = Variable(
        "matrix",
        _MatrixMarketData(header),
        role="main",
        field="x",
        axis=cell_axis,
        features=genes,
        feature_columns=_gene_columns,
    )
    names = Variable("barcodes", _Barcodes(cells), role="column", axis=0, identifier=True)
    return Contents("10x-mtx", [matrix, names])


def _partner(file: OpenSource, number: int) -> OpenSource:
    return file.cleanup.enter_context(closing(OpenSource(file.source.partners[number])))


def _whole_lines(file: OpenSource, start: int, step: int) -> Iterator[bytes]:
    """Yield a file's bytes from ``start`` on, in pieces of about ``step`` bytes that end where lines end."""
    rest = b""
    for at in range(start, file.size, step):
        lines, newline, rest = (rest + file.bytes(at, min(step, file.size - at))).rpartition(b"\n")
        if len(rest) > _MOST_LINE_BYTES:
            raise ValueError(f"a line is longer than the limit of {_MOST_LINE_BYTES:,} bytes")
        yield lines + newline
    yield rest


def _lines(file: OpenSource) -> Iterator[list[str]]:
    """Yield the tab-separated cells of each line that is not blank."""
    for piece in _whole_lines(file, 0, _HEADER_STEP):
        for line in piece.splitlines():
            if line.strip():
                yield line.decode("utf-8-sig", "backslashreplace").split("\t")


def _gene_name(cells: list[str]) -> str:
    """A gene's symbol, which follows its identifier. Some tools write only one of the two."""
    return cells[1] if len(cells) > 1 else cells[0]


def _gene_columns(file: OpenSource) -> dict[str, Array]:
    """Read the genes' other columns, under the names that scanpy gives them."""
    columns = list(zip(*_lines(_partner(file, _FEATURES))))
    places = {"gene_ids": 0, "feature_types": 2} if len(columns) > 1 else {}
    return {name: text_array(list(columns[place])) for name, place in places.items() if place < len(columns)}


def _read_matrix_header(file: OpenSource) -> _MatrixMarketHeader:
    """The header has a line with the kind of matrix, any comments, and a line with the shape and the entry count."""
    lines = (line for piece in _whole_lines(file, 0, _HEADER_STEP) for line in piece.splitlines(keepends=True))
    first = next(lines)
    words = first.decode("latin-1").lower().split()
    if len(words) != 5 or words[0] != "%%matrixmarket":
        raise file.damaged("it does not begin as a Matrix Market file does")
    _, _, form, values, symmetry = words
    if form != "coordinate" or values not in _VALUE_TYPES or symmetry != "general":
        raise file.unread(
            f"it is a Matrix Market file of the kind '{form} {values} {symmetry}', which Cell Ranger never writes. "
            "Load it with scipy.io.mmread, and save it with scipy.sparse.save_npz"
        )
    start = len(first)
    for line in lines:
        start += len(line)
        if line.strip() and not line.startswith(b"%"):
            rows, columns, entries = map(int, line.split())
            if not (0 <= rows <= MOST_LENGTH and 0 <= columns <= MOST_LENGTH and 0 <= entries <= file.size):
                break
            return _MatrixMarketHeader((rows, columns), entries, _VALUE_TYPES[values], start)
    raise file.damaged("its shape is missing or impossible")


class _MatrixMarketData(Data):
    def __init__(self, header: _MatrixMarketHeader) -> None:
        self.shape = header.shape
        self.dtype = header.dtype
        self.nonzeros = header.entries
        self._start = header.start

    def access(self, axis: int, remote: bool) -> Access:
        return Access.WHOLE  # entries may come in any order

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        build = partial(canonical, width=self.shape[1 - axis])
        return rows_from_entries(file, self._entries(file, axis), self.shape[axis], build)

    def _entries(self, file: OpenSource, axis: int) -> Iterator[Entries]:
        step = max(_LEAST_STEP, int(file.budget * _TEXT_SHARE))
        count = 0
        for piece in _whole_lines(file, self._start, step):
            parsed = self._parse(piece)
            places = parsed["place"].astype(np.int32) - 1
            if ((places < 0) | (places >= self.shape)).any():
                raise file.damaged(f"an entry lies outside its {self.shape[0]:,} rows or {self.shape[1]:,} columns")
            count += len(parsed)
            yield places[:, axis], places[:, 1 - axis], parsed["value"].astype(self.dtype)
        if count != self.nonzeros:
            raise file.damaged(f"it has {count:,} entries, and its header claims {self.nonzeros:,}")

    def _parse(self, piece: bytes) -> Array:
        record = np.dtype([("place", np.float64, 2), ("value", np.float64)])
        if not piece.strip():
            return np.zeros(0, record)
        parsed = np.loadtxt(io.BytesIO(piece), record, comments=None, ndmin=1, encoding="latin-1")
        # Integers are parsed as floats, because some versions of NumPy would cut off a fraction.
        whole = parsed["place"] if self.dtype.kind == "f" else parsed.view(np.float64)
        if not ((np.abs(whole) <= MOST_LENGTH) & (whole == np.rint(whole))).all():
            raise ValueError("an index or a count is not a 32-bit integer")
        return parsed


class _Barcodes(Data):
    """The cells' barcodes. An unfiltered matrix has millions, so they stay in their file until they are read."""

    def __init__(self, count: int) -> None:
        self.shape = (count,)
        self.dtype = TEXT

    def access(self, axis: int, remote: bool) -> Access:
        return Access.STREAM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        partner = _partner(file, _BARCODES)
        lines, at = _lines(partner), 0

        def read(start: int, stop: int) -> Array:
            nonlocal lines, at
            if start < at:
                lines, at = _lines(partner), 0
            barcodes = [cells[0] for cells in islice(lines, start - at, stop - at)]
            if len(barcodes) != stop - start:
                raise EOFError("its list of barcodes has become shorter")
            at = stop
            return text_array(barcodes)

        return read
