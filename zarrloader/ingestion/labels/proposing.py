"""Finds label tables and lists of splits among the files that an ingest passes over.

The audit prints the result as commands with ``--labels``. Tables that differ only in their split or number form a
"family", and are taken together. A "part" is one table that has been joined by itself.
"""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.label_files import label_urls
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.labels.join import JoinedLabels
from zarrloader.ingestion.labels.matching import without_any_extension
from zarrloader.ingestion.labels.one_table import JoinedTable, TableJoiner
from zarrloader.ingestion.labels.splits import split_in
from zarrloader.ingestion.labels.table import LabelTable, read_table, subject_of
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.sources.packing.layers import without_compression
from zarrloader.text import listing, natural_key

_TABLE = re.compile(r"(\.(csv|tsv|tab|txt|lst|list|jsonl?|ndjson|xlsx|xlsb?|ods|parquet|feather)|/text|/utt2spk)$")
_NO_TABLE = re.compile(r"/(readme[^/]*|licen[cs]e[^/]*\.txt|[^/]*(md5|sha-?(1|256|512|sum)|checksum)[^/]*)$")
#: If this many files of a family name no sample, the rest are not opened. More files than this are printed as a glob.
_FEW = 4
_MOST_SUGGESTIONS = 4
_FEW_ROWS = 100_000


class LabelSuggestion(NamedTuple):
    """One set of tables that could be given to ``--labels``."""

    description: str
    #: The whole value of ``--labels``, with the tables that were given already.
    labels: tuple[str, ...]
    #: The URLs of the files that this suggestion adds.
    used: frozenset[str]


def propose(
    passed_over: Sequence[Source],
    given: Sequence[LabelTable],
    joiner: TableJoiner,
    rows: int,
    join: Callable[[Sequence[LabelTable]], JoinedLabels],
    request: IngestRequest,
) -> list[LabelSuggestion]:
    """Return suggestions, the best first.

    Each has been joined together with the ``given`` tables, so it is known to work.
    """
    families = _families(passed_over, given, joiner, rows, request)

    def joins(tables: Sequence[LabelTable]) -> bool:
        with suppress(SourceError):
            return bool(join([*given, *tables]).columns)
        return False

    # Numbered tables that name different samples are parts of one. If they overlap they are folds or versions, and a
    # suggestion takes only one number.
    choices: list[list[JoinedTable]] = []
    for family in families:
        numbered = list(grouped(family, lambda part: re.sub("[^0-9]", "", part.table.name)).values())
        named = [set().union(*(part.numbers.tolist() for part in parts)) for parts in numbered]
        choices += [family] if len(set().union(*named)) == sum(map(len, named)) else numbered
    folders = {level.lower() for name in joiner.samples.names for level in name.split("/")[:-1]}
    choices.sort(key=lambda parts: _likeliest_first(parts, folders))

    suggestions: list[LabelSuggestion] = []
    for first in [choice for choice in choices if not choice[0].table.is_submission][: 2 * _MOST_SUGGESTIONS]:
        if len(suggestions) < _MOST_SUGGESTIONS and not any(
            first[0].table.url in suggestion.used for suggestion in suggestions
        ):
            taken = _together(first, choices, given, joins)
            if first in taken:
                suggestions.append(_suggestion(taken, request))
    return suggestions


def _families(
    passed_over: Sequence[Source], given: Sequence[LabelTable], joiner: TableJoiner, rows: int, request: IngestRequest
) -> list[list[JoinedTable]]:
    """Read the files that could be tables, and group those that name samples into families."""
    urls = ((file, without_compression(file.url.lower())) for file in passed_over)
    files = [file for file, url in urls if _TABLE.search(url) and not _NO_TABLE.search(url)]
    tables = []
    for alike in grouped(
        sorted(files, key=lambda file: natural_key(file.url)), lambda file: _family_key(file.url)
    ).values():
        found: list[LabelTable] = []
        for tried, file in enumerate(alike, 1):
            with suppress(SourceError):
                table = read_table(file, file.url, request.recipe.encoding)
                # Reading the identifiers of millions of rows is worth it only for a table that could name them.
                found += [table] if rows <= max(_FEW_ROWS, 20 * table.length) or joiner.names_files(table) else []
            if tried == _FEW < len(alike) and not any(_part(joiner, [table]) for table in found):
                break
        tables += found
    direct = [table for table in tables if _part(joiner, [table])]
    giving = [table for table in (*given, *direct) if _part(joiner, [table], convincing=False)][:_FEW]
    parts = [_part(joiner, [table]) or _part(joiner, [*giving, table]) for table in tables]
    families = list(grouped(filter(None, parts), lambda part: _family_key(part.table.url)).values())
    # train_labels.csv and test_files.csv belong together too.
    lone = [family[0] for family in families if len(family) == 1 and family[0].table.split]
    lone = [part for part in lone if not part.table.is_submission]
    if len({part.table.split for part in lone}) == len(lone) > 1:
        return [lone, *(family for family in families if family[0] not in lone)]
    return families


def _part(joiner: TableJoiner, tables: Sequence[LabelTable], convincing: bool = True) -> JoinedTable | None:
    """Join the tables, and return the last one's result. With ``convincing``, a match that may be chance gives None."""
    with suppress(SourceError):
        for part in joiner.parts(tables, among_others=True):
            keyed = part.keyed
            most_lines_fit = 2 * len(keyed.named) >= len(keyed.grid.lines)
            # A list of class folders with their meanings is no table of labels.
            is_a_legend = keyed.names_groups and not (part.header or part.table.split)
            says_something = bool(part.columns or part.table.split) and not is_a_legend
            is_convincing = says_something and (most_lines_fit or not keyed.by_numbers)
            if part.table.url == tables[-1].url and (is_convincing or not convincing):
                return part
    return None


def _family_key(url: str) -> tuple[str, ...]:
    """Return a key that is equal for the tables of one family."""
    *folders, name = url.split("/")
    shared = ("" if split_in(folder) or re.search("[0-9]", folder) else folder for folder in folders)
    return *shared, subject_of(without_any_extension(name)), posixpath.splitext(name)[1]


def _declares_splits(parts: Sequence[JoinedTable]) -> bool:
    return any(part.is_a_list for part in parts) or len({part.table.split for part in parts} - {""}) > 1


def _likeliest_first(parts: Sequence[JoinedTable], folders: set[str]) -> tuple[int, ...]:
    """Sort tables that declare splits first, since the others may lack lines for samples that are in no list.

    Next come those whose folder is named like the samples' folder, because VOC has a folder of lists for each task.
    """
    task = posixpath.basename(posixpath.dirname(parts[0].table.url)).lower()
    is_for_these = any(folder.startswith(task) for folder in folders)
    named = len(set().union(*(part.numbers.tolist() for part in parts)))
    return not _declares_splits(parts), not is_for_these, -named, len(parts[0].table.subject)


def _together(
    first: list[JoinedTable],
    choices: list[list[JoinedTable]],
    given: Sequence[LabelTable],
    joins: Callable[[Sequence[LabelTable]], bool],
) -> list[list[JoinedTable]]:
    """Return ``first`` and every other family that can be joined along with it.

    The list is gone through twice, because a family that fails may only need one that comes later.
    """
    taken: list[list[JoinedTable]] = []
    others = [choice for choice in choices if choice is not first]
    submissions = [choice for choice in others if choice[0].table.is_submission]
    for choice in [first, *others, first, *others]:
        dividing = [parts[0].table for parts in taken if _declares_splits(parts)]
        dividing += given if len({table.split for table in given} - {""}) > 1 else []
        # A second set of lists belongs to another task or fold. Tables of labels may repeat the same splits, though.
        is_beside = any(_family_key(table.url)[:-2] == _family_key(choice[0].table.url)[:-2] for table in dividing)
        adds_labels = all(part.columns and (part.header or is_beside) for part in choice)
        is_rival = bool(dividing) and _declares_splits(choice) and not adds_labels
        if choice not in taken and choice not in submissions and not is_rival:
            for attempt in ([choice], [choice, *submissions[:1]]):
                if joins([part.table for parts in (*taken, *attempt) for part in parts]):
                    taken += attempt
                    submissions = [] if len(attempt) > 1 else submissions
                    break
    return taken


def _suggestion(taken: Sequence[Sequence[JoinedTable]], request: IngestRequest) -> LabelSuggestion:
    labels = [location for parts in taken for location in _locations([part.table.url for part in parts], request)]
    kinds = {"splits" if part.is_a_list else "labels" for parts in taken for part in parts}
    description = f"with the {' and '.join(sorted(kinds))} in {listing(map(posixpath.basename, labels), 3)}"
    used = frozenset(part.table.url for parts in taken for part in parts)
    return LabelSuggestion(description, (*request.recipe.labels, *labels), used)


def _locations(urls: Sequence[str], request: IngestRequest) -> Iterator[str]:
    """Return the URLs as a person would type them: relative to the current folder, and many as one glob."""
    if len(urls) > _FEW:
        levels = []
        for names in zip(*(url.split("/") for url in urls)):
            ending = os.path.commonprefix([name[::-1] for name in names])[::-1].lstrip("0123456789")  # noqa: RUF071
            levels.append(glob.escape(names[0]) if len(set(names)) == 1 else f"*{glob.escape(ending)}")
        if label_urls([pattern := "/".join(levels)], request.storage_options) == set(urls):
            urls = [pattern]
    return (url.removeprefix(os.getcwd() + "/") for url in urls)
