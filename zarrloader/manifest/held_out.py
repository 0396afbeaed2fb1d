"""The checks that keep held-out rows held out. Every new rule of ``split`` must pass them before it is committed."""

from __future__ import annotations

from collections.abc import Mapping

from zarrloader.errors import ManifestError
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.leaks import groups_on_both_sides, out_of_time
from zarrloader.manifest.model import Rule
from zarrloader.manifest.new_rule import source_rule
from zarrloader.manifest.parent_splits import without_fold
from zarrloader.manifest.split_request import SplitRequest
from zarrloader.order.rowset import RowSet
from zarrloader.store.row_times import row_times
from zarrloader.store.store import Store
from zarrloader.text import VALIDATION_NAMES, is_held_out, listing, plural

_Splits = Mapping[str, RowSet]


def require_held_out_kept(before: CommittedManifest, request: SplitRequest, rule: Rule, after: _Splits) -> None:
    """Refuse splits that take rows out of a held-out split of ``before``, the version that they replace.

    A call that names a held-out split in ``within`` may divide that split.
    """
    leaving = {}
    for name, rows in before.all_members().items():
        if is_held_out(name) and (name != request.within or request.folds):
            staying = rows.overlap(after[name]) if name in after else 0
            leaving[name] = rows.count - staying
    if lost := [f"{plural(count, 'row')} out of {name}" for name, count in leaving.items() if count]:
        raise ManifestError(
            f"This would take {listing(lost, 4)}, which {before.ref} holds out, so nothing was changed. "
            + _advice_for_refusal(before, request, rule)
        )


def _advice_for_refusal(before: CommittedManifest, request: SplitRequest, rule: Rule) -> str:
    """The advice for that refusal, with the call that the user most likely wanted."""
    old_names = set(before.split_rows)
    redraw = "To draw the splits again, pass replace=True (--replace)."
    rename = 'To keep both, give the new ones another name, such as name="second" (--name second).'
    if rule.folds:
        if kept := sorted(old_names - set(rule.made_splits)):
            return f"{rename} With replace=True (--replace) they would divide {listing(kept)} too."
        return f"{redraw} {rename}"
    if rule.holdout:
        where = rule.holdout[0] if len(rule.holdout) == 1 else rule.holdout
        return f'{redraw} To hold out these rows as well, call manifest().move(where={where!r}, to="test"). {rename}'

    training = [name for name in before.split_rows if not is_held_out(name)]
    tests = {name for name in old_names if is_held_out(name) and name.lower() not in VALIDATION_NAMES}
    rest = {name: share for name, share in (rule.ratios or {}).items() if name not in tests}
    if set(rule.made_splits) == old_names or len(training) != 1 or len(rest) < 2:
        return f"{redraw} {rename}"
    ratios = {name: round(share / sum(rest.values()), 4) for name, share in rest.items()}
    redraws = any(name in old_names for name in rest if name not in training)
    call = f"split({ratios!r}, within={training[0]!r}{', replace=True' * redraws})"
    flags = f"--within {training[0]}{' --replace' * redraws}"
    return f"To divide only the training rows, call {call} ({flags}). {redraw} {rename}"


def require_no_leak(store: Store, base: CommittedManifest, request: SplitRequest, rule: Rule, after: _Splits) -> None:
    """Refuse splits that overlap in time or that tear groups apart.

    Draws cannot do either. But an ordered rule goes by row number and not by time, and ``holdout`` and ``by`` ignore
    the groups that an earlier rule kept together.
    """
    if rule.ordered and (time := row_times(store)):
        stretches = {name: after[name] for name in rule.ordered}
        has_gap = isinstance(rule.gap, int) and rule.gap > 0
        for problem in out_of_time(store, time, rule.group_fields, stretches, has_gap):
            raise ManifestError(f"{problem} Nothing was changed.")
    if rule.kind in ("holdout", "by") and rule.divided_splits and request.group is not False:
        source = source_rule(base.document, rule, request)
        if source is None or source.ordered:
            return
        untouched = base.split_rows.keys() - set(rule.divided_splits)
        made = {name: rows for name, rows in after.items() if name not in untouched}
        for problem in groups_on_both_sides(store, source.group_fields, made):
            raise ManifestError(
                f"{base.ref} keeps groups together, and this would not, so nothing was changed. {problem} "
                "Choose whole groups, or pass group=False (--no-group)."
            )


def require_folds_current(parent: CommittedManifest, fold: CommittedManifest, request: SplitRequest) -> None:
    """Refuse to reuse a fold that trains on rows which its parent has held out since the fold was made."""
    training = RowSet.union(rows for name, rows in fold.all_members().items() if not is_held_out(name))
    for name, rows in parent.all_members().items():
        stays_out = is_held_out(name) and name.lower() not in VALIDATION_NAMES and name != request.within
        if stays_out and (count := training.overlap(rows)):
            stem = without_fold(fold.name)
            raise ManifestError(
                f"{fold.ref} trains on {plural(count, 'row')} that {parent.ref} has since held out as {name}. "
                f'To make folds of what it trains on now, give them another name, such as name="{stem}2" (--name). '
                "To go on with the old folds, pass replace=True (--replace)."
            )
