"""Stops an ingest that would store a file of many rows twice, because a browser or a file manager has made a copy.

Comparing every pair of files would mean reading them all twice, so only those that are named like copies are compared.
"""

from __future__ import annotations

import re
from contextlib import closing
from dataclasses import replace

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.ignoring import globs_for
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import OpenSource, Source
from zarrloader.storage.marks import are_equal

#: As in "a (1).npy", "a copy 2.npy", "a - Copy.npy", "a (copy).npy", "a_copy.npy" and "Copy of a.npy".
_MARK_OF_A_COPY = re.compile(r"(?i)(?: ?\((?:\d+|copy)\)|(?: - |[ _-])copy(?: ?\d+)?)+(?=[./]|$)|(?<![^/])copy of ")


def refuse_copies(plan: Plan, request: IngestRequest) -> None:
    batches = {segment.source.name: segment.source for segment in plan.segments if segment.rows > 1}
    named_alike = ((source, batches.get(_MARK_OF_A_COPY.sub("", name))) for name, source in batches.items())
    pairs = [
        (copy, other) for copy, other in named_alike if other and other is not copy and _have_same_bytes(copy, other)
    ]
    if not pairs:
        return
    copies, (copy, original) = [copy for copy, _ in pairs], pairs[0]
    kept = {source.url for source in plan.sources} - {copy.url for copy in copies}
    ignoring = request.with_recipe(ignore=(*request.recipe.ignore, *globs_for(copies, kept)))
    raise SourceError(
        f"{copy.url} is a copy of {original.name}. Its rows would be stored twice, so a split could hold out a row "
        "that it also trains on. Nothing was written. Delete the copy, or go on\n"
        f"  without such copies:\n    {ignoring.command()}\n"
        f"  with their rows twice (force=True):\n    {replace(request, force=True).command()}"
    )


def _have_same_bytes(one: Source, other: Source) -> bool:
    if one.size != other.size or one.is_store:  # the bytes of a Zarr store's own file are only its metadata
        return False
    with closing(OpenSource(one)) as first, closing(OpenSource(other)) as second:
        return first.size == second.size and are_equal(first.bytes, second.bytes, first.size)
