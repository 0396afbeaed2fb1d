"""Commits a draft as the next version of a manifest.

Committing takes no lock. A version's file is created only if its number is still free, and a writer that loses that
race makes its draft again on top of the winner's version.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from zarrloader.errors import ManifestError, Outdated, Refused, StorageError, StoreError
from zarrloader.manifest.draft import Draft, compute_splits
from zarrloader.manifest.history import is_ahead, is_behind, what_is_lacking
from zarrloader.manifest.increments import choose_base
from zarrloader.manifest.model import ALL, FORMAT, Document, Rule, document_with_digest
from zarrloader.manifest.order_defaults import first_order
from zarrloader.manifest.parent_splits import rules_that_follow_parent
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.manifest.versions import DEFAULT, DryVersions, Versions
from zarrloader.order.rowset import RowSet
from zarrloader.storage.exclusive import pause
from zarrloader.store.after_commit import after_commit
from zarrloader.store.store import Store
from zarrloader.text import listing, notice

#: A writer that loses a race pauses for a random time, under a limit that doubles, so that rivals drift apart.
_ATTEMPTS = 200
_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.5
_MAY_NOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS)


#: A function that makes a draft from the manifest's latest version, or from None if the manifest is new.
Drafter = Callable[[Document | None], Draft]


def record_epochs(
    versions: Versions, name: str, planner: EpochPlanner, count: int, with_blocks: bool = True
) -> list[dict[str, Any]]:
    """The records of a split's first epochs in the manifest ``name``."""
    records = []
    for number in range(count):
        epoch = planner.shuffled(number)
        blocks = {"blocks": versions.put_blocks(name, epoch.blocks())} if with_blocks else {}
        records.append({"epoch": number, "seed": planner.seed_of(number), **blocks, "sha256": epoch.digest()})
    return records


class BuiltVersion(NamedTuple):
    """A version that has been computed but not yet committed, with the rows of its splits."""

    #: The document as it will be stored, which may be an increment. See `increments.py`.
    document: Document
    members: dict[str, RowSet]


def _build(store: Store, versions: Versions, name: str, latest: Document | None, draft: Draft) -> BuiltVersion:
    """Compute a draft's splits and epochs, write the files that they need, and return the document."""
    rules, splits = compute_splits(store, versions, draft, store.rows)
    base = _extended_version(store, versions, latest, draft, rules)
    known_rules, known_rows = (len(base.rules), base.data.rows) if base else (0, 0)

    def records(split: str, members: RowSet) -> list[dict[str, Any]]:
        if latest and draft.only_adds_new_data and latest.data.rows == store.rows:  # the order is as it was
            return [record.plain() for record in latest.epochs.get(split, [])]
        return record_epochs(versions, name, EpochPlanner(draft.order, members, split), draft.epochs, base is None)

    parent = latest.version if latest else None
    content = {
        "format": FORMAT,
        "name": name,
        "version": (parent or 0) + 1,
        "parent": parent,
        **({"extends": base.version} if base else {}),
        "message": draft.message or draft.description,
        **({"committed_from": draft.committed_from} if draft.committed_from else {}),
        "data": {"id": store.id, "rows": store.rows},
        "rules": [rule.plain() for rule in rules[known_rules:]],
        "order": draft.order.plain(),
        "splits": {split: versions.put_members(name, rows, known_rows).plain() for split, rows in splits.items()},
        "epochs": {split: records(split, members) for split, members in splits.items()},
    }
    return BuiltVersion(document_with_digest(content), splits)


def build_uncommitted(store: Store, name: str, draft: Draft) -> BuiltVersion:
    """The version that committing would make, but without a version number. Nothing is written."""
    document, members = _build(store, DryVersions.of(store), name, None, draft)
    content = document.plain()
    del content["version"], content["parent"]
    return BuiltVersion(document_with_digest(content), members)


def _has_new_message(versions: Versions, latest: Document, draft: Draft) -> bool:
    """Whether no version has the draft's message yet.

    All versions are searched, because a script that is run again repeats its first message after its last.
    """
    return bool(draft.message) and all(old.message != draft.message for old in versions.newest_first(latest.name))


def _adds_nothing(store: Store, latest: Document, draft: Draft) -> bool:
    """Whether the draft has just the latest version's rules and order. This detects most repeated calls cheaply."""
    is_same = (draft.rules, draft.order, draft.epochs) == (latest.rules, latest.order, latest.recorded_epochs)
    return is_same and draft.base == latest and draft.origin is None and not is_behind(store, latest)


def _changes_nothing(versions: Versions, latest: Document, new: Document) -> bool:
    """Whether a computed version is as good as the latest, so that there is no need to commit it."""
    if new.id != latest.id:
        return False
    # Other rules may give the same rows today but place appended rows differently, so they need a version. Repeating
    # the last rule does not.
    if new.rules not in (latest.rules, [*latest.rules, latest.rules[-1]]):
        return False
    recorded = _epoch_digests(new)
    return all(recorded[split] == digests for split, digests in _epoch_digests(latest).items()) and _is_readable(
        versions, latest
    )


def _epoch_digests(document: Document) -> dict[str, list[str]]:
    return {split: [record.sha256 for record in records] for split, records in document.epochs.items()}


def _is_readable(versions: Versions, document: Document) -> bool:
    """Whether all the splits' files are intact. If not, committing an export again must go ahead and repair them."""
    try:
        for split in document.splits:
            versions.members(document, split)
    except ManifestError:
        return False
    return True


def _extended_version(
    store: Store, versions: Versions, latest: Document | None, draft: Draft, rules: list[Rule]
) -> Document | None:
    """The earlier version on top of which the new one is stored as an increment, or None to store it whole."""
    if latest is None or not draft.only_adds_new_data or len(rules) == len(latest.rules):
        return None
    if rules[: len(latest.rules)] != latest.rules:
        return None
    base = choose_base(versions.chain(latest.name, latest.version or 0), store.rows)
    return base if base and versions.without_erased(base) is base else None


def _commit(store: Store, versions: Versions, name: str, make: Drafter, is_published: bool) -> Document:
    for attempt in range(_ATTEMPTS):
        latest = versions.latest(name)
        if is_published:
            store.check_current()
        if latest and is_ahead(store, latest):
            raise Outdated(f"Data is being added to {store.storage.url}, so this change was not made. Try again.")
        draft = make(latest)
        if latest and draft.only_adds_new_data and not is_behind(store, latest):
            return latest  # a rival was first
        may_repeat = latest is not None and not _has_new_message(versions, latest, draft)
        if latest and may_repeat and _adds_nothing(store, latest, draft):
            return _unchanged(latest)
        stored = _build(store, versions, name, latest, draft).document
        if latest and may_repeat and _changes_nothing(versions, latest, stored):
            return _unchanged(latest)
        if versions.create(stored):
            return stored if stored.extends is None else versions.load(name, stored.version or 0)
        pause(min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2**attempt))
    raise StoreError(f"Other writers keep committing to {name}, so this change was not made. Try again.")


def _unchanged(latest: Document) -> Document:
    notice(f"{latest.title} is the same already, so no version was made.")
    return latest


def commit(store: Store, versions: Versions, name: str, make: Drafter) -> Document:
    """Commit the draft that ``make`` derives from the latest version, again if another writer was first.

    A draft that changes nothing makes no version, and the latest is returned.
    """
    try:
        document = _commit(store, versions, name, make, is_published=True)
    except StorageError as error:
        if isinstance(error, Refused) or getattr(error.__cause__, "errno", None) in _MAY_NOT_WRITE:
            way = "If the repository is read-only, keep splits in a file, with `zarrloader split --out FILE.json`."
            raise type(error)(f"{error} {way}") from error.__cause__
        raise
    # An append that ran while a new manifest was being made did not know its name, so its rows are placed here.
    with after_commit("placing the rows of an append that came meanwhile"):
        if document.version == 1 and (newest := store.newest()).id != store.id:
            commit(newest, Versions.of(newest), name, draft_for_new_data(newest))
    return document


def commit_unpublished(store: Store, versions: Versions, name: str, make: Drafter) -> None:
    """Like ``commit``, for a store whose root has not been written yet."""
    _commit(store, versions, name, make, is_published=False)


def commit_first(store: Store, versions: Versions, rules: Sequence[Rule], url: str) -> None:
    """Commit ``default@1`` for a new repository. Without rules, it has one split of all rows."""
    draft = Draft(list(rules) or [Rule(to=ALL)], first_order(store, url), "ingest", rules_are_accepted=True)
    versions.create(_build(store, versions, DEFAULT, None, draft).document)


def draft_for_new_data(store: Store, rules: Sequence[Rule] = ()) -> Drafter:
    """A function that drafts the version which extends a manifest to the store's new rows and fields.

    The manifest's own rules are repeated for the new rows. ``rules`` are applied after those, and so overrule them.
    """

    def draft(latest: Document | None) -> Draft:
        assert latest is not None
        rows, fields = what_is_lacking(store, latest)
        changes = [f"append {rows:,} rows"] if rows else []
        changes += [f"write {listing(fields)}"] if fields else []
        plain = replace(Draft.after(latest, list(rules), ", ".join(changes)), only_adds_new_data=True)
        return replace(plain, corrections=rules_that_follow_parent(store, latest, plain))

    return draft
