"""Stops an ingest whose files hold the same rows twice. ``guesser`` checks this when no field was named.

The two cases are a file of all rows beside its parts, and the folds of a cross-validation. In both, test rows would
also be stored as training rows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from heapq import nlargest

from zarrloader.ingestion.discover.ignoring import ignoring
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.words import split_words, words_in
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.hdf5.unreadable import UnreadableArray
from zarrloader.text import listing

_WORDS_FOR_ALL = frozenset({"all", "full", "total", "whole", "complete", "combined", "merged"})
_FOLD = re.compile(r"fold[-_]?([0-9]+)", re.IGNORECASE)
#: A command names up to this many files as its sources. For more, it leaves out the others with ``--ignore``.
_MOST_FILES_NAMED = 64
#: A whole is longer than any of its parts, so only this many of the longest files are tested for being one.
_MOST_WHOLES_TRIED = 64


def refuse_overlaps(inventory: Inventory, request: IngestRequest) -> None:
    _refuse_whole_beside_parts(inventory.files, request)
    _refuse_folds(inventory.files, request)


def _refuse_whole_beside_parts(files: Sequence[SourceFile], request: IngestRequest) -> None:
    if not (wholes := _find_wholes(files)):
        return
    names = listing((file.source.name for file in wholes), 4)
    problem = f"There are as many rows in {names} as in the other files together, which would store each row twice."
    urls = {file.source.url for file in wholes}
    parts = Suggestion("the parts", _only([file for file in files if file.source.url not in urls], files, request))
    if obstacle := next(_obstacles(wholes), None):
        raise Undecided(f"{problem} The whole cannot be read: {obstacle}. Or take", [parts])
    raise Undecided(f"{problem} Choose one:", [parts, Suggestion("the whole", _only(wholes, files, request))])


def _refuse_folds(files: Sequence[SourceFile], request: IngestRequest) -> None:
    """Stop if several numbered folds each have several splits. Folds without splits do not overlap."""
    folds: dict[str, list[SourceFile]] = {}
    for file in files:
        if fold := _FOLD.search(file.source.name):
            folds.setdefault(fold[1], []).append(file)
    if sum(len(split_words(file.source.name for file in own)) > 1 for own in folds.values()) > 1:
        number, first = next(iter(folds.items()))
        heading = (
            "The files look like the folds of a cross-validation. Joined, each test row would also be a training row. "
            "Ingest one, and make folds with `zarrloader split --folds`, or name the fields with --field to take all:"
        )
        raise Undecided(heading, [Suggestion(f"fold {number}", _only(first, files, request))])


def _only(chosen: Sequence[SourceFile], files: Sequence[SourceFile], request: IngestRequest) -> IngestRequest:
    """Return the request for only the ``chosen`` ones among the files."""
    if len(chosen) <= _MOST_FILES_NAMED:
        return replace(request, sources=tuple(file.source.url for file in chosen))
    urls = {file.source.url for file in chosen}
    others = [source for source, _ in files if source.url not in urls]
    return ignoring(others, [source for source, _ in chosen], request)


def _obstacles(files: Iterable[SourceFile]) -> Iterator[str]:
    """Yield the causes that would stop an ingest of these files, such as a virtual dataset in an archive."""
    for _, contents in files:
        yield from (
            variable.data.cause for variable in contents.variables if isinstance(variable.data, UnreadableArray)
        )
        yield from (f"{item.name}: {item.reason}" for item in contents.skipped if item.needed)


def _find_wholes(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the files that are as long as their namesakes together, as X.npy is beside X_train.npy and X_test.npy."""
    # There may be millions of files, but most share a header, and usually none is twice as long as another.
    distinct = {id(file.contents): file for file in files}
    shapes = {key: shape for key, file in distinct.items() if (shape := _largest_shape(file))}
    least = 2 * min((shape[0] for shape in shapes.values()), default=0)
    if all(shape[0] < least for shape in shapes.values()):
        return []
    arrays = [(file, shapes[id(file.contents)]) for file in files if id(file.contents) in shapes]
    by_split = grouped(arrays, lambda each: bool(split_words([each[0].source.name])))
    words_of, wholes = cache(words_in), set()
    for file, shape in nlargest(_MOST_WHOLES_TRIED, by_split.get(False, []), key=lambda each: each[1][0]):
        words = words_of(file.source.name)
        stem = words - _WORDS_FOR_ALL
        # The parts of X_all.npy may have any names with an X. Those of a plain X.npy must be named as splits.
        lengths = [
            own[0]
            for other, own in (arrays if words & _WORDS_FOR_ALL else by_split.get(True, []))
            if other is not file and own[1:] == shape[1:] and stem <= words_of(other.source.name)
        ]
        if len(lengths) > 1 and sum(lengths) == shape[0]:
            wholes.add(file.source.url)
    return [file for file in files if file.source.url in wholes]


def _largest_shape(file: SourceFile) -> tuple[int, ...]:
    shapes = [variable.data.shape for variable in file.contents.variables]
    return max(shapes, key=math.prod, default=())
