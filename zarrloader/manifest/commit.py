"""Compute a manifest's splits and epochs from its rules, and commit it as the next version."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from zarrloader.errors import ManifestError, StoreError, UsageError
from zarrloader.manifest.model import FORMAT, MOST_SPLITS, Document, Order, Rule, format_range, parse_range, seal
from zarrloader.manifest.recipe import choose_order, spread
from zarrloader.manifest.rules import Assignment
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.order import epoch_seed
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.catalogue import Snapshot
from zarrloader.store.store import Store

RECORDED_EPOCHS = 10


@dataclass(frozen=True)
class Draft:
    """A version to be. ``base`` is a committed version whose stored rows may be built on."""

    rules: list[Rule]
    order: Order
    message: str
    epochs: int = RECORDED_EPOCHS
    base: Document | None = None
    #: How many rows the rules were written for, if the store has grown since.
    written_for: int | None = None
    #: The file that the rules came from, for errors.
    origin: str | None = None

    @classmethod
    def after(cls, base: Document, rules: list[Rule], message: str) -> Draft:
        return cls([*base.rules, *rules], base.order, message, base.recorded, base, base.data.rows)


def check_data(store: Store, document: Document, origin: str) -> None:
    if Snapshot(document.data.rows, document.data.id) not in store.catalogue.history:
        raise ManifestError(
            f"{origin}: data.id names other data ({document.data.rows:,} rows, id {document.data.id}) than "
            f"{store.storage.url} holds ({store.rows:,} rows, id {store.id}). Ingest the same files with "
            "the same options, or export a manifest of this repository."
        )


def _completed(rule: Rule, rows: int) -> Rule:
    filled: dict[str, Any] = {"over": format_range(0, rows)}
    if rule.draws:
        filled |= {"seed": 0, "algorithm": "ratios-1"}
    return Rule(**rule.plain() | {key: value for key, value in filled.items() if getattr(rule, key) is None})


def _extensions(rules: list[Rule], old: int, new: int) -> list[Rule]:
    """The rules that reached the old last row, once more for the appended rows."""
    reaching = [rule for rule in rules if not rule.rows and parse_range(rule.over or "")[1] == old]
    return [Rule.model_validate(rule.plain() | {"over": format_range(old, new)}) for rule in reaching]


def compute_splits(store: Store, versions: Versions, draft: Draft) -> tuple[list[Rule], dict[str, RowSet]]:
    base, old_rows = draft.base, draft.written_for or store.rows
    # Rules without a range were written just now, for all the rows. They go last.
    fresh = next((i for i, rule in enumerate(draft.rules) if rule.over is None), len(draft.rules))
    if any(rule.over for rule in draft.rules[fresh:]):
        fresh = len(draft.rules)
    settled = [_completed(rule, old_rows) for rule in draft.rules[:fresh]]
    added = _extensions(settled, old_rows, store.rows) if old_rows < store.rows else []
    rules = [*settled, *added, *(_completed(rule, store.rows) for rule in draft.rules[fresh:])]

    done, stored = 0, {}
    if base and rules[: len(base.rules)] == base.rules:
        # Stored rows cannot tell excluded from never placed, which only a draw over all rows must know.
        rest = rules[len(base.rules) :]
        if all(rule.kind == "to" or rule.within or rule in added for rule in rest):
            try:
                done, stored = (len(base.rules), {split: versions.members(base, split) for split in base.splits})
            except ManifestError:
                if draft.origin is None:
                    raise
    assignment = Assignment(store, store.rows, stored, base.data.rows if base and done else 0)
    for number, rule in enumerate(rules[done:], done):
        for_appended = parse_range(rule.over or "")[0] in (rows for rows, _ in store.catalogue.history)
        try:
            assignment.apply(rule, strict=not for_appended and not (base and rule in base.rules))
        except (ManifestError, UsageError) as error:
            if draft.origin is None:
                raise
            raise ManifestError(f"{draft.origin}: rules[{number}]: {error}") from None
    splits = assignment.splits()
    if not 0 < len(splits) <= MOST_SPLITS:
        raise ManifestError(
            f"The rules leave rows in {len(splits):,} splits; a manifest needs 1 to {MOST_SPLITS:,}. "
            "Nothing was changed."
        )
    return rules, splits


def _build(store: Store, versions: Versions, name: str, latest: Document | None, draft: Draft) -> Document:
    rules, splits = compute_splits(store, versions, draft)

    def record(split: str, number: int) -> dict[str, Any]:
        epoch = spread(draft.order, splits[split], split, number)
        return {
            "epoch": number,
            "seed": epoch_seed(draft.order.seed, split, number),
            "blocks": versions.put_blocks(name, epoch.blocks()),
            "sha256": epoch.digest(),
        }

    parent = latest.version if latest else None
    content = {
        "format": FORMAT,
        "name": name,
        "version": (parent or 0) + 1,
        "parent": parent,
        "message": draft.message,
        "data": {"id": store.id, "rows": store.rows},
        "rules": [rule.plain() for rule in rules],
        "order": draft.order.plain(),
        "splits": {split: versions.put_members(name, members).plain() for split, members in splits.items()},
        "epochs": {split: [record(split, number) for number in range(draft.epochs)] for split in splits},
    }
    return Document.model_validate(content | {"sha256": seal(content)})


def commit(store: Store, versions: Versions, name: str, make: Callable[[Document | None], Draft]) -> Document:
    """Commit the draft that ``make`` derives from the latest version, again if another writer was first."""
    for attempt in range(200):
        store.check_current()
        latest = versions.latest(name)
        document = _build(store, versions, name, latest, make(latest))
        if versions.create(document):
            return document
        time.sleep(random.Random().uniform(0, min(0.5, 0.005 * 2 ** min(attempt, 10))))
    raise StoreError(f"Other writers keep committing to {name}, so this change was not made. Try again.")


def commit_first(store: Store, versions: Versions, declared: str | None) -> None:
    """``default@1``: the splits that the sources declare in a field, or one split of everything."""
    rule = Rule(by=declared, declared=True) if declared else Rule(to="all")
    versions.create(_build(store, versions, "default", None, Draft([rule], choose_order(store), "ingest")))


def commit_appended(store: Store, versions: Versions) -> None:
    """Give every manifest that lacks the newest rows a version that places them."""

    def extended(latest: Document | None) -> Draft:
        assert latest is not None
        draft = Draft.after(latest, [], "")
        return replace(draft, message=f"append {store.rows - latest.data.rows:,} rows")

    for name, numbers in versions.list().items():
        if versions.load(name, max(numbers)).data.rows < store.rows:
            commit(store, versions, name, extended)
