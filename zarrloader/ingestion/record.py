"""The catalogue's record of the sources: which files a store holds, and how they were read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.names import relative
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.recipe import Recipe
from zarrloader.store.store import Store

#: The stamp of the entry for rows that a program has written.
_WRITTEN = "written"


@dataclass(frozen=True, slots=True)
class RecordedSource:
    path: str
    size: int
    rows: int
    stamp: str
    #: Its number among the record's recipes.
    recipe: int

    @property
    def is_a_file(self) -> bool:
        return self.stamp != _WRITTEN


@dataclass(frozen=True)
class SourceRecord:
    #: Empty until a file is ingested.
    root: str
    #: By their ``source_file`` code.
    sources: tuple[RecordedSource, ...] = ()
    #: The cause for each damaged source that was left out, by name.
    skipped: Mapping[str, str] = field(default_factory=dict)
    #: One for the ingest, and one for each append.
    recipes: tuple[Recipe, ...] = ()
    #: The fields that appended files may lack.
    optional: tuple[str, ...] = ()
    #: The data ids of the repositories that were sources.
    repositories: tuple[str, ...] = ()

    @classmethod
    def of(cls, store: Store) -> SourceRecord:
        document = store.sources()
        return cls(
            root=document["root"],
            sources=tuple(RecordedSource(**item) for item in document["sources"]),
            skipped={item["path"]: item["reason"] for item in document["skipped"]},
            recipes=tuple(map(Recipe.from_record, document["recipes"])),
            optional=tuple(document["optional"]),
            repositories=tuple(document.get("repositories", ())),
        )

    def encode(self) -> dict[str, Any]:
        """For ``encode_long_json``."""
        return {
            "root": self.root,
            "sources": self.sources,
            "skipped": [{"path": path, "reason": reason} for path, reason in self.skipped.items()],
            "recipes": [recipe.to_record() for recipe in self.recipes],
            "optional": self.optional,
            **({"repositories": self.repositories} if self.repositories else {}),
        }


def record_sources(plan: Plan, inventory: Inventory, base: Store | None) -> SourceRecord:
    """The record once a plan's rows are committed."""
    if base is None:
        old = SourceRecord(inventory.root, optional=tuple(planned.name for planned in plan.fields if planned.optional))
    else:
        old = SourceRecord.of(base)
        old = replace(old, root=old.root or inventory.root)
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
    return replace(old, sources=(*old.sources, *added), skipped=skipped, recipes=(*old.recipes, plan.recipe))


def record_write(name: str, total_rows: int, dtypes: Mapping[str, str], base: Store | None) -> dict[str, Any]:
    """The list of sources once a program's rows are committed. Files are then appended as the last ones were."""
    old = SourceRecord.of(base) if base else SourceRecord("")
    source = RecordedSource(name, 0, total_rows - (base.rows if base else 0), _WRITTEN, len(old.recipes))
    recipe = old.recipes[-1] if old.recipes else Recipe()
    recipe = replace(recipe, dtypes={**recipe.dtypes, **dtypes})
    new = replace(old, sources=(*old.sources, source), recipes=(*old.recipes, recipe))
    return (base.sources() if base else {}) | new.encode()
