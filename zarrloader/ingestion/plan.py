"""The plan of an ingest: fields, and which source gives which rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader.arrays import Array, offsets_of
from zarrloader.ingestion.feed import Feed
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.parts import Segment
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents

Files = list[tuple[Source, Contents]]


@dataclass
class Plan:
    fields: list[FieldPlan] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    #: The options, guesses included, that read further files the same way.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: Fields that appended files may lack.
    optional: list[str] = field(default_factory=list)
    table_digest: str = ""
    #: The field that holds the splits that the sources declare.
    declared: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    #: The row of the store at which the new rows begin.
    start: int = 0
    chunk_rows: int = 1
    shard_rows: int = 1

    @cached_property
    def offsets(self) -> Array:
        return self.start + offsets_of([segment.rows for segment in self.segments])

    @property
    def stop(self) -> int:
        return int(self.offsets[-1])

    def covering(self, start: int, stop: int) -> slice:
        """The segments that hold some rows."""
        return slice(int(np.searchsorted(self.offsets, start, "right")) - 1, int(np.searchsorted(self.offsets, stop)))

    def feed(self, start: int, stop: int, budget: int, fields: list[FieldPlan] | None = None, **more: Any) -> Feed:
        span = self.covering(start, stop)
        return Feed(fields or self.fields, self.segments[span], int(self.offsets[span.start]), budget, **more)
