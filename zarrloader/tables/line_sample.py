"""Some lines of a delimited table, and what their cells look like."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zarrloader.arrays import Array
from zarrloader.tables import cells
from zarrloader.tables.cells import CellTraits, PossibleTypes
from zarrloader.tables.dialect import TextLine

#: The kinds of cell. What often stands for a missing value counts as empty.
EMPTY, WORD, NUMBER, TIME, FLAG = range(5)
#: Numbers that instruments and archives write for a missing reading.
_SENTINELS = [-200, -99, -999, -9999, -99999, -99.9, -99.99, -999.9, -999.99, -9999.9, 999, 9999, 99999, 999.9, 9999.9]
_LONGEST_CELL = 1000
_PICTURE_SIZES = {channels * side**2 for channels in (1, 3) for side in (16, 20, 28, 32, 48, 64, 96)}
_MOST_CLASSES = 100


class LineSample:
    """Every array is lines x columns. Lines are padded or cut to ``width``."""

    def __init__(self, lines: Sequence[TextLine], width: int, missing: Collection[str]) -> None:
        self.lines, self.width = lines, width
        padding = [""] * width
        texts = [cell[:_LONGEST_CELL] for line in lines for cell in (line.cells + padding)[:width]]
        strings = cells.null_where_missing(pa.array(texts, pa.string()), missing)
        found = cells.classify([strings])
        fits, seen = (each.reshape(-1, width) for each in found)
        is_number = (fits & (PossibleTypes.POINT | PossibleTypes.COMMA) != 0) | (seen & CellTraits.PADDED != 0)
        is_empty = (seen & CellTraits.VALUE == 0) | ((fits == 0) & (seen & (CellTraits.WORD | CellTraits.PADDED) == 0))
        self.kinds = np.select(
            [is_empty, is_number, fits & PossibleTypes.FLAG != 0, fits != 0], [EMPTY, NUMBER, FLAG, TIME], WORD
        )
        self.is_integer = (self.kinds == NUMBER) & (seen & CellTraits.FRACTION == 0)
        #: NaN where a cell is none. Thousands are not understood.
        self.numbers = cells.as_floats(pc.replace_substring(strings, ",", ".")).reshape(-1, width)

    def below(self, count: int) -> LineSample:
        """Without its first lines, which saves classifying the others again."""
        rest = copy.copy(self)
        rest.lines, rest.kinds = self.lines[count:], self.kinds[count:]
        rest.is_integer, rest.numbers = self.is_integer[count:], self.numbers[count:]
        return rest

    def column_kinds(self, first: int) -> Array:
        """The kind that most cells of each column have, from a line on. Numbers, times and flags win a tie."""
        order = np.array([NUMBER, TIME, FLAG, WORD])
        counts = np.array([(self.kinds[first:] == kind).sum(axis=0) for kind in order])
        return np.where(counts.any(axis=0), order[counts.argmax(axis=0)], EMPTY)

    def sentinels(self) -> dict[int, str]:
        """By column, a number that recurs far outside all others, and probably stands for a missing value."""
        found = {}
        is_suspect = np.isin(self.numbers, _SENTINELS)
        for column in np.flatnonzero(is_suspect.sum(axis=0) > 1).tolist():
            values = self.numbers[:, column]
            suspect = values[is_suspect[:, column]][0]
            others = values[np.isfinite(values) & (values != suspect)]
            if len(others) and max(others.min() - suspect, suspect - others.max()) > np.ptp(others) / 2:
                found[column] = f"{suspect:g}"
        return found

    def class_columns(self) -> list[int]:
        """The first and the last column, if they hold whole numbers where nearly all others hold fractions."""
        values = np.nan_to_num(self.numbers)
        is_whole = (values == np.round(values)).all(axis=0)
        varies = (values != 0).any(axis=0)
        # Series often begin at 0.0, or are padded with it.
        is_class = is_whole & (varies | self.is_integer.all(axis=0))
        inner = ~is_whole[1:-1][varies[1:-1]]
        ends = [column for column in (0, self.width - 1) if is_class[column]]
        if 2 * inner.sum() > len(inner):
            return ends
        # Pixels are whole numbers too, but a picture has one column fewer, and its corners are blank or bright.
        is_picture = self.width - 1 in _PICTURE_SIZES
        return [column for column in ends if is_picture and 0 < values[:, column].max() <= _MOST_CLASSES][:1]
