"""Stops an ingest whose files hold the same rows twice. ``guesser`` checks this when no field was named.

The two cases are a file of all rows beside its parts, and the folds of a cross-validation. In both, test rows would
also be stored as training rows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.suggestions import Suggestion, Undecided
from zarrloader.ingestion.guess.words import split_words, words_in
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.hdf5.unreadable import UnreadableArray
from zarrloader.text import listing

_WORDS_FOR_ALL = frozenset({"all", "full", "total", "whole", "complete", "combined", "merged"})
_FOLD = re.compile(r"fold[-_]?([0-9]+)", re.IGNORECASE)
#: With more files than this, the check is skipped. The commands that it offers name every file.
_MOST_FILES = 64


def refuse_overlaps(inventory: Inventory, request: IngestRequest) -> None:
    files = inventory.files
    if len(files) > _MOST_FILES:
        return

    def only(description: str, chosen: Iterable[SourceFile]) -> Suggestion:
        return Suggestion(description, replace(request, sources=tuple(file.source.url for file in chosen)))

    if wholes := [file for file in files if _is_a_whole(file, files)]:
        parts = [file for file in files if file not in wholes]
        names = listing((file.source.name for file in wholes), 4)
        problem = f"{names}: as many rows as in the other files together, which would store each row twice."
        if obstacle := next(_obstacles(wholes), None):
            heading = f"{problem} The whole cannot be read: {obstacle}. Or take"
            raise Undecided(heading, [only("the parts", parts)])
        raise Undecided(f"{problem} Choose one:", [only("the parts", parts), only("the whole", wholes)])

    folds = {file.source.name: _FOLD.search(file.source.name) for file in files}
    splits_of: dict[str, set[str]] = {}
    for name, fold in folds.items():
        if fold:
            splits_of.setdefault(fold[1], set()).update(split_words([name]))
    if sum(len(splits) > 1 for splits in splits_of.values()) > 1:
        first = next(iter(splits_of))
        in_first = [file for file in files if (fold := folds[file.source.name]) and fold[1] == first]
        heading = (
            "The files look like the folds of a cross-validation. Joined, each test row would also be a training row. "
            "Ingest one, and make folds with `zarrloader split --folds`, or name the fields with --field to take all:"
        )
        raise Undecided(heading, [only(f"fold {first}", in_first)])


def _obstacles(files: Iterable[SourceFile]) -> Iterator[str]:
    """Yield the causes that would stop an ingest of these files, such as a virtual dataset in an archive."""
    for _, contents in files:
        yield from (
            variable.data.cause for variable in contents.variables if isinstance(variable.data, UnreadableArray)
        )
        yield from (f"{item.name}: {item.reason}" for item in contents.skipped if item.needed)


def _is_a_whole(file: SourceFile, files: Iterable[SourceFile]) -> bool:
    """Whether a file is as long as its namesakes together, as X.npy is beside X_train.npy and X_test.npy."""
    name, shape = file.source.name, _largest_shape(file)
    if not shape or split_words([name]):
        return False
    called_all = bool(words_in(name) & _WORDS_FOR_ALL)
    stem = words_in(name) - _WORDS_FOR_ALL
    kin = (other for other in files if other is not file and stem <= words_in(other.source.name))
    shapes = [_largest_shape(other) for other in kin if called_all or split_words([other.source.name])]
    lengths = [other[0] for other in shapes if other and other[1:] == shape[1:]]
    return len(lengths) > 1 and sum(lengths) == shape[0]


def _largest_shape(file: SourceFile) -> tuple[int, ...]:
    shapes = [variable.data.shape for variable in file.contents.variables]
    return max(shapes, key=math.prod, default=())
