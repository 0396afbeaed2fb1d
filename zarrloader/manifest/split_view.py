"""``SplitView``, which is all that a loader or a report needs of one split. ``Samples`` is its subclass."""

from __future__ import annotations

import re

import numpy as np

from zarrloader.arrays import Array
from zarrloader.errors import ManifestError
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.labels import label_of, read_labels
from zarrloader.manifest.planner import EpochPlanner
from zarrloader.order import balance
from zarrloader.order.epochs import SPREAD_1, ShuffledEpoch
from zarrloader.order.randomness import derive
from zarrloader.order.rowset import RowSet
from zarrloader.text import EVALUATION_NAMES, TRAINING_NAMES, is_held_out, whole_number

_FOR_RESULTS = "predict(ions?)?|preds?|submissions?|submit|infer(ence)?|scor(e|ing)|heldout|devtest|testdev"
#: A word in the name of a split whose results are matched to its rows, as in test2, val_seen, testset and testa.
_EVALUATION_WORD = re.compile(f"({'|'.join(sorted(EVALUATION_NAMES))}|{_FOR_RESULTS})(set|data)?|test[a-z]")


class SplitView:
    """One split in one version of a manifest: its store, its rows, and the orders in which they can come."""

    def __init__(self, manifest: CommittedManifest, name: str) -> None:
        manifest.require_split(name)
        self.manifest = manifest
        self.name = name
        self.rows = manifest.count(name)
        self.store = manifest.store
        #: The ids of all the data that a saved state may name.
        self.known_data = {snapshot.id for snapshot in manifest.opened.catalogue.history}
        self.order = manifest.document.order
        self.data_id = manifest.document.data.id
        self.ref = manifest.ref
        self.version = manifest.version
        self._planner: EpochPlanner | None = None

    @property
    def members(self) -> RowSet:
        """The split's rows, which are read on first use."""
        return self.manifest.members(self.name)

    @property
    def numbers(self) -> RowSet:
        """The numbers that the order shuffles. They are the rows, unless a row has several samples, as with patches."""
        return self.members

    def by_number(self, by_row: Array) -> Array:
        """Turn an array with a value for each row into one with a value for each of ``numbers``."""
        return by_row

    @property
    def planner(self) -> EpochPlanner:
        """The planner of this split's epochs, which is made on first use."""
        if self._planner is None:
            self._planner = EpochPlanner(self.order, self.numbers, self.name)
        return self._planner

    @property
    def slices_store_order(self) -> bool:
        """Whether, in store order, each rank takes one slice of each step."""
        return self.order.algorithm != SPREAD_1

    @property
    def for_evaluation(self) -> bool:
        """Whether the split's name marks it for evaluation, so that it is not shuffled by default.

        A name that also has a word for training, such as train_val, does not.
        """
        name = re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name).lower()
        words = re.findall("[a-z]+", re.sub("(held|hold)[ _-]out", "holdout", name))
        return any(map(_EVALUATION_WORD.fullmatch, words)) and TRAINING_NAMES.isdisjoint(words)

    @property
    def blocks(self) -> int:
        """How many blocks hold any of the split's rows."""
        return self.planner.blocks

    @property
    def lanes(self) -> int:
        """The lanes of a shuffled epoch. A split that fits one window has only one."""
        return self.order.lanes if self.blocks > self.order.window_blocks else 1

    @property
    def identity(self) -> str:
        """A digest for saved states.

        It is equal for two views that give the same rows in the same order for one seed.
        """
        order = self.order.plain() | {"seed": 0}
        return derive(self.manifest.digest(self.name), self.name, *order.values())

    def likely_label(self) -> str | None:
        return label_of(self.store, self.manifest.document)

    def other_version(self, ref: str) -> SplitView | None:
        """This split in the other version that ``ref`` names, if there is one and this one is not pinned."""
        other = self.manifest.other_version(ref)
        return SplitView(other, self.name) if other and other.has_split(self.name) else None

    def shuffled(self, epoch: int, seed: int | None = None) -> ShuffledEpoch:
        """An epoch's order, checked against the manifest's record where it has one."""
        plan = self.planner.shuffled(whole_number(epoch, "epoch"), seed)
        records = self.manifest.document.epochs.get(self.name, [])
        recorded = epoch < len(records) and seed in (None, self.order.seed)
        if recorded and plan.digest() != records[epoch].sha256:
            raise ManifestError(
                f"Epoch {epoch} of {self.name} in {self.manifest.title} does not replay to its recorded digest, so "
                f"the order would not be the recorded one. Report this, with NumPy's version ({np.__version__})."
            )
        return plan

    def class_table(self, field: str, missing_is_a_class: bool = False) -> balance.ClassTable:
        """The table from which ``balance`` draws epochs, for the classes of one field."""
        labels = read_labels(self.store, field)
        members = self.members
        # Classes are numbered among those present, so that classes that an append adds change nothing.
        present = labels.sizes(members) > 0
        numbers = (np.cumsum(present) - 1).astype(labels.codes.dtype)
        codes = numbers[labels.codes[: members.end]]
        values = labels.values[present].tolist()
        missing = next((number for number, value in enumerate(values) if value is None or value != value), None)
        missing = None if missing_is_a_class else missing
        return balance.ClassTable(self.numbers, self.order.block_rows, self.by_number(codes), len(labels), missing)


def split_views(manifest: CommittedManifest) -> dict[str, SplitView]:
    return {name: SplitView(manifest, name) for name in manifest.split_rows}


def default_split(manifest: CommittedManifest) -> str:
    """The only split, or the only one that is not held out, or else train."""
    names = list(manifest.split_rows)
    names = [name for name in names if not is_held_out(name)] or names
    return names[0] if len(names) == 1 else "train"
