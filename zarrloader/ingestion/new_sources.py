"""Narrow an append to the sources that the store does not hold yet."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.compare import find_differences
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.discover.names import absolute, anchors_from, named_from
from zarrloader.ingestion.patterns import file_patterns, may_pair_files, serves_several
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.store.store import Store
from zarrloader.text import plural


class _Suspect(NamedTuple):
    """A file that is like one in the store, so that only its values can tell."""

    source: Source
    code: int


def narrow_to_new(found: Listing, request: IngestRequest, base: Store) -> tuple[Listing, IngestRequest]:
    """The new sources under the store's root, and the request with what it leaves out as it was last time."""
    record = SourceRecord.of(base)
    record = replace(record, root=record.root or found.root)
    asked, request = request, replace(request, recipe=request.recipe.completed_by(record.recipes[-1]))
    fields = request.recipe.fields
    if (file_patterns(fields), request.recipe.raw) != (file_patterns(asked.recipe.fields), asked.recipe.raw):
        found = list_sources(request)  # these options say which files are sources at all
    folders = (absolute(anchor or ".", found.root) for anchor in found.anchors)
    anchors = tuple(dict.fromkeys([*anchors_from(record.root, folders), *record.recipes[-1].anchors]))

    new, suspects = _sort_out(found, record)
    new += _new_among(suspects, record, request, base)
    notices = found.notices
    if held := len(found.sources) - len(new):
        notices += (f"{plural(held, 'file')} already in the repository will not be added again.",)

    partners = []
    if new and may_pair_files(fields):
        # A new file may pair with one that is in the store, or with a copy of one, such as the same labels again.
        new_urls, recorded = {source.url for source in new}, {each.path for each in record.sources}
        old = (source for source in named_from(record.root, found.sources) if source.url not in new_urls)
        partners = [each for each in old if each.name not in recorded or serves_several(each.name, fields, anchors)]
    sources = named_from(record.root, [*new, *partners])
    return Listing(record.root, sources, notices, anchors, frozenset(source.url for source in partners)), request


def _sort_out(found: Listing, record: SourceRecord) -> tuple[list[Source], list[_Suspect]]:
    """By names, sizes and stamps: the sources that are surely new, and those that may be."""
    codes = {recorded.path: code for code, recorded in enumerate(record.sources)}
    names_as_given = {source.url: source.name for source in found.sources}
    new, suspects = [], []
    for source in named_from(record.root, found.sources):
        if (code := codes.get(source.name)) is not None:
            recorded = record.sources[code]
            if not source.stamp or (recorded.size, recorded.stamp) != (source.size, source.stamp):
                suspects.append(_Suspect(source, code))
            continue
        # The same name under another root may be a moved copy, or a new file.
        code = codes.get(names_as_given[source.url])
        if code is not None and record.sources[code].size == source.size:
            suspects.append(_Suspect(source, code))
        else:
            new.append(source)
    return new, suspects


def _new_among(suspects: list[_Suspect], record: SourceRecord, request: IngestRequest, base: Store) -> list[Source]:
    if not suspects:
        return []
    compared = {code: replace(source, name=record.sources[code].path) for source, code in suspects}
    changed = find_differences(base, compared, request.storage_options)
    moved = {code for source, code in suspects if source.name != record.sources[code].path}
    for code in sorted(changed.keys() - moved):
        # With a moved partner, a difference may show in a file that is as it was.
        if code in compared or not moved:
            raise SourceError(
                f"{absolute(record.sources[code].path, record.root)} has changed since it was ingested: "
                f"{changed[code]}. An append takes new files only. Give it a new name, or ingest everything again "
                "with --overwrite."
            )
    return [source for source, code in suspects if code in changed or compared[code].url != source.url]
