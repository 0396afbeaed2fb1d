"""One version of a manifest, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from zarrloader.arrays import Array
from zarrloader.errors import UsageError
from zarrloader.manifest.audit import Findings, audit
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.display import manifest_view
from zarrloader.manifest.duplicates import held_out_duplicates
from zarrloader.manifest.file_manifest import open_file
from zarrloader.manifest.moving import MoveRequest, RowsOption, commit_move, commit_revert
from zarrloader.manifest.parsing import Export, is_json_text
from zarrloader.manifest.split_view import SplitView
from zarrloader.manifest.summary import exact_score, summarise
from zarrloader.manifest.versions import Versions, is_name
from zarrloader.manifest.versions_in_use import VersionsInUse
from zarrloader.store.store import Store
from zarrloader.text import notice


class Manifest:
    """An immutable version of a repository's splits and order. Get one from ``Repository.manifest``.

    Attributes
    ----------
    name : str
    version : int or None
        Its number in this copy of the repository. A manifest that was read from a file has none.
    id : str
        A digest of the data, the splits and the order. ``NAME@ID`` names the same rows in every copy.
    splits : dict
        The row count of each split.
    """

    def __init__(self, committed: CommittedManifest, in_use: VersionsInUse) -> None:
        self._committed = committed
        self._in_use = in_use
        self.name: str = committed.name
        self.version: int | None = committed.version or None
        self.id: str = committed.id
        self.splits: dict[str, int] = dict(committed.split_rows)

    def __committed__(self) -> CommittedManifest:
        """Lets ``find_manifest`` reach the version that a user passes in, as ``__fspath__`` does for a path."""
        return self._committed

    def rows(self, split: str) -> Array:
        """The split's row numbers, sorted, as int64."""
        return self._committed.members(split).rows()

    def order(self, split: str, epoch: int = 0) -> Array:
        """The split's rows in the order in which a shuffling loader gives them in an epoch."""
        return SplitView(self._committed, split).shuffled(epoch).rows()

    def mixing(self, split: str, by: str | None = None, batch_size: int = 256) -> float:
        """How well the batches of epoch 0 mix the classes: 1.0 is a true shuffle, and more is worse.

        Parameters
        ----------
        split : str
            The split whose order is scored.
        by : str, optional
            The field of classes, which is the only one that is read. The default is the likeliest label.
        batch_size : int
            The size of the batches that are scored.
        """
        return exact_score(SplitView(self._committed, split), by, batch_size)

    def summary(self) -> dict[str, Any]:
        """Rows, class counts, read cost and mixing score for each split, with advice, as plain data."""
        return summarise(self._committed)

    def move(
        self,
        *,
        to: str,
        where: str | Iterable[str] | None = None,
        rows: RowsOption | None = None,
        message: str | None = None,
    ) -> Manifest:
        """Put some rows in a split, and commit and return the next version.

        If newer versions exist, the edit is made on top of them, unless this version was asked for by number or id.

        Parameters
        ----------
        to : str
            The split, which may be a new one.
        where : str or list of str, optional
            Conditions that must all hold, such as ``"label=cat,dog"`` or ``"age>=18"``.
        rows : list of int or str, optional
            Row numbers, or ranges that include both ends, such as ``"10-19,40"``.
        message : str, optional
            A note for the manifest's log.
        """
        return self._followed_by(commit_move(self._committed, MoveRequest(to, where, rows, message)))

    def exclude(
        self, *, where: str | Iterable[str] | None = None, rows: RowsOption | None = None, message: str | None = None
    ) -> Manifest:
        """Take some rows out of every split, and return the next version. The arguments are those of ``move``."""
        return self._followed_by(commit_move(self._committed, MoveRequest(None, where, rows, message)))

    def revert(self, message: str | None = None) -> Manifest:
        """Commit and return a new version with this one's splits and order."""
        return self._followed_by(commit_revert(self._committed, message))

    def _followed_by(self, committed: CommittedManifest) -> Manifest:
        """Wrap the version that an edit made, and move the repository object on to that version."""
        if committed is self._committed:
            return self
        self._in_use.follow(committed)
        return Manifest(committed, self._in_use)

    def export(self) -> str:
        """The JSON text, to keep in a file, use as a reference, or edit and commit."""
        return self._committed.document.text()

    def log(self) -> list[dict[str, Any]]:
        """This version and its ancestors, newest first, as plain data."""
        return self._committed.log()

    def diff(self, other: Manifest) -> dict[tuple[str | None, str | None], int]:
        """Count the rows that moved, by the pair of their split here and in ``other``. None stands for no split."""
        return self._committed.moves_to(other.__committed__())

    def check(self) -> Findings:
        """Look for damage, overlap, leaking groups, ordered splits out of order, and equal samples in two splits.

        Returns
        -------
        list of str
            One line for each problem; empty if there is none. Its attributes ``checked`` and ``not_checked``
            list what was looked for, and what was not.
        """
        return audit(self._committed)

    def duplicates(self, fields: str | Iterable[str] | None = None) -> Array:
        """The held-out rows that equal a training row, sorted, as int64. ``exclude(rows=...)`` takes them.

        Parameters
        ----------
        fields : str or list of str, optional
            The fields to compare. By default those that ``check`` compares, which leaves ids out.
        """
        return held_out_duplicates(self._committed.store, self._committed.all_members(), fields)

    def __repr__(self) -> str:
        return manifest_view(self._committed).text()

    def _repr_html_(self) -> str:
        return manifest_view(self._committed).html()


#: What users may give for a manifest.
Reference = Manifest | Export


def find_manifest(in_use: VersionsInUse, choice: Reference) -> CommittedManifest:
    """Find the version that a ``manifest=`` argument names, as one repository object sees it."""
    store = in_use.store
    if isinstance(choice, Manifest):
        return choice.__committed__().pinned_in(store)
    if isinstance(choice, str) and not _is_export(store, choice):
        return in_use.resolve(choice)
    if isinstance(choice, str | os.PathLike | Mapping):
        return open_file(store, choice)
    raise UsageError(
        f"A manifest cannot be given as {type(choice).__name__}. Give a name such as default@3, a Manifest, "
        "or an export: its path, its text or a dict."
    )


def _is_export(store: Store, text: str) -> bool:
    if is_json_text(text) or "/" in text or os.sep in text:
        return True
    if not text.lower().endswith(".json"):
        return False
    # A manifest's name may end in .json too.
    if not (is_name(text) and Versions(store.storage).has(text)):
        return True
    if os.path.exists(text):
        notice(f"Using the repository's manifest {text}. For the file of that name, write ./{text}.")
    return False
