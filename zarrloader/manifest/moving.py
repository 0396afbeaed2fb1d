"""Carries out ``move``, ``exclude`` and ``revert``. Each commits a version that changes where some rows are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from zarrloader.arrays import distinct
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.appending import edit_newest
from zarrloader.manifest.assignment import Assignment
from zarrloader.manifest.commit import commit
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.draft import Draft, describe
from zarrloader.manifest.model import Document, Rule, format_range, parse_range
from zarrloader.manifest.parsing import condition_list, make_rule
from zarrloader.manifest.versions import Versions
from zarrloader.store.store import Store
from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES, notice, suggest

RowsOption = str | slice | Iterable[int | str]


@dataclass(frozen=True)
class MoveRequest:
    """The arguments of ``move`` or ``exclude``, unchecked."""

    #: The split to move the rows to. None excludes them from every split.
    to: str | None
    where: str | Iterable[str] | None
    rows: RowsOption | None
    message: str | None


def commit_move(manifest: CommittedManifest, request: MoveRequest) -> CommittedManifest:
    manifest.require_committed()
    rule = _move_rule(request, manifest.store.rows)
    if rule is None:
        return manifest

    def draft(store: Store, latest: Document | None) -> Draft:
        assert latest is not None
        needed = _what_is_left_to_do(store, latest, rule)
        if needed and manifest.pinned and latest.version != manifest.version:
            raise ManifestError(
                f"{manifest.ref} is stale: newer versions would be lost. "
                f"Edit {manifest.name} without a number or id, or revert to this version first."
            )
        return Draft.after(latest, needed, describe(rule), request.message)

    edited = _commit_next(manifest, draft)
    for split in manifest.split_rows.keys() - edited.split_rows.keys():
        notice(f"The split {split!r} is now empty, so {edited.ref} no longer has it.")
    # An unusual name may be a typing mistake.
    if request.to is not None and request.to not in {*manifest.split_rows, *TRAINING_NAMES, *EVALUATION_NAMES}:
        notice(f"{request.to!r} is a new split. If that was not meant: {suggest(request.to, manifest.split_rows)}")
    return edited


def _what_is_left_to_do(store: Store, latest: Document, rule: Rule) -> list[Rule]:
    """The rules that a move still has to add, which are none if the same move was made before and still holds.

    A repeated move takes back the rows that later moves have put elsewhere. It leaves alone the rows that later splits
    have divided further.
    """
    written = [each for each in latest.rules if each.first_row == 0]
    said = (rule.where, rule.rows, rule.to, None, None)
    same = [n for n, old in enumerate(written) if (old.where, old.rows, old.to, old.within, old.as_of) == said]
    if not same:
        return [rule]
    old, *later = written[same[-1] :]
    if not rule.excludes and any(each.places_all for each in later):
        return [rule]
    elsewhere = [each for each in later if each.kind == "to" and each.to != rule.to]
    if not elsewhere:
        return []
    assignment = Assignment(store, store.rows, {}, 0)
    taken = assignment.selection(old) & reduce(np.logical_or, map(assignment.selection, elsewhere))
    if not taken.any():
        return []
    if rule.excludes or all(each.kind == "to" for each in later):
        return [rule]
    return [make_rule(rows=row_ranges(np.flatnonzero(taken), store.rows), to=rule.to)]


def commit_revert(manifest: CommittedManifest, message: str | None) -> CommittedManifest:
    manifest.require_committed()

    def draft(store: Store, _: Document | None) -> Draft:
        # It is read again, since rows may have been erased from it meanwhile.
        document = Versions.of(store).load(manifest.name, manifest.version)
        return Draft.after(document, [], f"revert to {manifest.ref}", message)

    return _commit_next(manifest, draft)


def _commit_next(manifest: CommittedManifest, draft: Callable[[Store, Document | None], Draft]) -> CommittedManifest:
    def edit(store: Store) -> CommittedManifest:
        return CommittedManifest(store, commit(store, Versions.of(store), manifest.name, partial(draft, store)))

    return edit_newest(manifest.store, edit)


def _move_rule(request: MoveRequest, total: int) -> Rule | None:
    """The rule for a request.

    None if its list of rows is empty, as that of ``duplicates`` is once they are excluded.
    """
    conditions = condition_list(request.where)
    if conditions is None and request.rows is None:
        raise UsageError("Name the rows with --where CONDITION or --rows 10-19,40.")
    ranges = None if request.rows is None else row_ranges(request.rows, total)
    return None if ranges == [] else make_rule(where=conditions, rows=ranges, to=request.to)


def row_ranges(rows: RowsOption, total: int) -> list[str]:
    """Turn the option ``rows`` into ranges such as "10-19". ``total`` is the number of rows, which a slice needs."""
    if isinstance(rows, slice):
        rows = range(*rows.indices(total))
    items: list[Any] = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str) else [rows]
    if not items or items == [""]:
        return []
    if all(isinstance(item, str) for item in items):
        ranges = ",".join(items).split(",")
        return [format_range(*parse_range(text.strip())) for text in ranges]
    numbers = np.asarray(items)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise UsageError('rows takes row numbers from 0 up, or ranges such as "10-19,40".')
    numbers = distinct(numbers)
    gaps = np.flatnonzero(np.diff(numbers) > 1) + 1
    return [format_range(int(run[0]), int(run[-1]) + 1) for run in np.split(numbers, gaps)]
