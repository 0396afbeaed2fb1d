"""The record of sources in a store's catalogue: which files the store holds, and how they were read.

Appends, repeated ingests, erasing and the comparison with sources read it, to tell new files and rows from stored ones.
"""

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

#: The stamp of an entry whose rows came from ``zarrloader.write``, and not from a file.
WRITTEN = "written"


class SourceRowRange(NamedTuple):
    """The stored rows whose ``source_file`` is ``code``, and whose ``source_row`` is in this range."""

    code: int
    start: int
    stop: int


@dataclass(slots=True, unsafe_hash=True)  # never changed, but a frozen one takes four times as long to make
class RecordedSource:
    """One source of a store. Its position in ``SourceRecord.sources`` is its code in the field ``source_file``."""

    path: str
    size: int
    #: How many stored rows have this source's code.
    rows: int
    #: A text that changes whenever the file does.
    stamp: str
    #: The position in ``SourceRecord.recipes`` of the recipe that the source was read with.
    recipe: int
    #: The hash of the source's first row in hexadecimal. If it is empty, that row must be read from the store.
    first_row: str = ""
    #: Where the source's rows are stored, if it is a copy of another source or has grown. Otherwise it is empty.
    parts: tuple[SourceRowRange, ...] = ()
    #: The times of the source's rows as ``times_to_record`` gives them. Empty if a field holds those times.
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
        """False for a file that only gives values to the rows of other files, as a mask does to those of its image."""
        return bool(self.rows or self.parts)


@dataclass(frozen=True, eq=False)
class ErasedRows:
    """The sorted hashes of erased rows, by which an append recognises those rows and does not store them again."""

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
    #: The folder that the sources' paths are relative to. It is empty until a file is ingested.
    root: str
    #: In the order of their ``source_file`` codes.
    sources: tuple[RecordedSource, ...] = ()
    #: For each damaged source that was left out, by name, what was wrong with it.
    skipped: Mapping[str, str] = field(default_factory=dict)
    #: One for the ingest, and one for each append.
    recipes: tuple[Recipe, ...] = ()
    #: The fields that appended files may lack.
    optional: tuple[str, ...] = ()
    #: The data ids of the repositories that were sources.
    repositories: tuple[str, ...] = ()
    #: The options of the call that made the store, before anything was guessed. Formats 1 and 2 lack them.
    options: Mapping[str, Any] | None = None
    #: The hasher that gave each source's ``first_row``.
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
        """Return the record as data for ``encode_long_json``, which encodes the ``RecordedSource`` objects itself."""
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
        """Return the record with the hashes of these sources' first rows, which are keyed by ``source_file`` code."""
        sources = list(self.sources)
        for code, hashed in hashes.items():
            old = sources[code]  # ``replace`` would take five times as long
            sources[code] = RecordedSource(
                old.path, old.size, old.rows, old.stamp, old.recipe, f"{hashed:x}", old.parts, old.times
            )
        return replace(self, sources=tuple(sources))
