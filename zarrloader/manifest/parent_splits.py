"""Makes a derived manifest, such as a fold, keep holding out its parent's test rows when rows are appended.

Both manifests repeat the same rule for the new rows, which mostly gives the same result. Once either has been edited it
may not, because ``ratios-2`` evens out the rows that each manifest has. The rules from here move the differing rows.
"""

from __future__ import annotations

import re

from zarrloader.manifest.draft import Draft, compute_splits
from zarrloader.manifest.model import Document, Rule, format_range
from zarrloader.manifest.versions import DEFAULT, Versions
from zarrloader.order.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import is_held_out


def without_fold(name: str) -> str:
    """A manifest's name without the ending that a fold has, as in default-fold3."""
    return re.sub(r"-fold\d+$", "", name)


def parents_first(name: str) -> tuple[bool, int]:
    """A sort key for manifest names that puts each parent before its folds, and default before all."""
    return name != DEFAULT, len(name)


def rules_that_follow_parent(store: Store, latest: Document, draft: Draft) -> tuple[Rule, ...]:
    """Moves for the appended rows that the parent holds out or excludes, and that ``draft`` would put elsewhere."""
    old_rows = latest.data.rows
    if latest.name == DEFAULT or old_rows == store.rows or not any(rule.divided_splits for rule in latest.rules):
        return ()
    versions = Versions.of(store)
    stem = without_fold(latest.name)
    parent = (stem != latest.name and versions.latest(stem)) or versions.resolve(DEFAULT)
    if parent.data.rows != store.rows:
        return ()
    members = {split: versions.members(parent, split) for split in parent.splits}
    # None stands for the excluded rows. An appended repository can bring some.
    kept_out: dict[str | None, RowSet] = {
        split: members[split] for split in latest.splits if split in members and is_held_out(split)
    }
    excluded = RowSet.from_ranges([(0, store.rows)]).without(RowSet.union(members.values()))
    if excluded.from_row(old_rows).count:
        kept_out[None] = excluded
    if not kept_out:
        return ()

    _, splits = compute_splits(store, versions, draft, store.rows)
    moves = []
    for split, held_out in kept_out.items():
        strays = held_out.intersection(RowSet.union(rows for name, rows in splits.items() if name != split))
        # With an old row among them, this split was never the parent's.
        if strays.count and strays.from_row(old_rows).count == strays.count:
            moves.append(Rule(rows=versions.put_rows(strays), to=split, over=format_range(old_rows, store.rows)))
    return tuple(moves)
