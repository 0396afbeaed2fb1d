"""Classes that are probably one class, typed in two ways."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from zarrloader.text import listing

_MOST_NAMED = 3


def near_duplicates(field: str, classes: Iterable[str | None]) -> list[str]:
    """A notice, if any differ only in case or spacing. They are never merged: aA and AA may be two genotypes."""
    spellings = defaultdict(list)
    for name in filter(None, dict.fromkeys(classes)):
        spellings["".join(name.split()).casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if not alike:
        return []
    return [
        f"Some classes of {field} differ only in case or spacing: {listing(alike, _MOST_NAMED)}. "
        "They are kept apart; if they are the same, spell them alike and ingest again."
    ]
