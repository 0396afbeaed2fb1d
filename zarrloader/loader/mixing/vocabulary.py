"""One list of categories for all the sources of a mix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from zarrloader.arrays import Array

#: How a list came about: in turn, a source and how many of its categories had been seen by then.
#: A source's own list only grows, so this gives the same codes after an append, and with further sources.
History = list[tuple[str, int]]


class Vocabulary:
    def __init__(self, categories: Mapping[str, Array], earlier: Sequence[tuple[str, int]]) -> None:
        """``categories`` has those of each source."""
        self._categories = categories
        self._codes: dict[str, int] = {}
        self.history: History = []
        for source, count in [*earlier, *((source, len(own)) for source, own in categories.items())]:
            known = len(self._codes)
            for text in categories[source][:count].tolist():
                self._codes.setdefault(text, len(self._codes))
            if len(self._codes) > known:
                self.history.append((source, count))

    @property
    def texts(self) -> list[str]:
        return list(self._codes)

    def codes_for(self, source: str) -> Array:
        """What each of its own codes becomes, with the one for a missing value last."""
        return np.array([*map(self._codes.__getitem__, self._categories[source].tolist()), -1], np.int64)
