"""Line up each source's columns by their feature names."""

from __future__ import annotations

import numpy as np

from zarrloader.errors import SourceError
from zarrloader.ingestion.plan.segments import Extract
from zarrloader.sources.protocol import Variable
from zarrloader.text import listing

Names = tuple[str, ...]


class FeatureAligner:
    """For one 2-D field. Its names are those that it is given, or else those of the first source that has any."""

    def __init__(self, field: str, names: Names | None = None, origin: str = "") -> None:
        self._field, self._origin = field, origin
        self.names = names
        #: The first source without names.
        self.unnamed: str | None = None
        # By identity, since files share one copy and hashing 33,000 names for each is slow. The
        # names are kept too, or their id could be reused.
        self._orders: dict[int, tuple[Names, list[int] | None]] = {}

    def align(self, extract: Extract, variable: Variable, url: str) -> Extract:
        names = variable.features
        if names is None or extract.axis is None or variable.axis not in (None, extract.axis):
            self.unnamed = self.unnamed or url
            return extract
        picked = np.arange(len(names))[extract.pick[0]] if extract.pick else None
        if picked is not None:
            names = tuple(names[column] for column in picked.tolist())
        if self.names is None:
            self.names, self._origin = names, url
        if id(names) not in self._orders:
            self._orders[id(names)] = names, self._order(names, self.names, url)
        _, order = self._orders[id(names)]
        if order is None:
            return extract
        return extract._replace(pick=(order if picked is None else picked[order].tolist(),))

    def _order(self, names: Names, wanted: Names, url: str) -> list[int] | None:
        """Where each wanted name is; None if they are in order already."""
        if names == wanted:
            return None
        places = {name: column for column, name in enumerate(names)}
        odd = sorted(places.keys() ^ set(wanted))
        if odd or len(places) < len(names):
            cause = f"only one of them has {listing(odd, 4)}" if odd else "their order differs, and some names repeat"
            raise SourceError(
                f"The features of {self._field} in {self._origin} and {url} cannot be matched by name: {cause}. "
                "Give both files the same unique feature names, or ingest them apart."
            )
        return [places[name] for name in wanted]
