"""One version of a manifest, as users hold it."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader import views
from zarrloader.arrays import Array
from zarrloader.errors import ManifestError, UsageError
from zarrloader.manifest.check import check_manifest
from zarrloader.manifest.commit import Draft, check_data, commit
from zarrloader.manifest.edits import RowsOption, describe, move_rule
from zarrloader.manifest.labels import read_labels
from zarrloader.manifest.model import Document, Rule
from zarrloader.manifest.recipe import spread
from zarrloader.manifest.summary import label_of, summarise
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.mixing import mixing_score
from zarrloader.sampling.order import Spread
from zarrloader.sampling.rowset import RowSet
from zarrloader.store.store import Store
from zarrloader.text import notice, suggest, whole_number

EXCLUDED = "(excluded)"


class Manifest:
    """An immutable version of a repository's splits and order. Get one from ``Repository.manifest``.

    Attributes
    ----------
    name : str
    version : int
    splits : dict
        The row count of each split.
    """

    def __init__(self, store: Store, document: Document, pinned: bool = False) -> None:
        if document.data.rows > store.rows:
            store = store.newest()
        check_data(store, document, document.ref)
        self._store, self._document, self._pinned = store, document, pinned
        self._versions = Versions(store.storage)
        self._sets: dict[str, RowSet] = {}
        self.name: str = document.name
        self.version: int = document.version or 0
        self.splits: dict[str, int] = {name: entry.rows for name, entry in document.splits.items()}

    def _members(self, split: str) -> RowSet:
        if split not in self.splits:
            step = " Divide it with `zarrloader split`." if list(self.splits) == ["all"] else ""
            raise ManifestError(f"{self._document.ref} has no split {split!r}. {suggest(split, self.splits)}{step}")
        if split not in self._sets:
            self._sets[split] = self._versions.members(self._document, split)
        return self._sets[split]

    def _all_members(self) -> dict[str, RowSet]:
        return {split: self._members(split) for split in self.splits}

    def _epoch(self, split: str, epoch: int, seed: int | None = None) -> Spread:
        """An epoch's plan, checked against its record where it has one."""
        order, records = self._document.order, self._document.epochs.get(split, [])
        plan = spread(order, self._members(split), split, whole_number(epoch, "epoch"), seed)
        if epoch < len(records) and seed in (None, order.seed) and plan.digest() != records[epoch].sha256:
            raise ManifestError(
                f"Epoch {epoch} of {split} in {self._document.ref} does not replay to its recorded digest, so "
                f"the order would not be the recorded one. Report this, with NumPy's version ({np.__version__})."
            )
        return plan

    def rows(self, split: str) -> Array:
        """The split's row numbers, sorted, as int64."""
        return self._members(split).rows()

    def order(self, split: str, epoch: int = 0) -> Array:
        """The split's rows in the order in which a shuffling loader gives them in an epoch."""
        return self._epoch(split, epoch).rows()

    def mixing(self, split: str, by: str | None = None, batch_size: int = 256) -> float:
        """How well the batches of epoch 0 mix the classes: 1.0 is a true shuffle, and more is worse.

        Parameters
        ----------
        split : str
        by : str, optional
            The label field, the only one that is read. By default, the likeliest.
        batch_size : int
        """
        by = by or label_of(self._store, self._document)
        if by is None:
            raise UsageError(f"No field looks like a label, so name one. {suggest('', self._store.fields)}")
        labels, epoch = read_labels(self._store, by), self._epoch(split, 0)
        windows = (labels.codes[epoch.window(number)] for number in range(epoch.windows))
        return mixing_score(windows, labels.sizes(self._members(split)), whole_number(batch_size, "batch_size", 1))

    def summary(self) -> dict[str, Any]:
        """Rows, class counts, read cost and mixing score for each split, with advice, as plain data."""
        return summarise(self._store, self._document, self._all_members())

    def move(
        self,
        *,
        to: str,
        where: str | Iterable[str] | None = None,
        rows: RowsOption | None = None,
        message: str | None = None,
    ) -> Manifest:
        """Put some rows in a split, and commit and return the next version.

        If newer versions exist the edit is made on top of them, unless this one was asked for by number.

        Parameters
        ----------
        to : str
            The split, which may be a new one.
        where : str or list of str, optional
            Conditions that must all hold, such as ``"label=cat,dog"`` or ``"age>=18"``.
        rows : list of int or str, optional
            Row numbers, or ranges that include both ends, such as ``"10-19,40"``.
        message : str, optional
        """
        edited = self._edit(move_rule(self._store, where, rows, to), message)
        if to not in self.splits:
            notice(f"{to!r} is a new split. If that was not meant: {suggest(to, self.splits)}")
        return edited

    def exclude(
        self, *, where: str | Iterable[str] | None = None, rows: RowsOption | None = None, message: str | None = None
    ) -> Manifest:
        """Take some rows out of every split, as ``move`` names them, and return the next version."""
        return self._edit(move_rule(self._store, where, rows, None), message)

    def _edit(self, rule: Rule, message: str | None) -> Manifest:
        def draft(latest: Document | None) -> Draft:
            if latest is None or (self._pinned and latest.version != self.version):
                raise ManifestError(
                    f"{self._document.ref} is stale: newer versions would be lost. "
                    f"Edit {self.name} without a number, or revert to this version first."
                )
            return Draft.after(latest, [rule], message or describe(rule))

        store = self._store.newest()
        edited = Manifest(store, commit(store, self._versions, self.name, draft))
        for split in self.splits.keys() - edited.splits.keys():
            notice(f"The split {split!r} is now empty, so {edited._document.ref} no longer has it.")
        return edited

    def revert(self, message: str | None = None) -> Manifest:
        """Commit and return a new version with this one's splits and order."""
        draft = replace(Draft.after(self._document, [], ""), message=message or f"revert to {self._document.ref}")
        store = self._store.newest()
        return Manifest(store, commit(store, self._versions, self.name, lambda _: draft))

    def export(self) -> str:
        """The JSON text, for editing and ``Repository.commit``."""
        return self._document.text()

    def log(self) -> list[dict[str, Any]]:
        """This version and its ancestors, newest first, as plain data."""
        entries = []
        for number, modified in self._versions.list(self.name)[self.name].items():
            if number <= self.version:
                document = self._versions.load(self.name, number)
                when = datetime.datetime.fromtimestamp(modified, datetime.UTC).isoformat(timespec="seconds")
                splits = {name: entry.rows for name, entry in document.splits.items()}
                entries.append({"version": number, "time": when, "message": document.message, "splits": splits})
        return entries[::-1]

    def diff(self, other: Manifest) -> dict[tuple[str | None, str | None], int]:
        """How many rows moved between each (split here, split in ``other``). None is no split."""
        check_data(max(self._store, other._store, key=lambda store: store.rows), self._document, self.name)
        check_data(max(other._store, self._store, key=lambda store: store.rows), other._document, other.name)
        old, new = self._all_members(), other._all_members()
        shared = {(a, b): first.overlap(second) for a, first in old.items() for b, second in new.items()}
        moved: dict[tuple[str | None, str | None], int] = {(a, b): n for (a, b), n in shared.items() if a != b}
        moved |= {(a, None): old[a].count - sum(shared[a, b] for b in new) for a in old}
        moved |= {(None, b): new[b].count - sum(shared[a, b] for a in old) for b in new}
        return {pair: count for pair, count in moved.items() if count}

    def check(self) -> list[str]:
        """Look for damage, overlap, leaking groups and identical samples in two splits.

        Returns
        -------
        list of str
            One line for each problem; empty if there is none.
        """
        return list(check_manifest(self._store, self._versions, self._document, samples=True))

    def _view(self) -> views.View:
        document = self._document
        total = sum(self.splits.values())
        rows = [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in self.splits.items()]
        if total < document.data.rows:
            rows.append([EXCLUDED, f"{document.data.rows - total:,}", ""])
        return views.View(f"Manifest {document.ref}", document.message, ["split", "rows", "share"], rows)

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()
