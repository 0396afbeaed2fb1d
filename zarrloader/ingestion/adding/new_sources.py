"""The first step of an append: skips the files that the store already has under their names.

A file is skipped unread if its size and stamp are as recorded. If they differ, its values are compared with the
store's.
"""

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
from zarrloader.store.row_times import row_times
from zarrloader.store.store import Store
from zarrloader.text import plural


class _PossiblyStored(NamedTuple):
    """A file that has the name of a stored source, but may differ from it. Only its values can tell."""

    source: Source
    code: int


class ChangedFile(NamedTuple):
    """A file that no longer gives the same rows as are stored under its name. It may simply have grown."""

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
    """What is left of an append once the files that are stored under their names have been skipped."""

    #: The sources that may have new rows, named relative to the store's root.
    listing: Listing
    #: The request, with the options that it leaves out filled in from the previous ingest.
    request: IngestRequest
    stored: StoredSources
    #: The files that have changed, by URL.
    changed: Mapping[str, ChangedFile]
    #: The codes of the stored sources that were given again, unchanged.
    found: frozenset[int]
    #: All the sources that were given, listed with the store's recorded options.
    given: Listing


def narrow_to_new(found: Listing, request: IngestRequest, base: Store) -> NarrowedAppend:
    record = SourceRecord.of(base)
    record = replace(record, root=record.root or found.root)
    asked, request = request, replace(request, recipe=request.recipe.completed_by(record.recipes[-1]))
    fields = request.recipe.fields
    if (file_patterns(fields), request.recipe.raw) != (file_patterns(asked.recipe.fields), asked.recipe.raw):
        found = list_sources(request)  # these options decide which files are sources, so we list again
    folders = (absolute(anchor or ".", found.root) for anchor in found.anchors)
    anchors = tuple(dict.fromkeys([*anchors_from(record.root, folders), *record.recipes[-1].anchors]))

    new, suspects, known = _sort_out(found, record)
    differing, changed = _differing_among(suspects, record, request, base)
    new += [source for source, _ in suspects if source.url in differing]
    equal = [suspect for suspect in suspects if suspect.source.url not in differing]
    # Not if files link to other files, since their recorded stamps then cover those files too.
    if RECORD_KEY not in base.sources():
        record = _with_new_stamps(record, equal)
    notices = found.notices
    if held := len(found.sources) - len(new):
        notices += (f"{plural(held, 'file')} already in the repository will not be added again.",)

    partners = []
    if new and request.recipe.pairs_files:
        # A new file may need a partner that is stored already, or a copy of one, such as the same file of labels.
        new_urls, recorded = {source.url for source in new}, {each.path for each in record.sources}
        old = (source for source in named_from(record.root, found.sources) if source.url not in new_urls)
        partners = [
            each
            for each in old
            if changed  # a file that has grown needs the partners of its stored rows too
            or not {each.name, hidden_name(each.name)} & recorded
            or request.recipe.serves_several(each.name, anchors)
        ]
    sources = named_from(record.root, [*new, *partners])
    listing = Listing(record.root, sources, notices, anchors, frozenset(source.url for source in partners))
    given_again = frozenset([*known, *(code for _, code in equal)])
    return NarrowedAppend(listing, request, StoredSources(base, record), changed, given_again, found)


def _with_new_stamps(record: SourceRecord, equal: list[_PossiblyStored]) -> SourceRecord:
    """Record the new stamps of files that proved equal, so that the next append need not read them again."""
    sources = list(record.sources)
    for source, code in equal:
        if source.name == sources[code].path:
            sources[code] = replace(sources[code], size=source.size, stamp=source.stamp)
    return replace(record, sources=tuple(sources))


def _sort_out(found: Listing, record: SourceRecord) -> tuple[list[Source], list[_PossiblyStored], list[int]]:
    """Sort the files by their names, sizes and stamps alone.

    Returns those with new names, those that may or may not be stored, and the codes of those that are stored.
    """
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
        # A file that has a stored name, but under another root, may be a moved copy or a new file.
        code = codes.get(names_as_given[source.url])
        if code is not None and record.sources[code].size == source.size:
            suspects.append(_PossiblyStored(source, code))
        else:
            new.append(source)
    return new, suspects, known


def _erased_code(source: Source, record: SourceRecord, codes: Mapping[str, int]) -> int | None:
    """The code of this file if all its rows were erased, so that its name is hidden.

    The result is None for a file of several rows whose size has changed, since it may have gained new ones.
    """
    code = codes.get(hidden_name(source.name)) if record.erased else None
    if code is None or (record.sources[code].rows > 1 and record.sources[code].size != source.size):
        return None
    return code


def _differing_among(
    suspects: list[_PossiblyStored], record: SourceRecord, request: IngestRequest, base: Store
) -> tuple[set[str], dict[str, ChangedFile]]:
    """Compare files with the store. Return the URLs of those that differ, and those of them that have a stored name."""
    if not suspects:
        return set(), {}
    compared = {code: replace(source, name=record.sources[code].path) for source, code in suspects}
    differences = find_differences(base, compared, request.storage_options)
    moved = {code for source, code in suspects if source.name != record.sources[code].path}
    changed = {}
    for code in sorted(differences.keys() - moved):
        # If a file's partner has moved, a difference may be blamed on the file although it has not changed.
        if code in compared or not moved:
            url = absolute(record.sources[code].path, record.root)
            changed[url] = ChangedFile(code, url, differences[code])
            # Paired files may grow only along a time, by which their new rows are matched.
            may_grow = not request.recipe.pairs_files or row_times(base) is not None
            if code not in compared and may_grow and request.recipe.pairs_files:
                raise SourceError(
                    f"{url} has not changed, but with its changed partner {differences[code]}. If a partner has gained "
                    "times, download this file again too, and append them together. Otherwise restore the partner."
                )
            if code not in compared or not may_grow:
                raise changed[url].refusal()
    return {source.url for source, code in suspects if code in differences or compared[code].url != source.url}, changed
