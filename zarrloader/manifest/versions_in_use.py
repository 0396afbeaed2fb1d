"""What one ``Repository`` object sees: one state of the store, and one version of each manifest."""

from __future__ import annotations

from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import Document
from zarrloader.manifest.versions import Versions
from zarrloader.store.store import Store


class VersionsInUse:
    """Another process may redraw the splits at any time. A run that trained on one version must test on it too."""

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
        """This version from now on, unless another of its name was used before."""
        first = self._numbers.setdefault(manifest.name, manifest.version)
        return manifest if first == manifest.version else self.resolve(manifest.name)

    def every_manifest(self) -> list[CommittedManifest]:
        """Only looking at them does not count as using them."""
        latest = CommittedManifest.all_latest(self.store)
        return [self.resolve(each.name) if each.name in self._numbers else each for each in latest]

    def follow(self, manifest: CommittedManifest) -> None:
        """A version is made for the newest rows, and whoever has just made one expects to find it."""
        if len(manifest.opened.catalogue.history) >= len(self.store.catalogue.history):
            self.store = manifest.opened
        if manifest.version:
            self._numbers[manifest.name] = max(manifest.version, self._numbers.get(manifest.name, 0))
