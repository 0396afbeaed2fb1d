"""Manifests that are used straight from an exported file, without being committed.

Their splits are computed from the file's rules and held in memory, so they work on a read-only repository.
"""

from __future__ import annotations

import pathlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from zarrloader.errors import ManifestError, Refused, UsageError
from zarrloader.manifest.committed import CommittedManifest, log_entry, require_same_data
from zarrloader.manifest.draft import Draft, compute_splits
from zarrloader.manifest.model import FORMAT, Document, Members, document_with_digest
from zarrloader.manifest.parsing import UNNAMED, Export, read_export
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.manifest.versions import DryVersions, Versions, parse_members
from zarrloader.order.rowset import RowSet
from zarrloader.storage.outputs import write_outputs
from zarrloader.store.store import Store
from zarrloader.text import notice, plural

#: How an export begins, also after an editor or a formatter has saved it.
_MARK = re.compile(rb'(?s)(?=.*"format"\s*:\s*\d)(?=.*"rules"\s*:\s*\[).*"data"\s*:\s*\{\s*"id"')


class FileManifest(CommittedManifest):
    """A manifest from a file. Its version is 0, because a number in the file counts the versions of some other copy.

    ``origin`` is what errors call the file. A pickle includes the splits' rows, so it no longer needs the file.
    """

    def __init__(self, store: Store, document: Document, origin: str, members: dict[str, RowSet]) -> None:
        _require_its_data(store, document, origin)
        super().__init__(store, document, pinned=True)
        self.origin = origin
        self.path = None if origin == UNNAMED else origin
        self.version = 0
        self.ref = f"{self.name}@{self.id}"
        self._members = dict(members)

    @property
    def title(self) -> str:
        return f"{self.path} (id {self.id})" if self.path else self.ref

    def pinned_in(self, store: Store) -> CommittedManifest:
        erased = RowSet.from_rows(store.erased)
        if any(rows.overlap(erased) for rows in self._members.values()):
            raise _has_erased_rows(store, self.origin)
        return FileManifest(store, self.document, self.origin, self._members)

    def require_committed(self) -> None:
        raise ManifestError(
            f"{self.title} is an export, so it has no next version. Commit it first with `zarrloader manifest commit`, "
            'or add a rule to it and remove its key "splits".'
        )

    def log(self) -> list[dict[str, Any]]:
        return [log_entry(self.document, None, None)]


def open_file(store: Store, export: Export) -> FileManifest:
    manifest = _opened(store, *read_export(export))
    if (appended := store.rows - manifest.document.data.rows) > 0:
        notice(
            f"{manifest.origin} was written before {plural(appended, 'row')} of {store.storage.url} came, so they are "
            "in none of its splits. Committing it places them."
        )
    return manifest


def _opened(store: Store, given: Document, origin: str) -> FileManifest:
    _require_its_data(store, given, origin)
    document, members = given, _stored_members(store, given)
    if members is None:
        document, members = _computed(store, given, origin)
    return FileManifest(store, document, origin, members)


def manifest_in_file(store: Store, path: str, is_wanted: Callable[[Document], object]) -> FileManifest | None:
    """The manifest in a file. None unless the file exists, describes this data, and passes the test ``is_wanted``."""
    try:
        given, origin = read_export(pathlib.Path(path))
    except ManifestError:
        return None
    return _opened(store, given, origin) if store.place_of(given.data.id) is not None and is_wanted(given) else None


def require_no_erased_rows(store: Store, given: Document, origin: str) -> None:
    """Refuse to commit an unedited file whose rows were erased. Its rules would draw other splits from the rest."""
    if len(store.erased) and given.is_untouched:
        _opened(store, given, origin)


def write_files(manifests: Sequence[FileManifest], force: bool) -> None:
    files = {manifest.origin: manifest.document.text().encode() for manifest in manifests}
    write_outputs(files, force, is_a_manifest)


def is_a_manifest(beginning: bytes) -> bool:
    """Whether a file begins like one that was exported."""
    return bool(_MARK.match(beginning[:4096]))


def _require_its_data(store: Store, document: Document, origin: str) -> None:
    if store.place_of(document.data.id) is None and store.newest().place_of(document.data.id) is not None:
        raise ManifestError(
            f"{origin} has rows or fields that {store.storage.url} lacked when it was opened. Open it again."
        )
    require_same_data(store, document, origin)


def _stored_members(store: Store, given: Document) -> dict[str, RowSet] | None:
    """The stored splits, if the repository has exactly this version. Then no rule has to be applied. Otherwise None."""
    versions = Versions.of(store)
    with suppress(ManifestError, Refused):  # the file needs nothing of manifests/, whatever state that is in
        if given.version and versions.find(given.name, given.version) == given:
            return {split: versions.members(given, split) for split in given.splits}
    return None


def _computed(store: Store, given: Document, origin: str) -> tuple[Document, dict[str, RowSet]]:
    """Apply the file's rules, as a commit would, and check the results against any that the file records."""
    versions = DryVersions.of(store)
    # If the file records splits, their digests check the rules. If it does not, a person has just written the rules,
    # and each must have an effect.
    draft = Draft(given.rules, given.order, given.message, origin=origin, rules_are_accepted=bool(given.splits))
    rules, members = compute_splits(store.as_of(given.data.id), versions, draft, given.data.rows)
    splits = {split: versions.put_members(given.name, rows) for split, rows in members.items()}
    if not given.splits:
        content = {key: value for key, value in given.plain().items() if key not in ("epochs", "sha256")}
        content["format"] = FORMAT
        content["rules"] = [rule.plain() for rule in rules]
        content["splits"] = {split: entry.plain() for split, entry in splits.items()}
        return document_with_digest(content), members

    for split in given.splits | splits:
        in_both = split in given.splits and split in splits
        if not (in_both and _agrees(given.splits[split], splits[split], members[split], versions.erased)):
            if versions.erased.count and given.is_untouched:
                raise _has_erased_rows(store, origin)
            raise _disagreement(origin, f"its rules give other rows than splits.{split} records")
    # The epochs of an untouched file are replayed when they are used, as a committed version's are.
    if not given.is_untouched:
        _require_recorded_epochs(given, members, origin)
    return given, members


def _agrees(recorded: Members, computed: Members, rows: RowSet, erased: RowSet) -> bool:
    """Whether a split as the file records it has the same rows as the split that was computed."""
    if (recorded.rows, recorded.sha256) != (computed.rows, computed.sha256):
        return False
    if recorded.members == computed.members:
        return True
    # After many appends the same rows are listed in several parts, of which the files are not at hand.
    try:
        ranges, files = parse_members(recorded)
    except UsageError:
        return False
    if any(stop > max(rows.end, erased.end) for _, stop in ranges):
        return False
    listed = RowSet.from_ranges(ranges).without(erased)
    if not files:
        return listed.digest == rows.digest
    return listed.overlap(rows) == listed.count


def _require_recorded_epochs(given: Document, members: dict[str, RowSet], origin: str) -> None:
    for split, rows in members.items():
        planner = EpochPlanner(given.order, rows, split)
        for number, record in enumerate(given.epochs.get(split, [])):
            if (record.epoch, record.sha256) != (number, planner.shuffled(number).digest()):
                raise _disagreement(origin, f"its order gives another epoch than epochs.{split}[{number}] records")


def _disagreement(origin: str, cause: str) -> ManifestError:
    return ManifestError(
        f'{origin}: {cause}. If you have edited rules or order, remove the key "splits", and they are computed '
        "afresh. Otherwise restore the file, or export it again."
    )


def _has_erased_rows(store: Store, origin: str) -> ManifestError:
    return ManifestError(
        f"{origin} has rows that have since been erased from {store.storage.url}, so it cannot give its splits any "
        "more. Export the manifest again if the repository has it. Otherwise split anew into another file, and train "
        "anew, since only --key draws the same test rows again. Committed manifests keep their splits through erasing."
    )
