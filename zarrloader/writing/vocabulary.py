"""Whether a field's text becomes categories, and which code each text gets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from zarrloader.arrays import TEXT
from zarrloader.text import natural_key
from zarrloader.writing.pieces import Receipt
from zarrloader.writing.specs import FieldSpec, TextAs
from zarrloader.writing.stream import Slab

#: Text with more distinct values than this is stored as strings, unless it is declared to be categories.
_MOST_CATEGORIES = 1 << 16
#: So is text that is nearly all distinct, such as identifiers, once there are more than a few.
_MOSTLY_DISTINCT, _FEW = 0.9, 32


def _may_be_categories(spec: FieldSpec) -> bool:
    return spec.dtype == TEXT and spec.text_as is not TextAs.STRINGS


class TextCollector:
    """Gathers the distinct texts of one unit's rows."""

    def __init__(self, specs: Iterable[FieldSpec]) -> None:
        self._specs = list(filter(_may_be_categories, specs))
        self._found: dict[str, set[str]] = {spec.name: set() for spec in self._specs}

    def add(self, slab: Slab) -> None:
        for spec in self._specs:
            found = self._found[spec.name]
            if spec.text_as is TextAs.CATEGORY or len(found) <= _MOST_CATEGORIES:
                found.update(text for text in slab[spec.name].to_dense().tolist() if text is not None)

    def distinct(self) -> dict[str, list[str]]:
        return {name: sorted(found) for name, found in self._found.items()}


def settle_vocabulary(
    spec: FieldSpec, old: Sequence[str], receipts: Iterable[Receipt], rows: int
) -> tuple[str, ...] | None:
    """Every category in code order, if the field is one of categories. The ``old`` ones keep their codes."""
    if spec.text_as is TextAs.CODES:
        return (*old, *spec.categories)
    if not _may_be_categories(spec):
        return None
    most = min(_MOST_CATEGORIES, max(_FEW, _MOSTLY_DISTINCT * rows))
    found: set[str] = set()
    for receipt in receipts:
        found.update(receipt.texts[spec.name])
        if spec.text_as is TextAs.AUTO and len(found) > most:
            return None
    return tuple(dict.fromkeys([*old, *spec.categories, *sorted(found, key=natural_key)]))
