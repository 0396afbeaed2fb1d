"""Merges the categories of one field over all the sources of a mix, so that each text has one code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from zarrloader.batches.source import StoreSource
from zarrloader.errors import UsageError


class MixCategories:
    """The merged list ``texts``, and the ``history`` by which a resumed run gets the same codes.

    The history lists the steps that built the list. Each is a source's name and the number of categories that the
    source had then. A source's own list only grows, so replaying an ``earlier`` history first keeps the old codes after
    an append, and after sources are added.
    """

    def __init__(self, field: str, sources: Mapping[str, StoreSource], earlier: Sequence[tuple[str, int]]) -> None:
        own = {name: source.categories(field) for name, source in sources.items()}
        texts: dict[str, None] = {}
        self.history: list[tuple[str, int]] = []
        for name, count in [*earlier, *((name, len(each)) for name, each in own.items())]:
            known = len(texts)
            texts |= dict.fromkeys(own[name][:count])
            if len(texts) > known:
                self.history.append((name, count))
        self.texts = tuple(texts)
        for name, source in sources.items():
            if (asked := source.conversion(field).categories) and self.texts[: len(asked)] != asked:
                raise UsageError(
                    f"The loader {name!r} was given categories for {field}, and the mix would give them other codes. "
                    "Give one list to mix, as its own categories."
                )
