"""Runs the audit of a planned ingest, and stops it if files that are passed over could be samples, labels or splits.

The error offers commands that take those files or ignore them. The commands are planned and audited before they are
printed, so that they work. ``job`` and ``inspection`` call ``audited_addition``.
"""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError, ZarrloaderError
from zarrloader.ingestion.adding.addition import Addition
from zarrloader.ingestion.adding.planning import AdditionPlanner
from zarrloader.ingestion.audit.preview import MOST_BYTES_SEARCHED
from zarrloader.ingestion.audit.rules import (
    FORMAT,
    LITTER,
    NAMES,
    THE_DATA,
    PlannedSamples,
    could_matter,
    suspects_among,
    without_packed_copies,
)
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.ignoring import ignoring
from zarrloader.ingestion.discover.listing import list_sources
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.guess.guesser import suggestions_with
from zarrloader.ingestion.guess.label_tables import propose_labels
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.labels.proposing import LabelSuggestion
from zarrloader.ingestion.patterns import SPLIT, file_patterns
from zarrloader.ingestion.plan.plan import FieldOrigin
from zarrloader.ingestion.prepare import PreparedIngest
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.shaping import shape_tables
from zarrloader.sources import unread
from zarrloader.sources.edf.header import EDF
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.whole_files import ending_of
from zarrloader.store.transaction import Mode
from zarrloader.tables.grouping import is_a_submission
from zarrloader.text import listing, plural, printable

#: Trying a command costs a whole plan. With more source files than this, only the best command is offered.
_MOST_FILES_TRIED = 20_000
#: With up to this many source files, tables that are passed over are tried as labels even if no rule suspects them.
_ALWAYS_JOINED = 2000
_MOST_SUGGESTIONS, _MOST_NAMED = 4, 3
_IDENTIFIERS_READ, _LONGEST_IDENTIFIER = 2000, 100


@dataclass(frozen=True)
class _AuditResult:
    """What the audit found for one plan. ``prepared`` is None if there is no plan, or if it adds no rows."""

    planning: AdditionPlanner
    prepared: PreparedIngest | None
    #: The files that give rows, or values for rows.
    used: list[Source]
    #: The files that stop the ingest, each with its reason.
    suspects: dict[Source, str]
    #: The other files that are passed over, apart from litter. A notice names them.
    harmless: list[Source]
    #: The values of ``--labels`` that would use some of the suspects.
    label_suggestions: list[LabelSuggestion]

    def without_suspects(self, request: IngestRequest) -> IngestRequest:
        return ignoring(list(self.suspects), self.used, request)


def audited_addition(planning: AdditionPlanner, asked: IngestRequest) -> tuple[Addition | None, list[str]]:
    """Plan and audit the ingest. Return the rows that it adds, and the notices about the files that it passes over."""
    try:
        addition = planning.addition()
    except Undecided as error:
        if len(planning.given.sources) > _MOST_FILES_TRIED:
            raise
        result = _examine(planning, None, asked, trusts_fields=True)
        # The real data was passed over and the guess saw only side files, so its suggestions are of no use.
        if THE_DATA in result.suspects.values():
            raise Undecided(_problem(result, asked), _suggestions(result, asked)) from None
        raise Undecided(error.heading, _completed(error.suggestions, planning)) from None
    notices = audit(planning, addition, asked)
    return addition and replace(addition, prepared=replace(addition.prepared, interpretation=None)), notices


def _completed(suggestions: list[Suggestion], planning: AdditionPlanner) -> list[Suggestion]:
    """Add ``--labels`` and ``--ignore`` to the guess's suggestions, so that the audit will not stop them in turn."""
    has_strays, completed, errors = any(map(could_matter, planning.given.passed_over)), [], []
    for suggestion in suggestions:
        try:
            # The guess has already planned the suggestions that name their fields.
            is_tried = not has_strays and bool(suggestion.request.recipe.fields)
            request = suggestion.request if is_tried else _tried(suggestion.request, planning, takes_labels=True)[0]
            ignored = [glob for glob in request.recipe.ignore if glob not in suggestion.request.recipe.ignore]
            without = f", without {listing(map(printable, ignored), _MOST_NAMED)}" if ignored else ""
            completed.append(Suggestion(suggestion.description + without, request))
        except Undecided:
            completed.append(suggestion)
        except ZarrloaderError as error:
            errors.append(error)
    if errors and not completed:
        raise errors[0] from None
    return completed


def audit(planning: AdditionPlanner, addition: Addition | None, asked: IngestRequest) -> list[str]:
    """Raise ``Undecided`` if there are files that must not be passed over.

    Otherwise return a notice about the others.
    """
    result = _examine(planning, addition, asked, trusts_fields=True)
    if result.suspects:
        raise Undecided(_problem(result, asked), _suggestions(result, asked))
    harmless = result.harmless
    return [f"Passed over {plural(len(harmless), 'file')}: {_names(harmless)}."] if harmless else []


def _examine(
    planning: AdditionPlanner, addition: Addition | None, asked: IngestRequest, trusts_fields: bool
) -> _AuditResult:
    """Audit one plan. With ``trusts_fields``, fields that the user named are a deliberate choice of
    what to leave out.
    """
    prepared = addition.prepared if addition else None
    used, others = _used_and_passed_over(planning, prepared)
    chosen = _chosen_fields(planning, asked) if trusts_fields else {}
    # Naming variables that lie in separate files chooses those files, just as a pattern does.
    are_apart = bool(chosen and prepared and prepared.plan.recipe.shared_files is not None)
    if not others or file_patterns(chosen) or are_apart:
        return _AuditResult(planning, prepared, used, {}, others, [])

    identifiers = partial(_identifiers, prepared) if prepared else set
    suspects = suspects_among(others, PlannedSamples(used, _counts(planning, addition), identifiers))
    others = [file for file in others if suspects.get(file) != LITTER]
    suspects = {file: reason for file, reason in suspects.items() if reason != LITTER}
    if chosen:  # the user wants no further fields, but may want further samples, labels and splits
        suspects = {file: reason for file, reason in suspects.items() if reason.endswith((FORMAT, NAMES))}
    # Joining a table finds keys that the rules miss. With many files that is slow, so it then needs some reason.
    may_be_labels = suspects or len(used) <= _ALWAYS_JOINED or any(file.size > MOST_BYTES_SEARCHED for file in others)
    ways = _label_suggestions(others, planning, prepared, asked) if may_be_labels else []
    tables = {url for each in ways for url in each.used}
    suspects |= {file: NAMES for file in others if file.url in tables}
    return _AuditResult(planning, prepared, used, suspects, [file for file in others if file not in suspects], ways)


def _used_and_passed_over(
    planning: AdditionPlanner, prepared: PreparedIngest | None
) -> tuple[list[Source], list[Source]]:
    """Return the files that give rows or values, and those of the other files that need auditing."""
    used, others = list(planning.given.sources), list(planning.given.passed_over)
    if static := {file.source.url for file in planning.inventory.static_files} | planning.inventory.stored_static_files:
        taken = {*planning.inventory.stored_static_files, *prepared.plan.static_files} if prepared else static
        others = [file for file in (*others, *(each for each in used if each.url in static)) if file.url not in taken]
        used = [file for file in used if file.url not in static]
    if prepared and len(prepared.plan.sources) < len(prepared.inventory.files):
        planned = {source.url for source in prepared.plan.sources} | prepared.inventory.already_stored
        unplanned = {file.source.url for file in prepared.inventory.files} - planned
        others += [source for source in used if source.url in unplanned]
        used = [source for source in used if source.url not in unplanned]
    return used, without_packed_copies([file for file in others if file.size and could_matter(file)], used)


def _label_suggestions(
    files: list[Source], planning: AdditionPlanner, new: PreparedIngest | None, asked: IngestRequest
) -> list[LabelSuggestion]:
    """Return the ways in which these files could label the samples. An append gets none."""
    if planning.base is not None or not new or not new.interpretation:
        return []
    submissions = [each for each in planning.given.passed_over if is_a_submission(each.name)]  # they list test files
    return propose_labels(list(dict.fromkeys([*files, *submissions])), new.interpretation, asked)


def _chosen_fields(planning: AdditionPlanner, asked: IngestRequest) -> dict[str, str]:
    """Return the fields that the user named, in this call or in the first ingest. Guessed fields do not count."""
    if asked.recipe.fields or planning.narrowed is None:
        return dict(asked.recipe.fields)
    options = planning.narrowed.stored.record.options
    were_guessed = options is not None and not options.get("recipe", {}).get("fields")
    return {} if were_guessed else dict(planning.request.recipe.fields)


def _counts(planning: AdditionPlanner, addition: Addition | None) -> dict[int, str]:
    """Return the numbers of rows that a file of labels could have, each with the words for it in a message."""
    stored, new = planning.base.rows if planning.base else 0, addition.stream.rows if addition else 0
    splits = _rows_by_split(addition.prepared) if addition and not stored else {}
    counts = {rows: f"the split {printable(split)}" for split, rows in splits.items() if split}
    return counts | {new: "the new samples", stored + new: "the samples"}


def _rows_by_split(prepared: PreparedIngest | None) -> Counter[str | None]:
    rows: Counter[str | None] = Counter()
    for segment in prepared.plan.segments if prepared and prepared.plan.split_field else ():
        rows[segment.constants.get(SPLIT)] += segment.rows
    return rows


def _identifiers(prepared: PreparedIngest) -> set[str]:
    """Sample some rows, and return the short texts of each field whose values do not repeat there."""
    texts = {
        each.name for each in prepared.plan.fields if each.origin is FieldOrigin.VARIABLE and each.spec.dtype == TEXT
    }
    fields = [each for each in prepared.geometry.fields if each.name in texts and not each.spec.shape]
    found: set[str] = set()
    with suppress(SourceError):  # the ingest itself reports what it cannot read
        for slab in prepared.stream.samples(fields, _IDENTIFIERS_READ) if fields else ():
            for cells in (rows.to_dense().tolist() for rows in slab.values()):
                if len(set(cells)) == len(cells):
                    found.update(cell for cell in cells if cell and len(cell) < _LONGEST_IDENTIFIER)
    return {cell for cell in found if not cell.isdigit() or len(cell) > len("100000")}


def _problem(result: _AuditResult, asked: IngestRequest) -> str:
    """Write the error message, up to the commands."""
    by_reason = grouped(result.suspects, result.suspects.__getitem__)
    lines = [f"Files in {result.planning.given.root} would be passed over, and could be samples, labels or splits:"]
    lines += [f"  {reason}: {_names(files)}" for reason, files in by_reason.items()]
    not_read = {format: file for file in reversed(result.suspects) if (format := unread.by_name(file.url))}
    for format, file in not_read.items() if not result.label_suggestions else ():
        if format is not unread.JSON:
            lines.append(f"{printable(file.name)} is {format.name}, which zarrloader does not read. {format.advice}.")
    if any(file.contents.format == EDF for file in result.planning.inventory.files):
        lines.append("Leave tables of events out here, and give them to the loader, with zl.Patches(at=...).")
    if result.planning.base is None and not result.label_suggestions:
        lines.append("Labels and splits go in --labels, as a table that names each sample once.")
    elif result.planning.base is not None:
        lines.append(f"To give them to the rows of {asked.to}, use add-fields, or ingest again with --overwrite.")
    return "\n".join([*lines, "Nothing was written. The sources can be read"])


def _suggestions(result: _AuditResult, asked: IngestRequest) -> list[Suggestion]:
    """Return the commands to offer, the most useful first, and last the one that ignores the suspects.

    A command that adds files must keep all the fields and splits that the ingest has now.
    """
    is_small, ways = len(result.used) <= _MOST_FILES_TRIED, dict[str, Suggestion]()
    is_repeat = result.planning.base is not None and asked.mode is not Mode.APPEND
    fields, splits = _fields_and_splits(result.prepared)
    for suggestion, keeps_all in () if is_repeat else _candidates(result, asked):
        with suppress(ZarrloaderError):
            request, after = _tried(suggestion.request, result.planning, takes_labels=True)
            new_fields, new_splits = _fields_and_splits(after.prepared)
            urls = {file.url for file in after.used}
            uses_some = request.recipe.labels != asked.recipe.labels or any(f.url in urls for f in result.suspects)
            if uses_some and (not keeps_all or (new_fields >= fields and new_splits >= splits)):
                ways.setdefault(request.command(), suggestion._replace(request=request))
        if len(ways) == (_MOST_SUGGESTIONS if is_small else 1):
            break
    without = result.without_suspects(asked)
    if is_small and not is_repeat:
        with suppress(ZarrloaderError):
            without = _tried(without, result.planning, takes_labels=False)[0]
    # A control character in a file's name would be printed in another spelling, and the command would not find it.
    runnable = [suggestion for command, suggestion in ways.items() if printable(command) == command]
    return [*runnable, Suggestion(f"without those files (ignore={list(without.recipe.ignore)})", without)]


def _fields_and_splits(prepared: PreparedIngest | None) -> tuple[int, int]:
    return len(prepared.plan.fields) if prepared else 0, len(_rows_by_split(prepared))


def _candidates(result: _AuditResult, asked: IngestRequest) -> Iterator[tuple[Suggestion, bool]]:
    """Yield commands to try, each with whether it must keep all the fields and splits that the ingest has now."""
    for each in result.label_suggestions:
        yield Suggestion(each.description, asked.with_recipe(labels=each.labels)), False
    tables = {url for each in result.label_suggestions for url in each.used}
    by_ending = grouped((file for file in result.suspects if file.url not in tables), lambda file: ending_of(file.url))
    for files in list(by_ending.values())[:_MOST_SUGGESTIONS]:
        if result.suspects[files[0]].endswith(FORMAT) and not files[0].inside:
            sources = (*asked.sources, *_locations(files))
            yield Suggestion(f"with {_names(files)} too", replace(asked, sources=sources)), True
        for suggestion in _suggestions_with(files, result, asked)[:2]:
            yield suggestion._replace(description=f"with {_names(files)}: {suggestion.description}"), True
    if result.planning.base is None and THE_DATA in result.suspects.values():
        instead = ignoring(result.used, result.suspects, asked)
        yield Suggestion(f"with those files, and without {_names(result.used)}", instead), False


def _locations(files: list[Source]) -> list[str]:
    """Return these files as sources for a command, with one glob for a folder that has many of them."""
    folders = Counter(posixpath.dirname(file.url) for file in files)
    found = []
    for file in files:
        folder, ending = posixpath.dirname(file.url), file.url[without_compression(file.url).rfind(".") :]
        found.append(f"{folder}/*{ending}" if folders[folder] > _MOST_NAMED else file.url)
    return [location.removeprefix(os.getcwd() + "/") for location in dict.fromkeys(found)]


def _suggestions_with(files: list[Source], result: _AuditResult, asked: IngestRequest) -> list[Suggestion]:
    """Guess again with these files among the sources, and return the commands that would read them."""
    planning, urls = result.planning, {file.url for file in files}
    if planning.base is None and len(result.used) <= _MOST_FILES_TRIED:
        with suppress(ZarrloaderError):
            wider = replace(planning.given, sources=(*result.used, *files))
            inventory = shape_tables(read_headers(wider, asked, planning.executors), asked, None).inventory
            taken = tuple(file for file in inventory.files if file.source.url not in urls)
            further = [file for file in inventory.files if file.source.url in urls]
            return suggestions_with(replace(inventory, files=taken), further, asked)
    return []


def _names(files: Iterable[Source]) -> str:
    return listing((printable(file.name) for file in files), _MOST_NAMED)


def _tried(request: IngestRequest, first: AdditionPlanner, takes_labels: bool) -> tuple[IngestRequest, _AuditResult]:
    """Plan and audit a request, adding ``--labels`` or ``--ignore`` until it passes. Return it with the last result."""
    while True:
        planning = AdditionPlanner(list_sources(request), request, first.base, first.executors)
        result = _examine(planning, planning.addition(), request, trusts_fields=False)
        if not result.suspects:
            return request, result
        if takes_labels and result.label_suggestions and request.recipe.labels == first.request.recipe.labels:
            request = request.with_recipe(labels=result.label_suggestions[0].labels)
        elif (wider := result.without_suspects(request)) != request:
            request = wider
        else:
            raise SourceError(f"--ignore cannot leave out {_names(result.suspects)}. Move them to another folder.")
