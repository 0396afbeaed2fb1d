"""Commit a draft as the next version of a manifest."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

from zarrloader.errors import StoreError
from zarrloader.manifest.draft import Draft, compute_splits
from zarrloader.manifest.every_row import ALL
from zarrloader.manifest.model import Document, Rule, seal
from zarrloader.manifest.order import choose_order
from zarrloader.manifest.planner import Planner
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store

#: A writer that loses a race pauses for a random time, under a limit that doubles, so that rivals drift apart.
_ATTEMPTS = 200
_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.5


def record_epochs(versions: Versions, name: str, planner: Planner, count: int) -> list[dict[str, Any]]:
    """The records of a split's first epochs in the manifest ``name``."""
    records = []
    for number in range(count):
        epoch = planner.shuffled(number)
        blocks = versions.put_blocks(name, epoch.blocks())
        records.append({"epoch": number, "seed": planner.seed_of(number), "blocks": blocks, "sha256": epoch.digest()})
    return records


def _build(store: Store, versions: Versions, name: str, latest: Document | None, draft: Draft) -> Document:
    rules, splits = compute_splits(store, versions, draft)

    def records(split: str, members: RowSet) -> list[dict[str, Any]]:
        return record_epochs(versions, name, Planner(draft.order, members, split), draft.epochs)

    parent = latest.version if latest else None
    content = {
        "format": draft.order.least_format,
        "name": name,
        "version": (parent or 0) + 1,
        "parent": parent,
        "message": draft.message,
        "data": {"id": store.id, "rows": store.rows},
        "rules": [rule.plain() for rule in rules],
        "order": draft.order.plain(),
        "splits": {split: versions.put_members(name, members).plain() for split, members in splits.items()},
        "epochs": {split: records(split, members) for split, members in splits.items()},
    }
    return Document.model_validate(content | {"sha256": seal(content)})


def commit(store: Store, versions: Versions, name: str, make: Callable[[Document | None], Draft]) -> Document:
    """Commit the draft that ``make`` derives from the latest version, again if another writer was first."""
    for attempt in range(_ATTEMPTS):
        store.check_current()
        latest = versions.latest(name)
        document = _build(store, versions, name, latest, make(latest))
        if versions.create(document):
            return document
        longest = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2**attempt)
        time.sleep(random.Random().uniform(0, longest))
    raise StoreError(f"Other writers keep committing to {name}, so this change was not made. Try again.")


def commit_first(store: Store, versions: Versions, declared: str | None) -> None:
    """``default@1``: the splits that the sources declare in a field, or one split of everything."""
    rule = Rule(by=declared, declared=True) if declared else Rule(to=ALL)
    draft = Draft([rule], choose_order(store), "ingest")
    versions.create(_build(store, versions, "default", None, draft))


def commit_appended(store: Store, versions: Versions) -> None:
    """Give every manifest that lacks the newest rows a version that places them."""

    def extended(latest: Document | None) -> Draft:
        assert latest is not None
        return Draft.after(latest, [], f"append {store.rows - latest.data.rows:,} rows")

    for name, numbers in versions.list().items():
        if versions.load(name, max(numbers)).data.rows < store.rows:
            commit(store, versions, name, extended)
