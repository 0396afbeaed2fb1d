"""A version to be, and the splits that its rules give."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.assignment import Assignment
from zarrloader.manifest.conditions import fields_of
from zarrloader.manifest.model import MOST_SPLITS, Document, Order, Rule, format_range, has_many_appends, parse_range
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import listing

RECORDED_EPOCHS = 10
#: ratios-1 divides single rows to within one, which is a drift worth mending only in an append of fewer than this.
_FEW_ROWS = 100


@dataclass(frozen=True)
class Draft:
    rules: list[Rule]
    order: Order
    #: What it does, for the log.
    description: str
    epochs: int = RECORDED_EPOCHS
    #: A committed version whose stored splits may be built on.
    base: Document | None = None
    #: How many rows the rules were written for, if the store has grown since.
    written_for: int | None = None
    #: The file that the rules came from, for errors.
    origin: str | None = None
    #: The id of the data that those rules were written for, if fields may have been replaced since.
    written_on: str | None = None
    #: Whether it changes nothing but to follow the store, which has gained rows or fields.
    only_follows: bool = False
    #: Whether its rules have been accepted elsewhere, so that they need not have any effect here.
    proven: bool = False
    #: A person's own words, which take the description's place.
    message: str | None = None

    @classmethod
    def after(cls, base: Document, rules: list[Rule], description: str, message: str | None = None) -> Draft:
        return cls(
            rules=[*base.rules, *rules],
            order=base.order,
            description=description,
            epochs=base.recorded_epochs,
            base=base,
            written_for=base.data.rows,
            written_on=base.data.id,
            message=message,
        )


def compute_splits(store: Store, versions: Versions, draft: Draft, rows: int) -> tuple[list[Rule], dict[str, RowSet]]:
    """The draft's rules with everything filled in, and the splits that they make of the store's first ``rows``."""
    rules, extensions = _complete_rules(replace(draft, rules=_pinned(store, draft)), rows)
    base, stored = draft.base, _splits_to_build_on(versions, draft, rules, extensions)
    applied, placed = (len(base.rules), base.data.rows) if base and stored else (0, 0)
    if stored and applied == len(rules) and placed == rows:  # as when only a field is added
        return rules, stored
    assignment = Assignment(store, rows, stored, placed)
    for number in range(applied, len(rules)):
        try:
            rule, earlier = rules[number], rules[:number]
            assignment.apply(rule, earlier, strict=not draft.proven and _just_written(rule, earlier, draft.base))
        except (ManifestError, UsageError) as error:
            if draft.origin is None:
                raise
            raise ManifestError(f"{draft.origin}: rules[{number}]: {error}") from None
    splits = assignment.splits()
    if not 0 < len(splits) <= MOST_SPLITS:
        subject = f"{draft.origin}: the" if draft.origin else "The"
        raise ManifestError(
            f"{subject} rules leave rows in {len(splits):,} splits; a manifest needs 1 to {MOST_SPLITS:,}. "
            "Nothing was changed."
        )
    return rules, splits


def fields_used_by(rule: Rule) -> set[str]:
    return {*filter(None, (rule.by, rule.stratify, rule.group)), *fields_of(rule.where or rule.holdout or [])}


def _pinned(store: Store, draft: Draft) -> list[Rule]:
    """A rule that has been applied keeps the values that it went by, so that applying it again moves no row."""
    if draft.written_on is None or (then := store.as_of(draft.written_on)) is store:
        return draft.rules
    replaced = {name for name in then.fields if then.edition(name) != store.edition(name)}

    def pin(rule: Rule) -> Rule:
        if rule.over is None or rule.as_of is not None or not fields_used_by(rule) & replaced:
            return rule
        return Rule.model_validate(rule.plain() | {"as_of": draft.written_on})

    return list(map(pin, draft.rules))


def _complete_rules(draft: Draft, rows: int) -> tuple[list[Rule], list[Rule]]:
    """All the rules, and those among them that were added for appended rows."""
    old_rows = draft.written_for or rows
    # Rules without a range at the end of the list were written just now, for all the rows. They stay last.
    first_new = next((number for number, rule in enumerate(draft.rules) if rule.over is None), len(draft.rules))
    if any(rule.over for rule in draft.rules[first_new:]):
        first_new = len(draft.rules)
    old = [_with_defaults(rule, old_rows) for rule in draft.rules[:first_new]]
    new = [_with_defaults(rule, rows) for rule in draft.rules[first_new:]]
    extensions = _extensions(old, old_rows, rows, draft.order) if old_rows < rows else []
    return [*old, *extensions, *new], extensions


def _with_defaults(rule: Rule, rows: int) -> Rule:
    defaults: dict[str, Any] = {"over": format_range(0, rows)}
    if rule.draws:
        defaults |= {"seed": 0, "algorithm": "ratios-1"}
    if rule.ordered:
        defaults["algorithm"] = "ordered-1"
    keys = rule.plain()
    for key, value in defaults.items():
        if keys.get(key) is None:
            keys[key] = value
    return Rule(**keys)


def _extensions(rules: list[Rule], old_rows: int, rows: int, order: Order) -> list[Rule]:
    """The rules that reached the old last row, once more for the appended rows."""
    reaching = [rule for rule in rules if not rule.rows and parse_range(rule.over or "")[1] == old_rows]
    many_appends = has_many_appends(rules)
    extensions = []
    for rule in reaching:
        keys = rule.unpinned.plain() | {"over": format_range(old_rows, rows)}
        would_drift = bool(rule.group) or rule.unit == "block" or rows - old_rows < _FEW_ROWS
        # A manifest of format 1 stays one for as long as that serves it well.
        if rule.draws and (many_appends or (would_drift and order.algorithm != "spread-1")):
            keys["algorithm"] = "ratios-2"
        if rule.ordered:
            keys["algorithm"] = "ordered-2"
        extensions.append(Rule.model_validate(keys))
    return extensions


def _splits_to_build_on(
    versions: Versions, draft: Draft, rules: list[Rule], extensions: list[Rule]
) -> dict[str, RowSet]:
    """Those of the draft's base, or none if every rule has to be applied again."""
    base = draft.base
    if base is None or not _can_build_on(base, rules, extensions):
        return {}
    try:
        return {split: versions.members(base, split) for split in base.splits}
    except ManifestError:
        # Committing an export again is how damaged splits are repaired.
        if draft.origin is None:
            raise
        return {}


def _can_build_on(base: Document, rules: list[Rule], extensions: list[Rule]) -> bool:
    if len(rules) < len(base.rules) or not all(map(_is_same, base.rules, rules)):
        return False
    # Stored splits cannot tell excluded from never placed, which only a draw over all rows must know.
    return all(rule.kind == "to" or rule.within or rule in extensions for rule in rules[len(base.rules) :])


def _is_same(committed: Rule, rule: Rule) -> bool:
    return committed in (rule, rule.unpinned)


def _just_written(rule: Rule, earlier: list[Rule], base: Document | None) -> bool:
    if base and any(_is_same(committed, rule) for committed in base.rules):
        return False
    essence = rule.essence
    repeats_for_an_append = rule.first_row > 0 and any(other.essence == essence for other in earlier)
    return not repeats_for_an_append


def describe(rule: Rule) -> str:
    """A rule in a few words, as a draft's description."""
    words = [_action(rule)]
    if rule.within:
        words.append(f"within {rule.within}")
    if rule.stratify:
        words.append(f"stratified by {rule.stratify}")
    if rule.ordered:
        words.append(f"in row order for each {rule.group}" if rule.group else "in row order")
    elif rule.group:
        words.append(f"grouped by {rule.group}")
    if rule.unit == "block":
        words.append("in whole blocks")
    return ", ".join(words)


def _action(rule: Rule) -> str:
    if rule.ratios:
        return "split " + ", ".join(f"{name}={rule.ratios[name]:.4g}" for name in rule.made_splits)
    if rule.holdout:
        return f"hold out {' and '.join(rule.holdout)}"
    if rule.by:
        return f"split by {rule.by}"
    if rule.kind != "to":
        return f"fold {rule.fold} of {rule.folds}"
    selectors = list(rule.where or [])
    if rule.rows:
        selectors.append(f"rows {listing(rule.rows, 4)}")
    rows = " and ".join(selectors)
    return f"exclude {rows}" if rule.excludes else f"move {rows or 'every row'} to {rule.to}"
