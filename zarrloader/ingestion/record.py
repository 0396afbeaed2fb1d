"""The catalogue's record of the sources: which files a store holds, and how they were read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.recipe import Recipe
from zarrloader.store.store import Store


@dataclass(frozen=True, slots=True)
class RecordedSource:
    path: str
    size: int
    rows: int
    stamp: str
    #: Its number among the record's recipes.
    recipe: int


@dataclass(frozen=True)
class SourceRecord:
    root: str
    #: By their ``source_file`` code.
    sources: tuple[RecordedSource, ...] = ()
    #: The cause for each damaged source that was left out, by name.
    skipped: Mapping[str, str] = field(default_factory=dict)
    #: One for the ingest, and one for each append.
    recipes: tuple[Recipe, ...] = ()
    #: The fields that appended files may lack.
    optional: tuple[str, ...] = ()

    @classmethod
    def of(cls, store: Store) -> SourceRecord:
        document = store.sources()
        return cls(
            root=document["root"],
            sources=tuple(RecordedSource(**item) for item in document["sources"]),
            skipped={item["path"]: item["reason"] for item in document["skipped"]},
            recipes=tuple(map(Recipe.from_record, document["recipes"])),
            optional=tuple(document["optional"]),
        )

    def encode(self) -> dict[str, Any]:
        """For ``encode_long_json``."""
        return {
            "root": self.root,
            "sources": self.sources,
            "skipped": [{"path": path, "reason": reason} for path, reason in self.skipped.items()],
            "recipes": [recipe.to_record() for recipe in self.recipes],
            "optional": self.optional,
        }


def record_sources(plan: Plan, inventory: Inventory, base: Store | None) -> SourceRecord:
    """The record once a plan's rows are committed."""
    if base is None:
        old = SourceRecord(inventory.root, optional=tuple(planned.name for planned in plan.fields if planned.optional))
    else:
        old = SourceRecord.of(base)
    rows: Counter[str] = Counter()
    for segment in plan.segments:
        rows[segment.source.name] += segment.rows
    added = [
        RecordedSource(source.name, source.size, rows[source.name], source.stamp, len(old.recipes))
        for source in plan.sources
    ]
    taken = {source.name for source in plan.sources if source.name in old.skipped}
    skipped = {path: reason for path, reason in old.skipped.items() if path not in taken}
    skipped |= {relative(url, old.root): cause for url, cause in sorted(inventory.damaged.items())}
    return SourceRecord(old.root, (*old.sources, *added), skipped, (*old.recipes, plan.recipe), old.optional)
