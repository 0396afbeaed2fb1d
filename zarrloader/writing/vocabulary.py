"""Decides whether a text field is stored as categories or as strings, and which code each category gets.

The first pass gathers the distinct texts of each unit, and the assembly makes the decision. A field's vocabulary is the
list of its categories, in the order of their codes.
"""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zarrloader.arrays import TEXT, TEXT_BYTES, Array, spans, text_array
from zarrloader.storage.spill import Spill
from zarrloader.store.staging import STAGING
from zarrloader.text import natural_key
from zarrloader.writing.category_coder import CategoryCoder
from zarrloader.writing.pending import PendingArray, StagedFrame
from zarrloader.writing.pieces import PieceWriter, Receipt
from zarrloader.writing.specs import FieldSpec, TextAs
from zarrloader.writing.stream import Slab
from zarrloader.writing.text_sort import SpilledTexts

#: Text with more distinct values than this is stored as strings, unless it is declared to be categories.
_MOST_CATEGORIES = 1 << 16
#: So is text of which more than 90% is distinct, such as identifiers, unless it has only a few distinct values.
_MOSTLY_DISTINCT, _FEW = 0.9, 32
#: The most bytes of distinct texts that are gathered in memory, for one unit and for all units. If there are more, the
#: assembly reads them from the pieces.
_MOST_UNIT_BYTES, _MOST_GATHERED_BYTES = 256 << 10, 2 << 20
_DECLARED_AT_ONCE = 1 << 16


def may_be_categories(spec: FieldSpec) -> bool:
    return spec.dtype == TEXT and spec.text_as is not TextAs.STRINGS


class _FewTexts:
    """A set of texts that becomes None once it exceeds a size."""

    def __init__(self, most_bytes: int) -> None:
        self.texts: set[str] | None = set()
        self._room = most_bytes

    def add(self, texts: Iterable[str | None] | None) -> None:
        if self.texts is None or texts is None:
            self.texts = None
            return
        new = [text for text in set(texts) - self.texts if text is not None]
        self._room -= sum(map(len, new)) + TEXT_BYTES * len(new)
        self.texts.update(new)
        if self._room < 0:
            self.texts = None


class TextCollector:
    """Gathers the distinct texts of one unit's rows."""

    def __init__(self, specs: Iterable[FieldSpec]) -> None:
        self._found = {spec.name: _FewTexts(_MOST_UNIT_BYTES) for spec in filter(may_be_categories, specs)}

    def add(self, slab: Slab) -> None:
        for name, found in self._found.items():
            found.add(slab[name].to_dense().tolist())

    def distinct(self) -> dict[str, list[str]]:
        """The distinct texts of each field, without the fields that have too many."""
        return {name: sorted(found.texts) for name, found in self._found.items() if found.texts is not None}


class NewCategories(NamedTuple):
    #: The categories that the store does not have yet, in the order of their codes.
    new: list[StagedFrame | Array]
    #: Turns the field's texts into codes. It is None if the stream has given codes already.
    coder: CategoryCoder | None


@dataclass(frozen=True)
class WrittenTexts:
    """The texts of one field, which the first pass has left in pieces."""

    spec: FieldSpec
    values: PendingArray
    receipts: Sequence[Receipt]
    #: The key for a further piece, which holds the new categories if they are too many for memory.
    key: str

    def choose_categories(self, old: Iterable[Array], rows: int) -> NewCategories | None:
        """Decide the categories, or return None if the field is better stored as strings.

        The ``old`` categories keep their codes. The declared ones come next, and then the others in natural order.
        """
        spec = self.spec
        gathered = _FewTexts(_MOST_GATHERED_BYTES)
        for receipt in self.receipts:
            gathered.add(receipt.texts.get(spec.name))
        if spec.text_as is TextAs.AUTO and self._too_many(gathered.texts, rows):
            return None

        coder = CategoryCoder()
        for known in old:
            coder.extend(known.tolist())
        new: list[StagedFrame | Array] = []
        for low, high in spans(0, len(spec.categories), _DECLARED_AT_ONCE):
            new.append(text_array(coder.extend(spec.categories[low:high])))
        if gathered.texts is None:
            new += self._sort_through_a_file(coder)
        else:
            new.append(text_array(coder.extend(sorted(gathered.texts, key=natural_key))))
        return NewCategories(new, coder)

    def _all(self) -> Iterator[list[str | None]]:
        return (part.tolist() for part in self.values.read(self.values.start, self.values.stop))

    def _too_many(self, gathered: set[str] | None, rows: int) -> bool:
        most = min(_MOST_CATEGORIES, max(_FEW, _MOSTLY_DISTINCT * rows))
        if gathered is not None:
            return len(gathered) > most
        seen = CategoryCoder()
        for texts in self._all():
            seen.extend(texts)
            if len(seen) > most:
                return True
        return False

    def _sort_through_a_file(self, coder: CategoryCoder) -> list[StagedFrame]:
        storage = self.values.storage
        scratch = storage.child(STAGING).scratch()
        with tempfile.TemporaryFile(dir=scratch) as file, storage.writer(self.key) as write:
            unsorted, seen = SpilledTexts(Spill(file, scratch)), copy.copy(coder)
            for texts in self._all():
                unsorted.add(seen.extend(texts))
            del seen
            piece = PieceWriter(write)
            for portion in unsorted.in_natural_order():
                piece.add(self.spec.name, text_array(coder.extend(portion)))
            frames = piece.finish({}, {}).frames[self.spec.name]
        return [StagedFrame(self.key, frame) for frame in frames if frame.entries]
