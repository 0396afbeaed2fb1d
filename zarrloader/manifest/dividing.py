"""``split``: versions that divide the rows, or change only their order."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from zarrloader.errors import ManifestError, UsageError, ZarrloaderWarning
from zarrloader.manifest.appending import on_newest
from zarrloader.manifest.audit import overlapping_times
from zarrloader.manifest.commit import build_uncommitted, commit
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.draft import RECORDED_EPOCHS, Draft, describe
from zarrloader.manifest.every_row import ALL, has_splits_from_file_names
from zarrloader.manifest.files import FileManifest, write_file
from zarrloader.manifest.model import Document, Rule
from zarrloader.manifest.order import choose_order
from zarrloader.manifest.parsing import condition_list, local_path, make_rule
from zarrloader.manifest.versions import DEFAULT, Versions, require_name
from zarrloader.storage import Location
from zarrloader.store.store import Store
from zarrloader.text import listing, notice, whole_number

#: Each recorded epoch of each split is planned and stored by every commit.
_MOST_RECORDED_EPOCHS = 1000


@dataclass(frozen=True, kw_only=True)
class SplitRequest:
    """The arguments of ``Repository.split``."""

    ratios: Mapping[str, float] | str | None
    holdout: str | Iterable[str] | None
    by: str | None
    folds: int | None
    stratify: str | None
    group: str | None
    ordered: bool
    unit: str
    within: str | None
    replace: bool
    seed: int | None
    name: str
    message: str | None
    epochs: int | None
    window: int | str | None
    lanes: int | None
    out: Location | None


def divide(store: Store, request: SplitRequest) -> list[CommittedManifest]:
    """One new version or file, or one for each fold."""
    require_name(request.name, "--name")
    method = _method(request)
    if request.seed is not None:
        request = replace(request, seed=whole_number(request.seed, "--seed"))
    if request.out is not None:
        made = _write_files(store.newest(), request, method, local_path(request.out))
    else:
        made = on_newest(store, partial(_commit_versions, request=request, method=method))
    for problem in overlapping_times(made[0]) if request.ordered else ():
        warnings.warn(problem, ZarrloaderWarning, stacklevel=3)
    return made


def _write_files(store: Store, request: SplitRequest, method: dict[str, Any], out: str) -> list[CommittedManifest]:
    stem, suffix = os.path.splitext(out)
    if suffix.lower() != ".json":
        raise UsageError(f"--out takes a path that ends in .json, so that it can name a manifest later, not {out!r}.")
    starts_from = request.name if Versions(store.storage).has(request.name) else DEFAULT
    parent = CommittedManifest.resolve(store, starts_from).document
    manifests = []
    for name, rule in _rules(request, method, parent).items():
        document, members = build_uncommitted(store, name, _draft(store, parent, name, rule, request))
        path = f"{stem}{name.removeprefix(request.name)}{suffix}"  # a fold's file ends as its name does
        manifests.append(FileManifest(store, document, path, members))
    for manifest in manifests:
        write_file(manifest)
    return list(manifests)


def _commit_versions(store: Store, request: SplitRequest, method: dict[str, Any]) -> list[CommittedManifest]:
    versions = Versions(store.storage)
    parent = versions.latest(request.name) or versions.resolve(DEFAULT)

    def draft(name: str, rule: Rule | None, latest: Document | None) -> Draft:
        # Folds always start from their parent, so that making them again does not divide them twice.
        base = parent if request.folds or latest is None else latest
        return _draft(store, base, name, rule, request)

    return [
        CommittedManifest(store, commit(store, versions, name, partial(draft, name, rule)))
        for name, rule in _rules(request, method, parent).items()
    ]


def _method(request: SplitRequest) -> dict[str, Any]:
    """The one key of a rule that says how to divide, or none if only the order changes."""
    methods = {
        "ratios": None if request.ratios is None else _parse_ratios(request.ratios),
        "holdout": condition_list(request.holdout),
        "by": request.by,
        "folds": request.folds,
    }
    given = {key: value for key, value in methods.items() if value is not None}
    if request.ordered:
        _require_orderable(request, given)
    if len(given) == 1 or (not given and _changes_only_order(request)):
        return given
    problem = "Choose one of --ratios, --holdout, --by and --folds"
    if given:
        problem += ", not " + " and ".join(f"--{key}" for key in given)
    raise UsageError(f"{problem}. For example: --ratios train=0.8,test=0.1,eval=0.1")


def _require_orderable(request: SplitRequest, methods: dict[str, Any]) -> None:
    if others := [f"--{key}" for key in methods if key != "ratios"]:
        raise UsageError(f"--ordered does not go with {others[0]}: it cuts stretches by --ratios. Leave one out.")
    if not methods:
        raise UsageError("--ordered needs --ratios, with the earliest split first: --ratios train=0.8,test=0.2")
    if request.stratify:
        raise UsageError(
            "--ordered does not go with --stratify, since a row's place alone decides its split. "
            f"To cut the rows of each class by themselves, use --group {request.stratify}."
        )
    if request.unit != "row":
        raise UsageError(f"--ordered does not go with --unit {request.unit}: it cuts at the exact row. Leave one out.")


def _changes_only_order(request: SplitRequest) -> bool:
    order_settings = (request.window, request.lanes, request.seed, request.epochs)
    changes_order = any(setting is not None for setting in order_settings)
    return changes_order and not any(_details(request).values())


def _details(request: SplitRequest) -> dict[str, Any]:
    """The keys of a rule that refine its method."""
    return {
        "within": request.within,
        "stratify": request.stratify,
        "group": request.group,
        "unit": None if request.unit == "row" else request.unit,
    }


def _rules(request: SplitRequest, method: dict[str, Any], parent: Document) -> dict[str, Rule | None]:
    """The rule to add to each manifest, by its name."""
    if not method:
        return {request.name: None}
    details = _details(request)
    if request.ordered:
        details["ordered"] = list(method["ratios"])
    elif "ratios" in method or "folds" in method:
        details["seed"] = request.seed
    if request.folds is None:
        return {request.name: make_rule(**method, **details)}
    held_out = "test"
    if request.within != "test" and "test" in parent.splits and not _divides_every_split(request, parent):
        held_out = "val"
        notice(f"{parent.ref} has a test split already, so each fold holds out val.")
    folds = whole_number(request.folds, "--folds", 2)
    return {
        f"{request.name}-fold{fold}": make_rule(folds=folds, fold=fold, held_out=held_out, **details)
        for fold in range(folds)
    }


def _draft(store: Store, base: Document, name: str, rule: Rule | None, request: SplitRequest) -> Draft:
    epochs = request.epochs
    if epochs is None:
        epochs = base.recorded_epochs or RECORDED_EPOCHS
    elif not 0 <= operator.index(epochs) <= _MOST_RECORDED_EPOCHS:
        raise UsageError(
            f"--epochs is {epochs}; record 0 to {_MOST_RECORDED_EPOCHS:,}. Later epochs follow from the order anyway."
        )
    if rule is None:
        draft = Draft.after(base, [], "change the order", request.message)
    else:
        draft = Draft.after(base, [rule], describe(rule), request.message)
    if rule is not None and _divides_every_split(request, base) and not (request.replace or rule.by == "split"):
        _protect_declared_splits(store, base, name, rule)
    if rule is not None and rule.places_all:
        if not any(old.excludes for old in base.rules):
            draft = replace(draft, rules=[rule], written_for=None)  # nothing earlier can show through
        elif base.excluded_rows and name != base.name:
            notice(f"The {base.excluded_rows:,} rows that {base.ref} excludes stay out of {name} too.")
    order = choose_order(store, base.order, request.window, request.lanes, request.seed)
    return replace(draft, order=order, epochs=epochs)


def _divides_every_split(request: SplitRequest, base: Document) -> bool:
    return request.within is None or (request.within == ALL and ALL not in base.splits)


def _protect_declared_splits(store: Store, base: Document, name: str, rule: Rule) -> None:
    if not any(old.declared for old in base.standing_rules):
        return
    only_warn = has_splits_from_file_names(store)
    if rule.within and not only_warn:
        return  # there is no such split, which applying the rule will say
    problem = f"The sources declared the splits {listing(base.splits)}, and this mixes their rows"
    if name == base.name and not only_warn:
        raise ManifestError(f"{problem}. Divide one of them with --within, or redraw them all with --replace.")
    notice(f"{problem} in {name}. Use --within to divide only one of them.")


def _parse_ratios(ratios: str | Mapping[str, float]) -> dict[str, float]:
    pairs: list[Any]
    pairs = [item.split("=") for item in ratios.split(",")] if isinstance(ratios, str) else list(ratios.items())
    try:
        parsed = {name.strip(): _parse_share(str(share)) for name, share in pairs}
    except (ValueError, ZeroDivisionError, AttributeError):
        raise UsageError(f"{ratios!r} is not a list of ratios. Write it like train=0.8,test=0.2.") from None
    if len(parsed) < len(pairs):
        raise UsageError(f"{ratios!r} names a split twice. Give each split one ratio.")
    return parsed


def _parse_share(text: str) -> float:
    """``0.25``, ``1/4`` or ``25%``."""
    numerator, _, denominator = text.replace("%", "/100").partition("/")
    return float(numerator) / float(denominator or 1)
