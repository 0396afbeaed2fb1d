"""``CommittedManifest``: one version of a manifest, together with the store that it describes.

The public ``Manifest`` wraps it, and the rest of the package uses it directly.
"""

from __future__ import annotations

import datetime
import warnings
from functools import partial
from typing import Any

from zarrloader.errors import ManifestError, UsageError, ZarrloaderWarning
from zarrloader.manifest.history import is_ahead, is_behind, what_is_lacking
from zarrloader.manifest.model import ALL, Document
from zarrloader.manifest.versions import Versions, parse_ref
from zarrloader.order.rowset import RowSet
from zarrloader.store.catalogue import Snapshot
from zarrloader.store.store import Store
from zarrloader.text import is_held_out, listing, notice, plural, suggest

#: The split that some rows leave, and the split that they enter. None stands for no split.
Move = tuple[str | None, str | None]


def require_same_data(store: Store, document: Document, origin: str) -> None:
    if Snapshot(document.data.rows, document.data.id) not in store.catalogue.history:
        raise ManifestError(
            f"{origin}: data.id names other data ({document.data.rows:,} rows, id {document.data.id}) than "
            f"{store.storage.url} holds ({store.rows:,} rows, id {store.id}). Ingest the same files with "
            "the same options, in the same appends, or export a manifest of this repository."
        )


def describe_lag(store: Store, latest: Document) -> str:
    """The message for a manifest that lacks the store's newest rows or fields."""
    rows, fields = what_is_lacking(store, latest)
    if not rows:
        return (
            f"{latest.ref} lacks the newest {listing(fields)} of {store.storage.url}, because adding fields was "
            "interrupted. The manifest gets them when that is run again, or at its next change."
        )
    return (
        f"{latest.ref} lacks the last {plural(rows, 'row')} of {store.storage.url}, because "
        "an append was interrupted. They are in no split until it is run again, or the manifest is next changed."
    )


def log_entry(document: Document, version: int | None, time: str | None) -> dict[str, Any]:
    entry = {"version": version, "id": document.id, "time": time}
    return entry | {"message": document.message, "splits": document.split_rows}


def _describe_newer_data(store: Store, document: Document) -> str:
    """The message for a version whose rows or fields came after the store was opened."""
    if document.data.rows == store.rows:
        return (
            f"{document.ref} has fields that {store.storage.url} lacked when it was opened. Use the repository that "
            "add_fields returns, or open it again. If adding them was interrupted, run that again."
        )
    return (
        f"{document.ref} has {document.data.rows:,} rows, and {store.storage.url} had {store.rows:,} when it was "
        "opened. Open it again once the append has finished, or run that again if it was interrupted."
    )


def _visible(store: Store, versions: Versions, latest: Document) -> Document | None:
    """The latest version that has no rows or fields beyond those that ``store`` had when it was opened."""
    if not is_ahead(store, latest):
        return latest
    return versions.latest_before(latest, partial(is_ahead, store))


class CommittedManifest:
    """One version, whose splits are read on demand.

    ``pinned`` says that the user asked for exactly this version, so a loaded state may not switch to another.
    """

    def __init__(self, store: Store, document: Document, pinned: bool = False) -> None:
        if Snapshot(document.data.rows, document.data.id) not in store.catalogue.history:
            store.require_in_place()
            if is_ahead(store, document):
                raise ManifestError(_describe_newer_data(store, document))
        require_same_data(store, document, document.ref)
        #: `opened` is the store as the repository was opened, and `store` has the fields and values of this version.
        self.opened = store
        self.store = store.as_of(document.data.id)
        self.document = document
        self.pinned = pinned
        self.versions = Versions.of(store)
        self.name = document.name
        self.version = document.version or 0
        self.id = document.id
        #: The reference to this version in this repository, such as default@3.
        self.ref = document.ref
        #: The path of the exported file, if this version was read from one or written to one.
        self.path: str | None = None
        self.split_rows = document.split_rows
        self._members: dict[str, RowSet] = {}
        #: By manifest name: the earlier version on which a run has resumed, and the split that it trains on. All the
        #: manifests of one `Repository` object share this dict.
        self.resumed: dict[str, tuple[int, str]] = {}

    @property
    def title(self) -> str:
        """The name, version and id, for messages."""
        return self.document.title

    @classmethod
    def resolve(cls, store: Store, ref: str, pinned: bool = True) -> CommittedManifest:
        """The version that a reference names. A bare name gives the latest version for the data that ``store`` has.

        ``pinned`` applies only if the reference has a number or an id.
        """
        versions = Versions.of(store)
        try:
            document = versions.resolve(ref)
        except ManifestError:
            store.require_in_place()
            raise
        if parse_ref(ref)[1] is not None:
            return cls(store, document, pinned)
        visible = _visible(store, versions, document) or document
        manifest = cls(store, visible)
        if visible is not document:
            notice(f"{_describe_newer_data(store, document)} Until then, {visible.ref} is the latest.")
        elif is_behind(store, visible):
            warnings.warn(describe_lag(store, visible), ZarrloaderWarning, stacklevel=2)
        return manifest

    @classmethod
    def all_latest(cls, store: Store) -> list[CommittedManifest]:
        versions = Versions.of(store)
        latest = (versions.load(name, max(numbers)) for name, numbers in versions.list().items())
        return [cls(store, visible) for document in latest if (visible := _visible(store, versions, document))]

    def pinned_in(self, store: Store) -> CommittedManifest:
        """This version, pinned, for use with the store of the ``Repository`` object that a user has passed it to."""
        if self.store.storage.url != store.storage.url:
            raise ManifestError(
                f"That manifest belongs to {self.store.storage.url}. To use it here, give manifest.export() "
                "in its place, or commit that: repo.commit(manifest.export())"
            )
        if len(store.erased) > len(self.opened.erased):
            return CommittedManifest.resolve(store, self.ref)
        return CommittedManifest(store, self.document, pinned=True)

    def other_version(self, ref: str) -> CommittedManifest | None:
        """Another version of this manifest that ``ref`` names by number or id.

        None if there is none, or this one is pinned.
        """
        try:
            name, which = parse_ref(ref)
        except UsageError:
            return None
        if self.pinned or name != self.name or which in (None, self.version, self.id):
            return None
        document = self.versions.find(name, which)
        return None if document is None else CommittedManifest(self.opened, document)

    def require_unseen_by_resumed_run(self, split: str) -> None:
        """Refuse to read a held-out split if a resumed run trains on some of its rows.

        A resumed run keeps the version that it was saved on, and this later version may have drawn the splits again.
        """
        if self.name not in self.resumed or not is_held_out(split):
            return
        version, trained_on = self.resumed[self.name]
        earlier = CommittedManifest(self.opened, self.versions.resolve(f"{self.name}@{version}"))
        if count := earlier.members(trained_on).overlap(self.members(split)):
            raise ManifestError(
                f"The run that was resumed trains on {trained_on} of {earlier.ref}, which has {plural(count, 'row')} "
                f"of {split} in {self.ref}. To evaluate it, make this loader with manifest={earlier.ref!r}."
            )

    def require_committed(self) -> None:
        """Raise unless this manifest can be edited.

        Only ``FileManifest`` raises, because a file has no next version.
        """

    def has_split(self, split: str) -> bool:
        return split == ALL or split in self.split_rows

    def require_split(self, split: str) -> None:
        if not isinstance(split, str):
            raise UsageError(f"A split is one name, not {split!r}. For the rows of every split, name {ALL!r}.")
        if self.has_split(split):
            return
        message = f"{self.ref} has no split {split!r}. {suggest(split, self.split_rows)}"
        latest = self.versions.latest(self.name) if self.version and not self.pinned else None
        if latest and split in latest.splits:
            message += f" It is in {latest.ref}, which came after this repository was opened. Open it again."
        elif list(self.split_rows) == [ALL]:
            message += " Divide it with `zarrloader split`."
        raise ManifestError(message)

    def erased_from(self, split: str) -> RowSet:
        """The rows that the split had when this version was committed, and that have been erased since."""
        if not (self.version and self.versions.erased.count):
            return RowSet.union([])
        return self.versions.erased_from(self.name, self.version, split)

    def members(self, split: str) -> RowSet:
        self.require_split(split)
        if split not in self._members:
            if split in self.split_rows:
                self._members[split] = self.versions.members(self.document, split)
            else:
                self._members[split] = RowSet.union(self.all_members().values())
        return self._members[split]

    def count(self, split: str) -> int:
        return self.split_rows[split] if split in self.split_rows else self.members(split).count

    def digest(self, split: str) -> str:
        """The SHA-256 digest of a split's rows."""
        return self.document.splits[split].sha256 if split in self.split_rows else self.members(split).digest

    def all_members(self) -> dict[str, RowSet]:
        return {split: self.members(split) for split in self.split_rows}

    def log(self) -> list[dict[str, Any]]:
        """This version and its ancestors, newest first."""
        entries = []
        for number, modified in self.versions.list(self.name)[self.name].items():
            if number > self.version:
                continue
            document = self.versions.load(self.name, number)
            time = datetime.datetime.fromtimestamp(modified, datetime.UTC).isoformat(timespec="seconds")
            entries.append(log_entry(document, number, time))
        return entries[::-1]

    def moves_to(self, other: CommittedManifest) -> dict[Move, int]:
        """For each pair of a split here and a different split in ``other``, how many rows have moved between them."""
        for first, second in ((self, other), (other, self)):
            # Only the longer store has both snapshots in its history.
            longer = max(first.opened, second.opened, key=lambda store: len(store.catalogue.history))
            require_same_data(longer, first.document, first.name)
        old, new = self.all_members(), other.all_members()
        shared = {(source, target): old[source].overlap(new[target]) for source in old for target in new}

        moves: dict[Move, int] = {}
        for (source, target), count in shared.items():
            if source != target:
                moves[source, target] = count
        for source in old:
            moves[source, None] = old[source].count - sum(shared[source, target] for target in new)
        for target in new:
            moves[None, target] = new[target].count - sum(shared[source, target] for source in old)
        return {move: count for move, count in moves.items() if count}
