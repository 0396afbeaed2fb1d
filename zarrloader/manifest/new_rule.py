"""Writes the rule that a call of ``split`` adds.

It chooses the rule's pool, which is the splits whose rows the rule divides, so that held-out splits stay out of it. The
rule also inherits ``group``, ``key``, ``ordered`` and ``gap`` from the rule that placed those rows, so that a
validation split keeps patients apart if the test split did.
"""

from __future__ import annotations

from typing import Any

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.ancestry import splits_made_by
from zarrloader.manifest.labels import series_field
from zarrloader.manifest.model import ALL, Document, Rule, field_names
from zarrloader.manifest.parsing import make_rule
from zarrloader.manifest.repeats import rules_in_force, undoes
from zarrloader.manifest.split_request import SplitRequest
from zarrloader.store.store import Store
from zarrloader.text import VALIDATION_NAMES, is_held_out, is_training_name, listing, suggest

#: For two keys that do not go together, why not and what to do.
_CONFLICTS = {
    ("ordered", "holdout"): "it cuts stretches by --ratios or --folds. Leave one out",
    ("ordered", "by"): "it cuts stretches by --ratios or --folds. Leave one out",
    ("ordered", "stratify"): "a row's place alone decides its split. To cut each class by itself, use --group",
    ("ordered", "unit"): "it cuts at the exact row. Leave one out",
    ("ordered", "key"): "a row's place alone decides its split. To cut each series by itself, use --group",
    ("key", "stratify"): "a key's hash alone decides its split. To keep class shares, use --group in place of --key",
    ("key", "group"): "a key keeps its rows together already. Leave one out",
    ("key", "unit"): "a key's hash alone decides its split. Leave one out",
    ("group", "unit"): "a draw keeps either groups or blocks whole, not both. Leave one out",
}
_CONFLICTS |= {
    (key, method): f"--{method} alone decides each row's split, and nothing is drawn. Leave out --{key} here. To draw "
    f"a further split with it, follow with --ratios and --within train. To keep {what}, draw all splits with --ratios"
    for key, what in (("group", "every group whole"), ("key", "every key whole"), ("stratify", "the class shares"))
    for method in ("holdout", "by")
}


def new_rule(store: Store, base: Document, request: SplitRequest, is_new_name: bool) -> Rule:
    """The rule for a request on top of ``base``. With folds, this is the rule of fold 0."""
    keys = dict(request.keys)
    splits = list(base.splits)
    if request.within not in (None, ALL, *splits):
        raise ManifestError(f"{base.ref} has no split {request.within!r}. {suggest(request.within or '', splits)}")
    within = None if request.within == ALL and ALL not in splits else request.within

    if request.folds:
        pool = _pool_of_folds(base, within, request.replace)
        keeps_a_test = any(is_held_out(split) for split in splits if split not in pool)
        keys |= {"fold": 0, "held_out": "val" if keeps_a_test else "test"}
    elif within:
        pool = [within]
    else:
        pool = splits
    method = make_rule(**{key: keys.get(key) for key in ("ratios", "holdout", "by", "folds", "fold", "held_out")})
    made = splits_made_by(store, method)
    if is_new_name and not (within or request.folds or request.replace):
        pool = [split for split in splits if split in made or not is_held_out(split)]
        if not pool:
            raise _nothing_to_divide(base)
    if taken := [split for split in splits if split in made and split not in pool]:
        if not request.replace:
            raise ManifestError(
                f"{base.ref} has the split {taken[0]!r} already, by another rule, and this would add rows of "
                f"{listing(pool)} to it. To draw again from {listing([*pool, *taken])} together, pass replace=True "
                "(--replace). To add rows, use `zarrloader manifest move`, which also makes a split of another name."
            )
        pool = [*pool, *taken]

    divides_all = not within and pool == splits
    if pool != field_names(request.within) and not (divides_all and request.within is None):
        keys["pool"] = pool
    source = None if divides_all and not request.folds else source_rule(base, method.changed(pool=pool), request)
    return _with_inherited(keys, source, request, store)


def _pool_of_folds(base: Document, within: str | None, replace: bool) -> list[str]:
    """The splits that folds divide: by default those for training and validation, but not those for testing."""
    splits = list(base.splits)
    if replace and not within:
        return splits
    if within and is_held_out(within):
        return [within]
    training = [within] if within else [split for split in splits if split == "train"]
    training = training or [split for split in splits if split == ALL or is_training_name(split)]
    if not training:
        raise _nothing_to_divide(base)
    return [split for split in splits if split in training or split.lower() in VALIDATION_NAMES]


def _nothing_to_divide(base: Document) -> ManifestError:
    return ManifestError(
        f"Every split of {base.ref} is held out: {listing(base.splits)}. Name the one to divide with within= "
        "(--within), or divide all their rows with replace=True (--replace)."
    )


def source_rule(base: Document, rule: Rule, request: SplitRequest) -> Rule | None:
    """The latest grouped, keyed or ordered rule that has placed the rows which ``rule`` divides."""
    wanted = set(rule.divided_splits)
    for earlier in reversed(rules_in_force(base)):
        if not (earlier.by or wanted & set(earlier.made_splits)):
            continue
        is_replaced = request.replace and not request.folds and undoes(rule, earlier)
        if (earlier.group_fields or earlier.ordered) and not is_replaced:
            return earlier
        wanted |= set(earlier.divided_splits)
    return None


def _with_inherited(keys: dict[str, Any], source: Rule | None, request: SplitRequest, store: Store) -> Rule:
    """Make the rule from the call's ``keys``, and those of ``source`` that the call neither gives nor turns off."""
    draws_or_cuts = "ratios" in keys or "folds" in keys
    offered = _inheritable_keys(source, keys) if source and draws_or_cuts else {}
    if draws_or_cuts and not source and not any(map(keys.get, ("ordered", "key", "unit"))):
        # Neighbouring steps are nearly equal, so a draw of rows would train on the held-out trajectories.
        offered = {"group": series} if (series := series_field(store)) else {}
    inherited = {key: value for key, value in offered.items() if key not in keys}
    # Drop a False that turns off nothing inherited, so that the rule is the same as without it.
    turned_off = {"group" if key == "key" else key for key in offered}
    keys = {key: value for key, value in keys.items() if value or key == "fold" or key in turned_off}
    if "group" in keys:
        inherited.pop("key", None)
    keys |= inherited
    _require_no_conflict(keys, inherited)

    if keys.get("ordered"):
        names = list(keys.get("ratios") or ("train", keys["held_out"]))
        # A caller who only inherits `ordered` has not listed the splits in order of time, so the held-out ones go last.
        keys["ordered"] = sorted(names, key=is_held_out) if "ordered" in inherited else names
    if draws_or_cuts:
        keys["seed"] = request.order_seed
    return make_rule(**keys, inherited=list(inherited) or None)


def _inheritable_keys(source: Rule, keys: dict[str, Any]) -> dict[str, Any]:
    """The keys that a new rule would inherit from the rule ``source``."""
    if source.ordered:
        # The groups of an ordered rule are series that are each cut in time. A random draw must not inherit them.
        if keys.get("ordered") is False:
            return {"ordered": True}
        return {key: value for key, value in (("ordered", True), ("group", source.group), ("gap", source.gap)) if value}
    if "key" in keys:
        return {}
    # A hash can neither keep class shares nor cut a series, but a draw can keep the key's rows together.
    stays_keyed = source.key and not (keys.get("stratify") or keys.get("ordered"))
    return {"key": source.key} if stays_keyed else {"group": source.key or source.group}


def _require_no_conflict(keys: dict[str, Any], inherited: dict[str, Any]) -> None:
    for (first, second), advice in _CONFLICTS.items():
        if not (keys.get(first) and keys.get(second)):
            continue
        if first in inherited:
            off = "ordered" if first == "ordered" else "group"
            raise UsageError(
                f"The rows that this divides were split with --{first}. The new split inherits that, and it does not "
                f"go with --{second}. Leave out --{second}, or pass {off}=False (--no-{off})."
            )
        raise UsageError(f"--{first} does not go with --{second}: {advice}.")
    if keys.get("gap") and not keys.get("ordered"):
        raise UsageError("--gap needs --ordered, since only splits that follow one another have a gap between them.")
