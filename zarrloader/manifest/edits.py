"""What people ask for (a split, a move, an edited file), turned into drafts."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import distinct
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.commit import RECORDED_EPOCHS, Draft, check_data
from zarrloader.manifest.model import Document, Rule, format_range, from_options, parse_range
from zarrloader.manifest.recipe import choose_order
from zarrloader.manifest.versions import Versions
from zarrloader.store.store import Store
from zarrloader.text import listing, notice

RowsOption = str | slice | Iterable[int | str]


def condition_list(conditions: str | Iterable[str] | None) -> list[str] | None:
    return [conditions] if isinstance(conditions, str) else list(conditions or ()) or None


def _row_ranges(rows: RowsOption, total: int) -> list[str]:
    if isinstance(rows, slice):
        rows = range(*rows.indices(total))
    items: list[Any] = [rows] if isinstance(rows, str) else list(rows)
    if items and all(isinstance(item, str) for item in items):
        return [format_range(*parse_range(part.strip())) for item in items for part in item.split(",")]
    numbers = np.asarray(items)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise UsageError('rows takes one or more row numbers from 0 up, or ranges such as "10-19,40".')
    numbers = distinct(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [format_range(int(run[0]), int(run[-1]) + 1) for run in runs]


def make_rule(**keys: Any) -> Rule:
    return from_options(Rule, {key: value for key, value in keys.items() if value is not None or key == "to"})


def move_rule(store: Store, where: str | Iterable[str] | None, rows: RowsOption | None, to: str | None) -> Rule:
    if (conditions := condition_list(where)) is None and rows is None:
        raise UsageError("Name the rows with --where CONDITION or --rows 10-19,40.")
    return make_rule(where=conditions, rows=None if rows is None else _row_ranges(rows, store.rows), to=to)


def parse_ratios(ratios: str | Mapping[str, float]) -> dict[str, float]:
    items: list[Any] = (
        [item.split("=") for item in ratios.split(",")] if isinstance(ratios, str) else list(ratios.items())
    )
    try:
        parsed = {name.strip(): _share(str(share)) for name, share in items}
    except (ValueError, ZeroDivisionError, AttributeError):
        raise UsageError(f"{ratios!r} is not a list of ratios. Write it like train=0.8,test=0.2.") from None
    if len(parsed) < len(items):
        raise UsageError(f"{ratios!r} names a split twice. Give each split one ratio.")
    return parsed


def _share(text: str) -> float:
    top, _, bottom = text.replace("%", "/100").partition("/")
    return float(top) / float(bottom or 1)


def describe(rule: Rule) -> str:
    """A rule in a few words, as a default commit message."""
    if rule.kind == "to":
        rows = " and ".join([*(rule.where or []), *([f"rows {listing(rule.rows, 4)}"] if rule.rows else [])])
        words = f"exclude {rows}" if rule.to is None else f"move {rows or 'every row'} to {rule.to}"
    elif rule.ratios:
        words = "split " + ", ".join(f"{name}={share:.4g}" for name, share in rule.ratios.items())
    elif rule.holdout:
        words = f"hold out {' and '.join(rule.holdout)}"
    else:
        words = f"split by {rule.by}" if rule.by else f"fold {rule.fold} of {rule.folds}"
    details = {"within": rule.within, "stratified by": rule.stratify, "grouped by": rule.group}
    words += "".join(f", {label} {value}" for label, value in details.items() if value)
    return words + (", in whole blocks" if rule.unit == "block" else "")


def standing_rules(rules: list[Rule]) -> list[Rule]:
    """The rules since every row was last placed afresh."""
    starts = [i for i, r in enumerate(rules) if _places_all(r) and parse_range(r.over or "0")[0] == 0]
    return rules[max(starts, default=0) :]


def _places_all(rule: Rule) -> bool:
    return not (rule.within or rule.where or rule.rows) and not (rule.kind == "to" and rule.to is None)


def split_draft(
    store: Store,
    base: Document,
    name: str,
    rule: Rule | None,
    *,
    redraw: bool,
    message: str | None,
    epochs: int | None,
    **order: Any,
) -> Draft:
    """Add a dividing rule to ``base``, or change only its order."""
    if epochs is not None and not 0 <= operator.index(epochs) <= 1000:
        raise UsageError(f"--epochs is {epochs}; record 0 to 1,000. Later epochs follow from the order anyway.")
    draft = Draft.after(base, [rule] if rule else [], message or (describe(rule) if rule else "change the order"))
    if rule and _places_all(rule):
        if any(old.declared for old in standing_rules(base.rules)) and not (redraw or rule.by == "split"):
            problem = f"The sources declared the splits {listing(base.splits)}, and this mixes their rows"
            if name == base.name:
                raise ManifestError(f"{problem}. Divide one of them with --within, or redraw them all with --replace.")
            notice(f"{problem} in {name}. Use --within to divide only one of them.")
        excluded = base.data.rows - sum(split.rows for split in base.splits.values())
        if not any(old.kind == "to" and old.to is None for old in base.rules):
            draft = replace(draft, rules=[rule], written_for=None)  # nothing earlier can show through
        elif excluded and name != base.name:
            notice(f"The {excluded:,} rows that {base.ref} excludes stay out of {name} too.")
    recorded = (base.recorded or RECORDED_EPOCHS) if epochs is None else epochs
    return replace(draft, order=choose_order(store, base.order, **order), epochs=recorded)


def file_draft(
    store: Store, versions: Versions, edited: Document, origin: str, latest: Document | None, message: str | None
) -> Draft:
    """Check an edited export against the version that it came from."""
    check_data(store, edited, origin)
    numbers = versions.list(edited.name).get(edited.name, {})
    base = versions.load(edited.name, edited.version) if edited.version in numbers and edited.version else None
    if latest and latest.sha256 == edited.sha256:
        base = latest
    elif base and base.sha256 != edited.sha256 and (base.splits, base.epochs) != (edited.splits, edited.epochs):
        base = None  # the same number in another repository's history
    if base and latest:
        if base.version != latest.version:
            raise ManifestError(
                f"{origin} has a stale parent: it was exported from {base.ref}, and the latest version is "
                f"{latest.ref}. Export that and make your edit again, so that its changes are not lost."
            )
        computed = {key: base.plain()[key] for key in ("version", "parent", "data", "splits", "epochs")}
        # Dropping a computed value is harmless; giving it another value is a misunderstanding.
        given = {key: value for key, value in edited.plain().items() if key in computed}
        if (edited.version, edited.parent) == ((base.version or 0) + 1, base.version):
            given = {key: value for key, value in given.items() if key not in ("version", "parent")}
        for key, value in given.items():
            if place := _difference(computed[key], value, key):
                raise ManifestError(
                    f"{origin}: {place} was changed, but committing computes it. "
                    "Undo that, and edit only rules, order and message."
                )
    if not message:
        message = "edit" if base and edited.message == base.message else edited.message or "edit"
    epochs = edited.recorded if edited.epochs else RECORDED_EPOCHS
    return Draft(edited.rules, edited.order, message, epochs, base, edited.data.rows, origin)


def _difference(old: Any, new: Any, place: str) -> str | None:
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(old.get(key), new.get(key), f"{place}.{key}") for key in old | new]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = [(a, b, f"{place}[{i}]") for i, (a, b) in enumerate(zip(old, new))]
    else:
        pairs = []
    return next(filter(None, (_difference(*pair) for pair in pairs)), place)
