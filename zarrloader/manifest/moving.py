"""``move``, ``exclude`` and ``revert``: versions that change where some rows are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zarrloader.arrays import distinct
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.appending import on_newest
from zarrloader.manifest.commit import Drafter, commit
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.draft import Draft, describe
from zarrloader.manifest.model import Document, Rule, format_range, parse_range
from zarrloader.manifest.parsing import condition_list, make_rule
from zarrloader.store.store import Store
from zarrloader.text import notice, suggest

RowsOption = str | slice | Iterable[int | str]


@dataclass(frozen=True)
class MoveRequest:
    #: None takes the rows out of every split.
    to: str | None
    where: str | Iterable[str] | None
    rows: RowsOption | None
    message: str | None


def commit_move(manifest: CommittedManifest, request: MoveRequest) -> CommittedManifest:
    manifest.require_committed()
    rule = _move_rule(request, manifest.store.rows)

    def draft(latest: Document | None) -> Draft:
        if latest is None or (manifest.pinned and latest.version != manifest.version):
            raise ManifestError(
                f"{manifest.ref} is stale: newer versions would be lost. "
                f"Edit {manifest.name} without a number or id, or revert to this version first."
            )
        return Draft.after(latest, [rule], describe(rule), request.message)

    edited = _commit_next(manifest, draft)
    for split in manifest.split_rows.keys() - edited.split_rows.keys():
        notice(f"The split {split!r} is now empty, so {edited.ref} no longer has it.")
    if request.to is not None and request.to not in manifest.split_rows:
        notice(f"{request.to!r} is a new split. If that was not meant: {suggest(request.to, manifest.split_rows)}")
    return edited


def commit_revert(manifest: CommittedManifest, message: str | None) -> CommittedManifest:
    manifest.require_committed()
    draft = Draft.after(manifest.document, [], f"revert to {manifest.ref}", message)
    return _commit_next(manifest, lambda _: draft)


def _commit_next(manifest: CommittedManifest, draft: Drafter) -> CommittedManifest:
    def edit(store: Store) -> CommittedManifest:
        return CommittedManifest(store, commit(store, manifest.versions, manifest.name, draft))

    return on_newest(manifest.store, edit)


def _move_rule(request: MoveRequest, total: int) -> Rule:
    conditions = condition_list(request.where)
    if conditions is None and request.rows is None:
        raise UsageError("Name the rows with --where CONDITION or --rows 10-19,40.")
    ranges = None if request.rows is None else _row_ranges(request.rows, total)
    return make_rule(where=conditions, rows=ranges, to=request.to)


def _row_ranges(rows: RowsOption, total: int) -> list[str]:
    if isinstance(rows, slice):
        rows = range(*rows.indices(total))
    items: list[Any] = [rows] if isinstance(rows, str) else list(rows)
    if items and all(isinstance(item, str) for item in items):
        ranges = ",".join(items).split(",")
        return [format_range(*parse_range(text.strip())) for text in ranges]
    numbers = np.asarray(items)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise UsageError('rows takes one or more row numbers from 0 up, or ranges such as "10-19,40".')
    numbers = distinct(numbers)
    gaps = np.flatnonzero(np.diff(numbers) > 1) + 1
    return [format_range(int(run[0]), int(run[-1]) + 1) for run in np.split(numbers, gaps)]
