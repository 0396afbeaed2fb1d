"""Classifies the cells of a table's first or last lines, so that ``header`` and ``footer`` can compare lines."""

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

#: The kinds of cell. Placeholders such as "?" count as empty. Code relies on the order: a kind above WORD is a typed
#: value.
EMPTY, WORD, NUMBER, TIME, FLAG = range(5)
#: Numbers that instruments and archives write for a missing reading.
_SENTINELS = [-200, -99, -999, -9999, -99999, -99.9, -99.99, -999.9, -999.99, -9999.9, 999, 9999, 99999, 999.9, 9999.9]
_LONGEST_CELL = 1000
_PICTURE_SIZES = {channels * side**2 for channels in (1, 3) for side in (16, 20, 28, 32, 48, 64, 96)}
_MOST_CLASSES = 100


class LineSample:
    """Some lines, with the kind of each cell.

    Its arrays are lines by columns, with lines padded or cut to ``width``.
    """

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
        #: Each cell as a float, or NaN if it is not a number. Separators between thousands are not understood.
        self.numbers = cells.as_floats(pc.replace_substring(strings, ",", ".")).reshape(-1, width)

    def below(self, count: int) -> LineSample:
        """The same sample without its first ``count`` lines. This saves classifying the other lines again."""
        rest = copy.copy(self)
        rest.lines, rest.kinds = self.lines[count:], self.kinds[count:]
        rest.is_integer, rest.numbers = self.is_integer[count:], self.numbers[count:]
        return rest

    def column_kinds(self, first: int) -> Array:
        """The commonest kind of cell in each column, from line ``first`` on.

        Numbers, times and flags win a tie with words.
        """
        order = np.array([NUMBER, TIME, FLAG, WORD])
        counts = np.array([(self.kinds[first:] == kind).sum(axis=0) for kind in order])
        return np.where(counts.any(axis=0), order[counts.argmax(axis=0)], EMPTY)

    def sentinels(self) -> dict[int, str]:
        """Find the columns in which a number such as -999 recurs far from all others, and probably means "missing"."""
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
        """Find whether the first or the last column looks like classes: whole numbers, where most columns have
        fractions.
        """
        values = np.nan_to_num(self.numbers)
        is_whole = (values == np.round(values)).all(axis=0)
        varies = (values != 0).any(axis=0)
        # Series often begin at 0.0, or are padded with it.
        is_class = is_whole & (varies | self.is_integer.all(axis=0))
        inner = ~is_whole[1:-1][varies[1:-1]]
        ends = [column for column in (0, self.width - 1) if is_class[column]]
        if 2 * inner.sum() > len(inner):
            return ends
        # Pixels are whole numbers too. A row of pixels and a class has one column more than a usual picture, and the
        # class is a small number, whereas a corner pixel is blank or bright.
        is_picture = self.width - 1 in _PICTURE_SIZES
        return [column for column in ends if is_picture and 0 < values[:, column].max() <= _MOST_CLASSES][:1]
