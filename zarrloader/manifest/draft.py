"""``Draft``, which describes a version before it is committed, and ``compute_splits``, which applies its rules.

Rules are completed here first: defaults are filled in, and rules are repeated for rows that were appended since they
were written. Stored splits are reused where possible, so that only the new rules have to be applied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.assignment import Assignment
from zarrloader.manifest.conditions import fields_of
from zarrloader.manifest.model import (
    MOST_SPLITS,
    Document,
    Order,
    Rule,
    field_names,
    format_range,
    has_many_appends,
    parse_range,
)
from zarrloader.manifest.strata import is_measurement
from zarrloader.manifest.versions import DEFAULT, Versions
from zarrloader.order.rowset import RowSet
from zarrloader.store.calendars import calendar_of
from zarrloader.store.store import Store
from zarrloader.text import listing

RECORDED_EPOCHS = 10
#: `ratios-1` may be off by one row in each append. That drift is worth correcting with `ratios-2` only if an append has
#: fewer rows than this.
_FEW_ROWS = 100


@dataclass(frozen=True)
class Draft:
    """The rules and the order of a version that has not been computed yet."""

    rules: list[Rule]
    order: Order
    #: A few words on what the change does, for the log.
    description: str
    #: How many epochs of each split are recorded.
    epochs: int = RECORDED_EPOCHS
    #: A committed version whose stored splits may be built on.
    base: Document | None = None
    #: How many rows the rules were written for, if the store has grown since.
    written_for: int | None = None
    #: The file that the rules came from, for errors.
    origin: str | None = None
    #: The id of the data that those rules were written for, if fields may have been replaced since.
    written_on: str | None = None
    #: Whether the draft only extends the manifest to the store's new rows or fields.
    only_adds_new_data: bool = False
    #: Whether the rules were accepted before, as those of an export were. They may then match no row without an error.
    rules_are_accepted: bool = False
    #: A person's own words, which take the description's place.
    message: str | None = None
    #: Further rules for the appended rows, which are applied after the other rules have been repeated for those rows.
    corrections: tuple[Rule, ...] = ()
    #: The digest of the file that is being committed.
    committed_from: str | None = None
    #: A function that is called with the splits before anything is stored, and raises to refuse them.
    check: Callable[[Mapping[str, RowSet]], None] | None = None

    @classmethod
    def after(cls, base: Document, rules: list[Rule], description: str, message: str | None = None) -> Draft:
        """A draft with the rules of ``base``, followed by ``rules``."""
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
    rules, splits = _applied(store, versions, draft, rows)
    if draft.check:
        draft.check(splits)
    return rules, splits


def _applied(store: Store, versions: Versions, draft: Draft, rows: int) -> tuple[list[Rule], dict[str, RowSet]]:
    """Complete the draft's rules, start from stored splits where that is safe, and apply the remaining rules."""
    filled_in = [_filled_in(store, rule) if rule.over is None else rule for rule in _with_original_values(store, draft)]
    rules, extensions = _complete_rules(replace(draft, rules=filled_in), rows)
    base = draft.base if draft.base and _can_build_on(draft.base, rules, extensions) else None
    if base is None and len(store.erased):
        base = _version_with_longest_prefix(versions, rules, rows)
    stored = _stored_splits(versions, base, draft)
    applied, placed = (len(base.rules), base.data.rows) if base and stored else (0, 0)
    if stored and applied == len(rules) and placed == rows:  # as when only a field is added
        return rules, stored
    assignment = Assignment(store, rows, stored, placed)
    for number in range(applied, len(rules)):
        try:
            rule, earlier = rules[number], rules[:number]
            assignment.apply(
                rule, earlier, strict=not draft.rules_are_accepted and _just_written(rule, earlier, draft.base)
            )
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
    named = (rule.by, rule.stratify, rule.group, rule.key, rule.time)
    return {*(name for fields in named for name in field_names(fields)), *fields_of(rule.conditions)}


def _filled_in(store: Store, rule: Rule) -> Rule:
    """Add to a new rule the choices that depend on the data, such as its field of dates, so that they never change."""
    dates = [name for name, field in store.fields.items() if field.dtype.kind == "M" and not field.shape]
    compared = [store.fields[name] for name in fields_of(rule.conditions) if name in store.fields]
    if rule.periods is None and any(field.name in dates or calendar_of(store, field) for field in compared):
        rule = rule.changed(periods=True)
    if rule.quantiles is None and rule.stratify:
        rule = rule.changed(quantiles=[f for f in field_names(rule.stratify) if is_measurement(store, f)] or None)
    if isinstance(rule.gap, str) and rule.time not in dates:
        if len(dates) != 1:
            raise UsageError(
                f"A gap of {rule.gap} needs one field of dates, and this repository has {listing(dates)}. "
                "Give the gap as a number of rows."
            )
        rule = rule.changed(time=dates[0])
    return rule


def _with_original_values(store: Store, draft: Draft) -> list[Rule]:
    """The draft's rules, with ``as_of`` set on those whose fields have been replaced since they were applied.

    Such a rule keeps going by the old values, so that applying it again moves no row.
    """
    if draft.written_on is None or (then := store.as_of(draft.written_on)) is store:
        return draft.rules
    replaced = {name for name in then.fields if then.edition(name) != store.edition(name)}

    def pin(rule: Rule) -> Rule:
        if rule.over is None or rule.as_of is not None or not fields_used_by(rule) & replaced:
            return rule
        return rule.changed(as_of=draft.written_on)

    return list(map(pin, draft.rules))


def _complete_rules(draft: Draft, rows: int) -> tuple[list[Rule], list[Rule]]:
    """The draft's rules with their defaults and their repetitions for appended rows, and those repetitions alone."""
    old_rows = draft.written_for or rows
    # Rules without a range at the end of the list were written just now, for all the rows. They stay last.
    first_new = next((number for number, rule in enumerate(draft.rules) if rule.over is None), len(draft.rules))
    if any(rule.over for rule in draft.rules[first_new:]):
        first_new = len(draft.rules)
    old = [_with_defaults(rule, old_rows) for rule in draft.rules[:first_new]]
    new = [_with_defaults(rule, rows) for rule in draft.rules[first_new:]]
    extensions = [*_repeated_for_append(old, old_rows, rows), *draft.corrections] if old_rows < rows else []
    return [*old, *extensions, *new], extensions


def _with_defaults(rule: Rule, rows: int) -> Rule:
    defaults: dict[str, Any] = {"over": format_range(0, rows)}
    if rule.draws:
        defaults["seed"] = 0
    if rule.draws or rule.ordered:
        defaults["algorithm"] = rule.first_algorithm
    keys = rule.plain()
    for key, value in defaults.items():
        if keys.get(key) is None:
            keys[key] = value
    return Rule(**keys)


def _repeated_for_append(rules: list[Rule], old_rows: int, rows: int) -> list[Rule]:
    """Repeat, for the appended rows, each rule that covered the last of the old rows."""
    reaching = [rule for rule in rules if not rule.rows and parse_range(rule.over or "")[1] == old_rows]
    many_appends = has_many_appends(rules)
    extensions = []
    for rule in reaching:
        keys = rule.on_newest_values.plain() | {"over": format_range(old_rows, rows)}
        would_drift = bool(rule.group) or rule.unit == "block" or rows - old_rows < _FEW_ROWS
        if rule.draws and not rule.key and (many_appends or would_drift):
            keys["algorithm"] = "ratios-2"
        if rule.ordered:
            keys["algorithm"] = "ordered-2"
        extensions.append(Rule.model_validate(keys))
    return extensions


def _version_with_longest_prefix(versions: Versions, rules: list[Rule], rows: int) -> Document | None:
    """The committed version whose rules are the longest prefix of ``rules``.

    Erasing removes values that rules went by, so applying those rules again would place the remaining rows differently.
    Their stored result is used instead.
    """
    listed = versions.list() | versions.list(DEFAULT)
    documents = (versions.load(name, number) for name, numbers in listed.items() for number in numbers)
    fitting = [each for each in documents if each.data.rows <= rows and _begins_with(rules, each.rules)]
    return max(fitting, key=lambda each: (len(each.rules), each.data.rows), default=None)


def _stored_splits(versions: Versions, base: Document | None, draft: Draft) -> dict[str, RowSet]:
    """The splits of ``base``.

    The result is empty if there are none to build on, so that every rule is applied again.
    """
    if base is None:
        return {}
    try:
        return {split: versions.members(base, split) for split in base.splits}
    except ManifestError:
        # Committing an export again is how damaged splits are repaired.
        if draft.origin is None:
            raise
        return {}


def _can_build_on(base: Document, rules: list[Rule], extensions: list[Rule]) -> bool:
    """Whether the stored splits of ``base`` can stand in for applying its rules again."""
    if not _begins_with(rules, base.rules):
        return False
    # Stored splits cannot tell excluded from never placed, which only a draw over all rows must know.
    return all(rule.kind == "to" or rule.divided_splits or rule in extensions for rule in rules[len(base.rules) :])


def _begins_with(rules: list[Rule], committed: list[Rule]) -> bool:
    return len(rules) >= len(committed) and all(map(_is_same, committed, rules))


def _is_same(committed: Rule, rule: Rule) -> bool:
    return committed == rule or committed == rule.on_newest_values


def _just_written(rule: Rule, earlier: list[Rule], base: Document | None) -> bool:
    """Whether a rule is new from a person: it is neither committed already, nor a repetition for appended rows."""
    if base and any(_is_same(committed, rule) for committed in base.rules):
        return False
    keys = rule.core_keys
    repeats_for_an_append = rule.first_row > 0 and any(other.core_keys == keys for other in earlier)
    return not repeats_for_an_append


def describe(rule: Rule) -> str:
    """A rule in a few words, as a draft's description."""
    words = [_action(rule)]
    if rule.divided_splits:
        words.append(f"within {' and '.join(rule.divided_splits)}")
    if rule.stratify:
        words.append(f"stratified by {' and '.join(field_names(rule.stratify))}")
    groups = " and ".join(rule.group_fields)
    if rule.ordered:
        words.append(f"in row order for each {groups}" if groups else "in row order")
    elif groups:
        words.append(f"{'keyed' if rule.key else 'grouped'} by {groups}")
    if rule.gap:
        words.append(f"with a gap of {rule.gap}")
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
