"""Joins several repositories' lists of sources into one, so that ``source_file`` still names the original files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.names import absolute, anchors_from, relative
from zarrloader.ingestion.record import RecordedSource, SourceRecord
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.store.schema import SOURCE_FILE
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.row_hashes import RowHasher


class Provenance(NamedTuple):
    #: The joined list of sources, for the catalogue.
    document: dict[str, Any]
    #: The categories that ``source_file`` gains, and the number to add to each store's codes.
    names: tuple[str, ...]
    shifts: list[int]


def join_provenance(stores: Sequence[Store], base: Store | None, options: Mapping[str, Any]) -> Provenance:
    record = SourceRecord.of(base) if base else SourceRecord("", options=options, hasher=_hasher_of(stores))
    names = dict.fromkeys(base.categories(SOURCE_FILE).tolist() if base else ())
    known, shifts = len(names), []
    for store in stores:
        shifts.append(len(names))
        theirs = SourceRecord.of(store)
        theirs = _from_root(theirs, record.root or theirs.root)
        _require_other_files(record, theirs, store)
        for name, source in zip(store.categories(SOURCE_FILE).tolist(), theirs.sources):
            numbered = (f"{name} ({number})" for number in count(2))
            free = name if name not in names else source.path
            names[free if free not in names else next(each for each in numbered if each not in names)] = None
        record = _followed_by(record, theirs, store.id)
    remembered = {key: value for store in (*stores[::-1], base) if store for key, value in store.sources().items()}
    return Provenance(remembered | record.encode(), tuple(names)[known:], shifts)


def _hasher_of(stores: Sequence[Store]) -> RowHasher:
    """A hasher that leaves out corrected fields.

    Their values differ from the files', and the join keeps only the new.
    """
    corrected = {name for store in stores for name in store.catalogue.added}
    fields = StoredSources(stores[0]).hasher.fields
    return RowHasher({name: form for name, form in fields.items() if name not in corrected} or fields)


def _require_other_files(ours: SourceRecord, theirs: SourceRecord, store: Store) -> None:
    """Raise if two repositories have the same rows of one file.

    A file may hold several data sets, so it counts as the same only if it was read with the same ``--field``.
    """

    def readings(record: SourceRecord) -> set[tuple[Any, ...]]:
        files = (source for source in record.sources if source.is_a_file and source.rows)
        return {(each.path, each.size, each.stamp, *record.recipes[each.recipe].fields.values()) for each in files}

    if both := sorted(path for path, *_ in readings(ours) & readings(theirs)):
        raise SourceError(
            f"{store.storage.url} has rows in common with another of the repositories, from {listing(both, 3)}, which "
            "would be there twice. Take only one of them, or append the new files themselves."
        )


def _from_root(record: SourceRecord, root: str) -> SourceRecord:
    if record.root in ("", root):
        return replace(record, root=root)

    def moved(name: str) -> str:
        return relative(absolute(name, record.root), root)

    def moved_anchors(anchors: Sequence[str]) -> tuple[str, ...]:
        return anchors_from(root, (absolute(anchor or ".", record.root) for anchor in anchors))

    return replace(
        record,
        root=root,
        sources=tuple(replace(each, path=moved(each.path)) if each.is_a_file else each for each in record.sources),
        skipped={moved(name): cause for name, cause in record.skipped.items()},
        recipes=tuple(replace(recipe, anchors=moved_anchors(recipe.anchors)) for recipe in record.recipes),
    )


def _followed_by(ours: SourceRecord, theirs: SourceRecord, their_id: str) -> SourceRecord:
    def moved(source: RecordedSource) -> RecordedSource:
        parts = tuple(part._replace(code=len(ours.sources) + part.code) for part in source.parts)
        first_row = source.first_row if theirs.hasher == ours.hasher else ""
        return replace(source, recipe=len(ours.recipes) + source.recipe, parts=parts, first_row=first_row)

    return replace(
        ours,
        root=theirs.root,
        sources=(*ours.sources, *map(moved, theirs.sources)),
        skipped={**ours.skipped, **theirs.skipped},
        recipes=(*ours.recipes, *theirs.recipes),
        optional=tuple(dict.fromkeys([*ours.optional, *theirs.optional])),
        repositories=tuple(dict.fromkeys([*ours.repositories, *theirs.repositories, their_id])),
        erased=(*ours.erased, *theirs.erased),
    )
