"""Makes one ``Repository`` object see one state of the store, and one version of each manifest."""

from __future__ import annotations

from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import Document
from zarrloader.manifest.versions import Versions
from zarrloader.store.store import Store


class VersionsInUse:
    """Remembers the version that each manifest name gave when it was first used, and keeps giving that version.

    Another process may draw the splits again at any time, and a run that trained on one version must test on it too.
    Only the object's own edits move it on.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._numbers: dict[str, int] = {}
        self._resumed: dict[str, tuple[int, str]] = {}

    def document(self, name: str) -> Document | None:
        """The version of this name that has been used, if any has."""
        return Versions.of(self.store).resolve(f"{name}@{self._numbers[name]}") if name in self._numbers else None

    def resolve(self, ref: str) -> CommittedManifest:
        if ref in self._numbers:
            manifest = CommittedManifest.resolve(self.store, f"{ref}@{self._numbers[ref]}", pinned=False)
        else:
            manifest = CommittedManifest.resolve(self.store, ref)
        if not manifest.pinned:
            manifest = self.use(manifest)
            manifest.resumed = self._resumed
        return manifest

    def use(self, manifest: CommittedManifest) -> CommittedManifest:
        """Use this version from now on and return it.

        If another of the same name is in use already, return that one.
        """
        first = self._numbers.setdefault(manifest.name, manifest.version)
        return manifest if first == manifest.version else self.resolve(manifest.name)

    def every_manifest(self) -> list[CommittedManifest]:
        """The version in use, or else the latest, of every manifest. Listing them does not count as using them."""
        latest = CommittedManifest.all_latest(self.store)
        return [self.resolve(each.name) if each.name in self._numbers else each for each in latest]

    def follow(self, manifest: CommittedManifest) -> None:
        """Switch to a version that this object has just made, and to the newer state of the store that it may be on."""
        if len(manifest.opened.catalogue.history) >= len(self.store.catalogue.history):
            self.store = manifest.opened
        if manifest.version:
            self._numbers[manifest.name] = max(manifest.version, self._numbers.get(manifest.name, 0))
