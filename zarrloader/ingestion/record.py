"""The catalogue's record of the sources: which files a store holds, and how they were read."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array
from zarrloader.ingestion.recipe import Recipe
from zarrloader.store.store import Store
from zarrloader.writing.row_hashes import RowHasher

#: The stamp of the entry for rows that a program has written.
WRITTEN = "written"


class SourceRowRange(NamedTuple):
    """The stored rows that have this ``source_file`` code, and a ``source_row`` in this range."""

    code: int
    start: int
    stop: int


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes four times as long to make
class RecordedSource:
    path: str
    size: int
    #: How many stored rows have its code.
    rows: int
    stamp: str
    #: Its number among the record's recipes.
    recipe: int
    #: The hash of its first row in hexadecimal, or empty where that must be read from the store.
    first_row: str = ""
    #: Where its rows are stored, if it is a copy of another source or has grown. Otherwise they are its own.
    parts: tuple[SourceRowRange, ...] = ()
    #: As ``times_to_record`` gives them, where no one field has the rows' times.
    times: tuple[tuple[int, int], ...] = ()

    @classmethod
    def decode(cls, item: dict[str, Any]) -> RecordedSource:
        parts, times = tuple(starmap(SourceRowRange, item.get("parts", ()))), tuple(map(tuple, item.get("times", ())))
        members: dict[str, Any] = item | {"parts": parts, "times": times}
        return cls(**members)

    @property
    def is_a_file(self) -> bool:
        return self.stamp != WRITTEN

    @property
    def has_rows(self) -> bool:
        """False for a file that only gives values to the rows of others."""
        return bool(self.rows or self.parts)


@dataclass(frozen=True, eq=False)
class ErasedRows:
    """All that is left of some erased rows: their sorted hashes."""

    hasher: RowHasher
    hashes: Array

    def has(self, hashes: Array) -> Array:
        return np.searchsorted(self.hashes, hashes, "right") > np.searchsorted(self.hashes, hashes)

    def encode(self) -> dict[str, Any]:
        return {"hashed": self.hasher.fields, "hashes": b64encode(self.hashes.astype("<u8").tobytes()).decode()}

    @classmethod
    def decode(cls, item: Mapping[str, Any]) -> ErasedRows:
        return cls(RowHasher.from_record(item["hashed"]), np.frombuffer(b64decode(item["hashes"]), "<u8"))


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
    #: The options of the call that made the store, before anything was guessed. Formats 1 and 2 lack them.
    options: Mapping[str, Any] | None = None
    #: What the sources' first rows were hashed with.
    hasher: RowHasher | None = None
    erased: tuple[ErasedRows, ...] = ()

    @classmethod
    def of(cls, store: Store) -> SourceRecord:
        document = store.sources()
        return cls(
            root=document["root"],
            sources=tuple(map(RecordedSource.decode, document["sources"])),
            skipped={item["path"]: item["reason"] for item in document["skipped"]},
            recipes=tuple(map(Recipe.from_record, document["recipes"])),
            optional=tuple(document["optional"]),
            repositories=tuple(document.get("repositories", ())),
            options=document.get("options"),
            hasher=RowHasher.from_record(document["hashed"]) if document.get("hashed") else None,
            erased=tuple(map(ErasedRows.decode, document.get("erased", ()))),
        )

    def encode(self) -> dict[str, Any]:
        """For ``encode_long_json``."""
        return {
            "root": self.root,
            "sources": self.sources,
            "skipped": [{"path": path, "reason": reason} for path, reason in self.skipped.items()],
            "recipes": [recipe.to_record() for recipe in self.recipes],
            "optional": self.optional,
            "repositories": self.repositories,
            "options": self.options,
            "hashed": self.hasher and self.hasher.fields,
            "erased": [each.encode() for each in self.erased],
        }

    def with_first_rows(self, hashes: Mapping[int, int]) -> SourceRecord:
        """``hashes`` are by ``source_file`` code."""
        sources = list(self.sources)
        for code, hashed in hashes.items():
            old = sources[code]  # ``replace`` would take five times as long
            sources[code] = RecordedSource(
                old.path, old.size, old.rows, old.stamp, old.recipe, f"{hashed:x}", old.parts, old.times
            )
        return replace(self, sources=tuple(sources))
