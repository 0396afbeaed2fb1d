"""Narrow an append to the sources that the store does not hold under their names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.compare import find_differences
from zarrloader.ingestion.discover.linked_files import RECORD_KEY
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.discover.names import absolute, anchors_from, named_from
from zarrloader.ingestion.patterns import file_patterns
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.sources.file import Source
from zarrloader.store.erasure import hidden_name
from zarrloader.store.store import Store
from zarrloader.text import plural


class _PossiblyStored(NamedTuple):
    """A file that is like one in the store, so that only its values can tell."""

    source: Source
    code: int


class ChangedFile(NamedTuple):
    """A file that no longer gives the rows that are stored under its name. It may only have grown."""

    code: int
    url: str
    how: str

    def refusal(self, shared_rows: int = 0) -> SourceError:
        step = "If it is another file, give it a new name."
        if shared_rows:
            step = f"It still has {shared_rows:,} of the stored rows, so restore it, and put new rows in a new file."
        return SourceError(
            f"{self.url} has changed since it was ingested: {self.how}. An append never changes a stored row. {step} "
            "To correct stored values, give the stored rows' new values to add-fields with --replace and then append, "
            "or ingest everything again with --overwrite."
        )


@dataclass(frozen=True)
class NarrowedAppend:
    #: The sources that may have new rows, under the store's root.
    listing: Listing
    #: With what it leaves out as it was last time.
    request: IngestRequest
    stored: StoredSources
    #: By URL.
    changed: Mapping[str, ChangedFile]
    #: The codes of the stored sources that were given again, unchanged.
    found: frozenset[int]
    #: All the sources that were given, as the store's recipe picks them.
    given: Listing


def narrow_to_new(found: Listing, request: IngestRequest, base: Store) -> NarrowedAppend:
    record = SourceRecord.of(base)
    record = replace(record, root=record.root or found.root)
    asked, request = request, replace(request, recipe=request.recipe.completed_by(record.recipes[-1]))
    fields = request.recipe.fields
    if (file_patterns(fields), request.recipe.raw) != (file_patterns(asked.recipe.fields), asked.recipe.raw):
        found = list_sources(request)  # these options say which files are sources at all
    folders = (absolute(anchor or ".", found.root) for anchor in found.anchors)
    anchors = tuple(dict.fromkeys([*anchors_from(record.root, folders), *record.recipes[-1].anchors]))

    new, suspects, known = _sort_out(found, record)
    differing, changed = _differing_among(suspects, record, request, base)
    new += [source for source, _ in suspects if source.url in differing]
    equal = [suspect for suspect in suspects if suspect.source.url not in differing]
    if RECORD_KEY not in base.sources():  # the stamps of files with parts cover those too
        record = _with_new_stamps(record, equal)
    notices = found.notices
    if held := len(found.sources) - len(new):
        notices += (f"{plural(held, 'file')} already in the repository will not be added again.",)

    partners = []
    if new and request.recipe.pairs_files:
        # A new file may pair with one that is in the store, or with a copy of one, such as the same labels again.
        new_urls, recorded = {source.url for source in new}, {each.path for each in record.sources}
        old = (source for source in named_from(record.root, found.sources) if source.url not in new_urls)
        partners = [
            each
            for each in old
            if not {each.name, hidden_name(each.name)} & recorded or request.recipe.serves_several(each.name, anchors)
        ]
    sources = named_from(record.root, [*new, *partners])
    listing = Listing(record.root, sources, notices, anchors, frozenset(source.url for source in partners))
    given_again = frozenset([*known, *(code for _, code in equal)])
    return NarrowedAppend(listing, request, StoredSources(base, record), changed, given_again, found)


def _with_new_stamps(record: SourceRecord, equal: list[_PossiblyStored]) -> SourceRecord:
    """So that the next append need not read these files again."""
    sources = list(record.sources)
    for source, code in equal:
        if source.name == sources[code].path:
            sources[code] = replace(sources[code], size=source.size, stamp=source.stamp)
    return replace(record, sources=tuple(sources))


def _sort_out(found: Listing, record: SourceRecord) -> tuple[list[Source], list[_PossiblyStored], list[int]]:
    """By names, sizes and stamps: the sources with new names, those that may be stored, and the codes of the rest."""
    codes = {recorded.path: code for code, recorded in enumerate(record.sources)}
    names_as_given = {source.url: source.name for source in found.sources}
    new, suspects, known = [], [], []
    for source in named_from(record.root, found.sources):
        if source.name not in codes and (code := _erased_code(source, record, codes)) is not None:
            known.append(code)
            continue
        if (code := codes.get(source.name)) is not None:
            recorded = record.sources[code]
            if not source.stamp or (recorded.size, recorded.stamp) != (source.size, source.stamp):
                suspects.append(_PossiblyStored(source, code))
            else:
                known.append(code)
            continue
        # The same name under another root may be a moved copy, or a new file.
        code = codes.get(names_as_given[source.url])
        if code is not None and record.sources[code].size == source.size:
            suspects.append(_PossiblyStored(source, code))
        else:
            new.append(source)
    return new, suspects, known


def _erased_code(source: Source, record: SourceRecord, codes: Mapping[str, int]) -> int | None:
    """The code of a file whose rows were all erased, and its name with them. A file of rows may have gained others."""
    code = codes.get(hidden_name(source.name)) if record.erased else None
    if code is None or (record.sources[code].rows > 1 and record.sources[code].size != source.size):
        return None
    return code


def _differing_among(
    suspects: list[_PossiblyStored], record: SourceRecord, request: IngestRequest, base: Store
) -> tuple[set[str], dict[str, ChangedFile]]:
    """The URLs of the suspects that do not give the stored rows, and those of them that have the stored name."""
    if not suspects:
        return set(), {}
    compared = {code: replace(source, name=record.sources[code].path) for source, code in suspects}
    differences = find_differences(base, compared, request.storage_options)
    moved = {code for source, code in suspects if source.name != record.sources[code].path}
    changed = {}
    for code in sorted(differences.keys() - moved):
        # With a moved partner, a difference may show in a file that is as it was.
        if code in compared or not moved:
            url = absolute(record.sources[code].path, record.root)
            changed[url] = ChangedFile(code, url, differences[code])
            if code not in compared or request.recipe.pairs_files:
                raise changed[url].refusal()
    return {source.url for source, code in suspects if code in differences or compared[code].url != source.url}, changed
