"""Commit what ``split`` and ``manifest commit`` ask for."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.commit import Draft, commit
from zarrloader.manifest.edits import condition_list, file_draft, make_rule, parse_ratios, split_draft
from zarrloader.manifest.model import Document, Rule, parse_document, parse_json
from zarrloader.manifest.versions import Versions, parse_ref
from zarrloader.storage import Location
from zarrloader.store.store import Store
from zarrloader.text import notice, whole_number


def commit_split(
    store: Store,
    name: str,
    ratios: Mapping[str, float] | str | None,
    holdout: str | Iterable[str] | None,
    by: str | None,
    folds: int | None,
    draw: dict[str, Any],
    within: str | None,
    **settings: Any,
) -> list[Document]:
    if parse_ref(name)[1] is not None:
        raise UsageError(f"--name takes a name without a version, not {name!r}.")
    ways = {
        "ratios": None if ratios is None else parse_ratios(ratios),
        "holdout": condition_list(holdout),
        "by": by,
        "folds": folds,
    }
    given = [f"--{way}" for way, value in ways.items() if value is not None]
    only_order = any(settings[key] is not None for key in ("window", "lanes", "seed", "epochs"))
    if len(given) > 1 or not (given or (only_order and not within and not any(draw.values()))):
        raise UsageError(
            f"Choose one of --ratios, --holdout, --by and --folds{', not ' * bool(given)}{' and '.join(given)}. "
            "For example: --ratios train=0.8,test=0.1,eval=0.1"
        )
    if settings["seed"] is not None:
        settings["seed"] = whole_number(settings["seed"], "--seed")
        draw = draw | ({"seed": settings["seed"]} if ratios is not None or folds is not None else {})
    versions = Versions(store.storage)
    parent = versions.latest(name) or versions.resolve("default")

    def make(target: str, rule: Rule | None, latest: Document | None) -> Draft:
        # Folds always start from their parent, so that making them again does not divide them twice.
        return split_draft(store, parent if folds or latest is None else latest, target, rule, **settings)

    rules: dict[str, Rule | None] = {name: None}
    if folds is not None:
        held_out = "val" if within not in (None, "test") and "test" in parent.splits else "test"
        if held_out != "test":
            notice(f"{parent.ref} has a test split already, so each fold holds out val.")
        fold = partial(make_rule, folds=whole_number(folds, "--folds", 2), held_out=held_out, within=within, **draw)
        rules = {f"{name}-fold{number}": fold(fold=number) for number in range(folds)}
    elif given:
        rules = {name: make_rule(**ways, within=within, **draw)}
    return [commit(store, versions, target, partial(make, target, rule)) for target, rule in rules.items()]


def commit_file(store: Store, edited: Location | Mapping[str, Any], message: str | None) -> Document:
    data: bytes | str
    if isinstance(edited, Mapping):
        origin, data = "The manifest", json.dumps(edited)
    elif isinstance(edited, str) and edited.lstrip("\ufeff \r\n").startswith("{"):
        origin, data = "The manifest", edited
    else:
        origin = os.fspath(edited)
        try:
            with open(os.path.expanduser(origin), "rb") as file:
                data = file.read()
        except OSError as error:
            raise ManifestError(f"Cannot read {origin}: {error.strerror}. Check the path.") from None
    document, versions = parse_document(parse_json(data, origin), origin), Versions(store.storage)
    parse_ref(document.name)
    return commit(
        store, versions, document.name, lambda latest: file_draft(store, versions, document, origin, latest, message)
    )
