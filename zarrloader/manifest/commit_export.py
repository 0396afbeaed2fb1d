"""Carries out ``manifest commit``, which makes a version from an exported file that a person may have edited.

Only the file's rules, order and message count. Everything else is computed again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from zarrloader.errors import ManifestError
from zarrloader.manifest.appending import edit_newest
from zarrloader.manifest.commit import commit
from zarrloader.manifest.committed import CommittedManifest, require_same_data
from zarrloader.manifest.draft import RECORDED_EPOCHS, Draft
from zarrloader.manifest.file_manifest import require_no_erased_rows
from zarrloader.manifest.model import Document, Rule, content_digest
from zarrloader.manifest.parsing import Export, read_export
from zarrloader.manifest.versions import Versions, require_name
from zarrloader.store.store import Store

_COMPUTED_KEYS = ("version", "parent", "data", "splits", "epochs")


def commit_export(store: Store, export: Export, message: str | None) -> CommittedManifest:
    edited, origin = read_export(export)
    require_name(edited.name, f"{origin}: name")
    return edit_newest(store, lambda newest: _commit_export(newest, edited, origin, message))


def _commit_export(store: Store, edited: Document, origin: str, message: str | None) -> CommittedManifest:
    versions = Versions.of(store)
    digest = content_digest(edited.plain())

    def draft(latest: Document | None) -> Draft:
        require_same_data(store, edited, origin)
        if latest and _was_committed(versions, latest, digest):
            return replace(Draft.after(latest, [], latest.message, message), origin=origin)
        require_no_erased_rows(store, edited, origin)
        base = _exported_from(versions, edited, latest)
        if base and latest:
            _require_latest(base, latest, origin)
            _require_computed_unchanged(base, edited, origin)
        edited_message = edited.message if base and edited.message != base.message else None
        return Draft(
            rules=[_as_written_today(rule, base) for rule in edited.rules],
            order=edited.order,
            description=edited.message if base is None and edited.message else "edit",
            message=message or edited_message,
            epochs=edited.recorded_epochs if edited.epochs else RECORDED_EPOCHS,
            base=base,
            written_for=edited.data.rows,
            written_on=edited.data.id,
            origin=origin,
            committed_from=digest,
            rules_are_accepted=edited.is_untouched,
        )

    return CommittedManifest(store, commit(store, versions, edited.name, draft))


def _was_committed(versions: Versions, latest: Document, digest: str) -> bool:
    """Whether a version came from this very file, and later versions have only added rules to it."""
    made = next((old for old in versions.newest_first(latest.name) if old.committed_from == digest), None)
    if made is None or made.order != latest.order:
        return False
    return [rule.on_newest_values for rule in latest.rules[: len(made.rules)]] == [
        rule.on_newest_values for rule in made.rules
    ]


def _as_written_today(rule: Rule, base: Document | None) -> Rule:
    """Make an edited condition take a date for its whole period, as new conditions do, even in a rule of format 2."""
    if base and rule.over and rule.conditions and all(rule.conditions != old.conditions for old in base.rules):
        return rule.changed(periods=True) if rule.periods is None else rule
    return rule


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
    # If neither matches, the file is from another repository that happens to have a version of this number.
    return same_number if same_seal or same_results else None


def _require_latest(base: Document, latest: Document, origin: str) -> None:
    """Refuse a file that was exported from an earlier version, since committing it would undo the later changes."""
    # Later versions that have come back to the file's starting point, as a revert does, have nothing to lose.
    if (base.id, base.rules, base.recorded_epochs) != (latest.id, latest.rules, latest.recorded_epochs):
        raise ManifestError(
            f"{origin} has a stale parent: it was exported from {base.ref}, and the latest version is "
            f"{latest.ref}. Export that and make your edit again, so that its changes are not lost."
        )


def _require_computed_unchanged(base: Document, edited: Document, origin: str) -> None:
    """Refuse edits to the keys that committing computes, since they would be ignored."""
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
    """The path of the first value in which two pieces of JSON data differ, such as ``splits.train.rows``, or None."""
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
