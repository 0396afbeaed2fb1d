"""Traces which of today's splits came from which split of an earlier draw.

When rows are appended, ``ratios-2`` evens out the draw's ratios, so it has to count the rows that each of the draw's
splits has. Later rules may have changed those splits. A row that a later rule has divided further still counts for the
split that the draw gave it. A row that was moved or excluded does not count at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.model import Rule
from zarrloader.store.store import Store


class SplitAncestry(NamedTuple):
    """What has become of the splits of one draw."""

    #: For each of today's splits, the split of the draw that its rows came from.
    origins: dict[str, str]
    #: The later moves and exclusions, whose rows do not count.
    moves: list[Rule]


def trace_splits(store: Store, draw: Rule, earlier: Sequence[Rule]) -> SplitAncestry | None:
    """Follow the splits of ``draw`` through the ``earlier`` rules.

    None if they cannot be traced, as when two rules fill one split.
    """
    written = [rule for rule in earlier if rule.first_row == 0]
    alike = [number for number, rule in enumerate(written) if rule.core_keys == draw.core_keys]
    if not alike:
        return None
    before, after = written[: alike[-1]], written[alike[-1] + 1 :]

    if any(rule.places_all for rule in after):
        return None
    origins = _origins(store, draw, after, _foreign_splits(store, draw, before))
    moves = [rule for rule in after if rule.where or rule.rows]
    return None if origins is None else SplitAncestry(origins, moves)


def _foreign_splits(store: Store, draw: Rule, before: Sequence[Rule]) -> set[str]:
    """The splits that hold rows which the draw did not divide."""
    if not draw.divided_splits:
        return set()
    splits: set[str] = set()
    for rule in before:
        splits = _applied(store, rule, splits)
    return splits - set(draw.divided_splits)


def _origins(store: Store, draw: Rule, after: Sequence[Rule], foreign: set[str]) -> dict[str, str] | None:
    """Follow the draw's splits through the rules that divide them. None if rows of two origins meet in one."""
    origins = {name: name for name in draw.ratios or ()}
    for rule in after:
        if rule.where or rule.rows or rule.excludes:
            continue
        divided = {origins.pop(name) for name in rule.divided_splits if name in origins}
        if not divided:
            foreign = _applied(store, rule, foreign)
            continue
        if len(divided) > 1:
            return None
        (origin,) = divided
        for name in splits_made_by(store, rule):
            if origins.setdefault(name, origin) != origin:
                return None
    return None if foreign & origins.keys() else origins


def _applied(store: Store, rule: Rule, splits: set[str]) -> set[str]:
    """Given the splits that may have rows before a rule, those that may have rows after it."""
    if rule.places_all:
        return splits_made_by(store, rule)
    emptied = set() if rule.where or rule.rows else set(rule.divided_splits)
    return splits - emptied | splits_made_by(store, rule)


def splits_made_by(store: Store, rule: Rule) -> set[str]:
    """The splits in which a rule may put rows."""
    if rule.by:
        labels = read_labels(store, rule.by)
        return set(map(labels.name, range(len(labels))))
    if rule.kind == "to":
        return set() if rule.to is None else {rule.to}
    return set(rule.made_splits)
