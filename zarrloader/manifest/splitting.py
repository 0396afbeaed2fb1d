"""Carries out ``Repository.split``: it makes versions that divide the rows, or that change only their order.

``repeats.py`` says whether the call was made before, ``new_rule.py`` writes its rule, and ``held_out.py`` checks the
result before anything is committed.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from zarrloader.errors import UsageError
from zarrloader.manifest.appending import edit_newest
from zarrloader.manifest.commit import build_uncommitted, commit
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.draft import RECORDED_EPOCHS, Draft, compute_splits, describe
from zarrloader.manifest.file_manifest import FileManifest, manifest_in_file, write_files
from zarrloader.manifest.held_out import require_folds_current, require_held_out_kept, require_no_leak
from zarrloader.manifest.model import ALL, Document, Rule
from zarrloader.manifest.new_rule import new_rule
from zarrloader.manifest.order_defaults import choose_order
from zarrloader.manifest.parsing import local_path
from zarrloader.manifest.repeats import repeated_rule, rules_in_force
from zarrloader.manifest.split_request import SplitRequest
from zarrloader.manifest.versions import DEFAULT, Versions
from zarrloader.manifest.versions_in_use import VersionsInUse
from zarrloader.order.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import notice


def make_splits(in_use: VersionsInUse, request: SplitRequest) -> list[CommittedManifest]:
    """Commit the new version or write its file, and return it. With folds, there is one for each fold."""
    if request.out is not None:
        return _SplitCall.of(in_use, request, in_use.store.newest()).write_files(local_path(request.out))
    return edit_newest(in_use.store, lambda store: _SplitCall.of(in_use, request, store).commit_versions())


@dataclass(frozen=True)
class _SplitCall:
    """One call of ``split``, on one state of the store."""

    in_use: VersionsInUse
    request: SplitRequest
    store: Store
    #: The version that the call starts from, if it makes folds, a file, or a manifest with a new name.
    parent: CommittedManifest

    @classmethod
    def of(cls, in_use: VersionsInUse, request: SplitRequest, store: Store) -> _SplitCall:
        versions = Versions.of(store)
        latest = versions.latest(request.name) or versions.resolve(DEFAULT)
        used = in_use.document(latest.name)
        # Folds must keep out the test rows that the caller knows, even if another process has drawn others since.
        is_redrawn = used is not None and _written_rules(used) != _written_rules(latest)
        parent = versions.load(latest.name, used.version or 0) if used and is_redrawn else latest
        # With nothing held out in the repository, the splits to divide further can only be those of the file.
        divides_further = request.folds or request.within not in (None, ALL)
        in_file = None
        if request.out and divides_further and list(parent.splits) == [ALL]:
            in_file = manifest_in_file(store, local_path(request.out), lambda _: True)
        return cls(in_use, request, store, in_file or CommittedManifest(store, parent))

    @property
    def _names(self) -> list[str]:
        name, folds = self.request.name, self.request.folds
        return [f"{name}-fold{fold}" for fold in range(folds)] if folds else [name]

    def commit_versions(self) -> list[CommittedManifest]:
        store, versions = self.store, Versions.of(self.store)
        if self.request.folds:
            # If one fold is refused, none is committed.
            for fold, name in enumerate(self._names):
                compute_splits(store, versions, self._draft(name, fold, versions.latest(name)), store.rows)
        documents = [
            commit(store, versions, name, partial(self._draft, name, fold)) for fold, name in enumerate(self._names)
        ]
        return self._use_from_now_on([CommittedManifest(store, document) for document in documents])

    def write_files(self, out: str) -> list[CommittedManifest]:
        stem, suffix = os.path.splitext(out)
        if suffix.lower() != ".json":
            raise UsageError(
                f"--out takes a path that ends in .json, so that it can name a manifest later, not {out!r}."
            )
        manifests = []
        for fold, name in enumerate(self._names):
            path = f"{stem}{name.removeprefix(self.request.name)}{suffix}"  # a fold's file ends as its name does
            earlier = manifest_in_file(self.store, path, self._repeats)
            if earlier is None:
                draft = self._draft(name, fold, None)
            else:
                draft = replace(
                    self._repetition(earlier), rules_are_accepted=True, description=earlier.document.message
                )
            if earlier or self.parent.path:
                draft = replace(draft, base=None)  # a file's splits are not stored, so its rules are applied again
            document, members = build_uncommitted(self.store, name, draft)
            manifests.append(FileManifest(self.store, document, path, members))
        write_files(manifests, self.request.force)
        return self._use_from_now_on(list(manifests))

    def _use_from_now_on(self, manifests: list[CommittedManifest]) -> list[CommittedManifest]:
        """Make the ``Repository`` object use the new versions from now on, and return them."""
        for manifest in manifests:
            self.in_use.follow(manifest)
        if self.parent.version:
            self.in_use.use(self.parent)
        return manifests

    def _repeats(self, document: Document) -> Rule | None:
        return repeated_rule(document, self.request)

    def _draft(self, name: str, fold: int, latest: Document | None) -> Draft:
        """The draft for the manifest ``name``, whose latest version is ``latest``.

        ``fold`` is 0 if there are no folds.
        """
        request = self.request
        before = None if latest is None else CommittedManifest(self.store, latest)
        # Folds always start from their parent, so that other folds do not divide the old ones.
        base = before if before and not request.folds else self.parent
        if not request.keys:
            return self._with_order(Draft.after(base.document, [], "change the order"), request.order_seed)
        if before and self._repeats(before.document):
            return self._repetition(before)
        if request.within and not request.folds and self._repeats(base.document):
            return self._repetition(base)

        rule = new_rule(self.store, base.document, request, is_new_name=before is None)
        if request.folds:
            rule = rule.changed(fold=fold)
        draft = Draft.after(base.document, [rule], describe(rule), request.message)
        if rule.places_all:
            if not any(old.excludes for old in base.document.rules):
                draft = replace(draft, rules=[rule], written_for=None)  # the earlier rules no longer affect any row
            elif base.document.excluded_rows and name != base.name and not fold:
                notice(f"The {base.document.excluded_rows:,} rows that {base.ref} excludes stay out of {name} too.")

        def check(splits: Mapping[str, RowSet]) -> None:
            if before and not request.replace:
                require_held_out_kept(before, request, rule, splits)
            require_no_leak(self.store, base, request, rule, splits)

        draft = replace(draft, check=check, epochs=draft.epochs or RECORDED_EPOCHS)
        return self._with_order(draft, request.order_seed)

    def _repetition(self, manifest: CommittedManifest) -> Draft:
        """The draft for a call that was made before. It moves no row, but may change the order's settings.

        The call's seed is usually not applied again, because a later call may have changed the order since.
        """
        rule = self._repeats(manifest.document)
        assert rule is not None
        if self.request.folds and not self.request.replace:
            require_folds_current(self.parent, manifest, self.request)
        is_last = rule == rules_in_force(manifest.document)[-1]
        seed = self.request.order_seed if is_last and not rule.draws else None
        return self._with_order(Draft.after(manifest.document, [], "change the order"), seed)

    def _with_order(self, draft: Draft, seed: int | None) -> Draft:
        request = self.request
        return replace(
            draft,
            order=choose_order(self.store, draft.order, request.window, request.lanes, seed),
            epochs=draft.epochs if request.epochs is None else request.epochs,
            message=request.message,
        )


def _written_rules(document: Document) -> list[Rule]:
    """The rules that people wrote, without those that were added for appended rows."""
    return [rule.on_newest_values for rule in document.rules if rule.first_row == 0]
