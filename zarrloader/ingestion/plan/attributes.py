"""Collects the attributes that all the files of an ingest agree on. Only those are stored."""

from __future__ import annotations

import json
from typing import Any

from zarrloader.sources.attributes import Attributes
from zarrloader.sources.encoding import PACKING, VALIDITY
from zarrloader.sources.protocol import Variable
from zarrloader.writing.comparing import are_same_units

#: Each attribute is held as the JSON text of [name, value], so this is how the one for units begins.
_UNITS = '["units",'


class CommonAttributes:
    """Keeps the attributes that are equal in every file added.

    Two spellings of one unit are equal, and the first stays.
    """

    def __init__(self) -> None:
        self._common: Attributes | None = None
        self._first: Attributes = ()
        self._latest: Attributes = ()

    def add(self, attributes: Attributes) -> None:
        if self._common is None:
            self._common = self._first = attributes
        elif attributes is not self._latest and self._common:
            given = {*attributes, *(entry for entry in self._common if _has_units_of(entry, attributes))}
            self._common = tuple(entry for entry in self._common if entry in given)
        self._latest = attributes

    def of_a_file(self) -> dict[str, Any]:
        return dict(map(json.loads, self._common or ()))

    def of_values(self, variable: Variable) -> dict[str, Any]:
        """Return a variable's common attributes, without those such as ``scale_factor`` that decoding has used up."""
        left = variable.encoding.attributes if variable.encoding else {}
        applied = [name for name in (*PACKING, "_Encoding") if name not in left]
        scaling = {name for name, _ in map(json.loads, self._first)} & {"scale_factor", "add_offset"}
        if scaling and not scaling <= left.keys():
            applied += VALIDITY  # the valid range is given in packed numbers
        return {name: value for name, value in self.of_a_file().items() if name not in applied}


def _has_units_of(entry: str, attributes: Attributes) -> bool:
    if not entry.startswith(_UNITS):
        return False
    others = (json.loads(each)[1] for each in attributes if each.startswith(_UNITS))
    return any(other and are_same_units(str(json.loads(entry)[1]), str(other)) for other in others)
