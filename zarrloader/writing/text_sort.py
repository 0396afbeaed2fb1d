"""Sorts more texts than fit in memory in natural order, in which "a2" comes before "a10".

``vocabulary.py`` needs this for a categorical field with very many categories.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator

import numpy as np

from zarrloader.arrays import TEXT_BYTES, Array, spans
from zarrloader.storage.spill import Spill
from zarrloader.text import natural_bytes

#: Each round of the sort holds this many bytes of all the sort keys together, but at least ``_LEAST_WIDTH`` of each.
_COMPARED_BYTES, _LEAST_WIDTH = 16 << 20, 16
_MOST_WIDTH = 4096
_PORTION_BYTES = 1 << 20
_NUMBERS_AT_ONCE = 1 << 14


class SpilledTexts:
    """Distinct texts in a temporary file."""

    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self._offsets = array("q", [0])

    def add(self, texts: list[str]) -> None:
        encoded = [text.encode() for text in texts]
        self._spill.put(b"".join(encoded))
        for each in encoded:
            self._offsets.append(self._offsets[-1] + len(each))

    def in_natural_order(self) -> Iterator[list[str]]:
        """All the texts, sorted, in lists of about 1 MB."""
        portion: list[str] = []
        size = 0
        for text in self._texts(self._order()):
            portion.append(text)
            size += TEXT_BYTES + len(text)
            if size >= _PORTION_BYTES:
                yield portion
                portion, size = [], 0
        yield portion

    def _texts(self, numbers: Array) -> Iterator[str]:
        offsets = self._offsets
        for low, high in spans(0, len(numbers), _NUMBERS_AT_ONCE):
            for number in numbers[low:high].tolist():
                yield self._spill.get(offsets[number], offsets[number + 1] - offsets[number]).decode()

    def _order(self) -> Array:
        """The sorted order. The texts are sorted by the first bytes of their keys, then ties by the next, and so on."""
        order = np.arange(len(self._offsets) - 1, dtype=np.int32)
        # The positions in the order that are still tied, and for each the number of the group that it is tied with.
        tied, runs = order.copy(), np.zeros(len(order), np.int32)
        depth = 0
        while len(tied):
            width = min(_MOST_WIDTH, max(_LEAST_WIDTH, _COMPARED_BYTES // len(tied)))
            keys = (natural_bytes(text)[depth : depth + width] for text in self._texts(order[tied]))
            compared = np.fromiter(keys, f"S{width}", len(tied))
            ranking = np.lexsort((compared, runs))
            order[tied], compared = order[tied][ranking], compared[ranking]

            begins_run = np.ones(len(tied) + 1, bool)
            begins_run[1:-1] = (runs[1:] != runs[:-1]) | (compared[1:] != compared[:-1])
            has_equals = ~(begins_run[:-1] & begins_run[1:])
            tied, runs = tied[has_equals], np.cumsum(begins_run[:-1], dtype=np.int32)[has_equals]
            depth += width
        return order
