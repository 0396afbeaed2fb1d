"""``manifest commit``: a version from an exported file, edited or not."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from zarrloader.errors import ManifestError
from zarrloader.manifest.appending import on_newest
from zarrloader.manifest.commit import commit
from zarrloader.manifest.committed import CommittedManifest, require_same_data
from zarrloader.manifest.draft import RECORDED_EPOCHS, Draft
from zarrloader.manifest.model import Document
from zarrloader.manifest.parsing import parse_document, parse_json
from zarrloader.manifest.versions import Versions, parse_ref
from zarrloader.storage import Location
from zarrloader.store.store import Store

_COMPUTED_KEYS = ("version", "parent", "data", "splits", "epochs")


def commit_export(store: Store, export: Location | Mapping[str, Any], message: str | None) -> CommittedManifest:
    return on_newest(store, lambda newest: _commit_export(newest, export, message))


def _commit_export(store: Store, export: Location | Mapping[str, Any], message: str | None) -> CommittedManifest:
    versions = Versions(store.storage)
    text, origin = _read(export)
    edited = parse_document(parse_json(text, origin), origin)
    parse_ref(edited.name)
    if edited.extends is not None:
        raise ManifestError(
            f"{origin} has only what {edited.ref} adds to another version. Start from `zarrloader manifest export`."
        )

    def draft(latest: Document | None) -> Draft:
        require_same_data(store, edited, origin)
        base = _exported_from(versions, edited, latest)
        if base and latest:
            _require_latest(base, latest, origin)
            _require_computed_unchanged(base, edited, origin)
        return Draft(
            rules=edited.rules,
            order=edited.order,
            message=message or _default_message(edited, base),
            epochs=edited.recorded_epochs if edited.epochs else RECORDED_EPOCHS,
            base=base,
            written_for=edited.data.rows,
            written_on=edited.data.id,
            origin=origin,
        )

    return CommittedManifest(store, commit(store, versions, edited.name, draft))


def _read(export: Location | Mapping[str, Any]) -> tuple[bytes | str, str]:
    """The JSON text, and what errors call it."""
    if isinstance(export, Mapping):
        return json.dumps(export), "The manifest"
    if isinstance(export, str) and export.lstrip("\ufeff \r\n").startswith("{"):
        return export, "The manifest"
    path = os.fspath(export)
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(), path
    except OSError as error:
        raise ManifestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _exported_from(versions: Versions, edited: Document, latest: Document | None) -> Document | None:
    """The version in this repository that the file came from, if it came from here."""
    numbers = versions.list(edited.name).get(edited.name, {})
    same_number = None
    if edited.version is not None and edited.version in numbers:
        same_number = versions.load(edited.name, edited.version)
    if latest and latest.sha256 == edited.sha256:
        return latest
    if same_number is None:
        return None
    same_seal = same_number.sha256 == edited.sha256
    same_results = (same_number.splits, same_number.epochs) == (edited.splits, edited.epochs)
    # With neither, it is the same number in another repository's history.
    return same_number if same_seal or same_results else None


def _require_latest(base: Document, latest: Document, origin: str) -> None:
    if base.version != latest.version:
        raise ManifestError(
            f"{origin} has a stale parent: it was exported from {base.ref}, and the latest version is "
            f"{latest.ref}. Export that and make your edit again, so that its changes are not lost."
        )


def _require_computed_unchanged(base: Document, edited: Document, origin: str) -> None:
    # Dropping a computed value is harmless; giving it another value is a misunderstanding.
    given = {key: value for key, value in edited.plain().items() if key in _COMPUTED_KEYS}
    numbered_as_next = edited.version == (base.version or 0) + 1 and edited.parent == base.version
    if numbered_as_next:
        del given["version"], given["parent"]
    computed = base.plain()
    for key, value in given.items():
        if place := _first_difference(computed[key], value, key):
            raise ManifestError(
                f"{origin}: {place} was changed, but committing computes it. "
                "Undo that, and edit only rules, order and message."
            )


def _first_difference(old: Any, new: Any, place: str) -> str | None:
    if old == new:
        return None
    children = []
    if isinstance(old, dict) and isinstance(new, dict):
        children = [(old.get(key), new.get(key), f"{place}.{key}") for key in old | new]
    elif isinstance(old, list) and isinstance(new, list):
        children = [(a, b, f"{place}[{index}]") for index, (a, b) in enumerate(zip(old, new))]
    for child in children:
        if found := _first_difference(*child):
            return found
    return place


def _default_message(edited: Document, base: Document | None) -> str:
    inherited = base is not None and edited.message == base.message
    return "edit" if inherited or not edited.message else edited.message
