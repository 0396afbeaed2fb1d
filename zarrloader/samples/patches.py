"""The samples of the option ``patch``, which are boxes cut from rows.

A row has several patches, so the order cannot shuffle row numbers. It shuffles patch numbers, which count through the
patches of one row after another. Each number then becomes an id that says all that later stages need. The id's low bits
are the row. The bits above are the patch's line in a table, its index in the row's grid, or the random key from which
its origin is computed.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zarrloader.arrays import Array, distinct, offsets_of
from zarrloader.errors import UsageError
from zarrloader.order import patches as algorithm
from zarrloader.order.balance import ClassTable
from zarrloader.order.epochs import Epoch, RewrittenEpoch
from zarrloader.order.randomness import derive, raw_keys
from zarrloader.order.rowset import RowSet
from zarrloader.samples.base import SampleOptions, Samples
from zarrloader.samples.foreground import Foreground
from zarrloader.samples.patch_axes import PatchCut, has_axes, resolve_axes
from zarrloader.samples.patch_options import Patches
from zarrloader.store.axes import static_field
from zarrloader.store.box_reader import BoxReader
from zarrloader.store.schema import Field
from zarrloader.text import format_shape, listing

if TYPE_CHECKING:
    from zarrloader.samples.patch_table import ListedPatches

#: The most patches in an epoch. The order takes one bit of memory for each.
_MOST_PATCHES = 1 << 32


class PatchSamples(Samples):
    """Patches at random places, on a grid or from a table.

    ``members`` has their rows, and ``rows`` counts the patches.
    """

    noun = "patch"

    def choose(self, allowed: RowSet) -> RowSet:
        """Work out how each key is cut and how many patches each row has, and return the patch numbers."""
        store, rows, names = self.store, allowed.rows(), self.options.fields
        self.patches = patches = Patches.of(self.options.patch)
        self.is_random = patches.at is None and self._is_shuffled
        fields = [store.fields[name] for name in names if name in store.fields]
        self._readers = {field.name: BoxReader(store, field) for field in fields if has_axes(field)}
        if not self._readers:
            raise UsageError(
                f"patch needs a field of arrays, and the loader has only {listing(names)}. Add one to fields."
            )
        self.axes = resolve_axes(store, list(self._readers.values()), patches.shape, rows)
        self._static_fields = {name: static_field(store, name) for name in names if name in store.statics}
        cuts = {name: self.axes.cut_of_field(reader) for name, reader in self._readers.items()}
        cuts |= {name: self.axes.cut_of_static(field) for name, field in self._static_fields.items()}
        self.cuts = {name: cut for name, cut in cuts.items() if cut}
        self._preferred = [self._foreground(name) for name in patches.prefer or ()]
        self._listed = self._listed_patches(allowed)

        self._rows = distinct(self._listed.rows) if self._listed else rows[self.axes.sizes(rows).all(axis=1)]
        if not len(self._rows):
            cause = "at lists none for its rows" if self._listed else f"its rows have no {self.largest}"
            raise UsageError(f"{self.name!r} has no patch, because {cause}. Choose another split.")
        #: For each row, the number of its first patch. The last entry is the number of all patches.
        self.first_positions = offsets_of(self._counts())
        self._row_bits = int(self._rows[-1]).bit_length()
        block = algorithm.patches_in_block(math.prod(self.cuts[self.largest].field.shape))
        self.order = self.order.model_copy(update={"block_rows": block, "window_blocks": algorithm.WINDOW_BLOCKS})
        return RowSet.from_ranges([(0, int(self.first_positions[-1]))])

    @property
    def _is_shuffled(self) -> bool:
        return not self.for_evaluation if self.options.shuffle is None else bool(self.options.shuffle)

    @property
    def largest(self) -> str:
        """The field that the patch's axes refer to."""
        return self.axes.largest.stored.name

    def _foreground(self, name: str) -> tuple[Foreground, PatchCut]:
        if name in self.store.statics:
            raise UsageError(f"prefer takes a field, and {name} is a static variable. List the patches with at.")
        field = self.store.field(name)
        reader = self._readers.get(name) or (BoxReader(self.store, field) if has_axes(field) else None)
        cut = self.axes.cut_of_field(reader) if reader else None
        if reader is None or cut is None or len(cut.moving) < len(self.axes.moving):
            raise UsageError(
                f"prefer names {name}, which has another shape than {self.largest} along the axes of the patch: a "
                f"sample of it is {format_shape((reader or field).shape)}, and one of {self.largest} is "
                f"{format_shape(self.axes.largest.shape)}. Name a mask on the same grid."
            )
        return Foreground(self.store, reader, cut), cut

    def _listed_patches(self, allowed: RowSet) -> ListedPatches | None:
        if self.patches.at is None:
            return None
        from zarrloader.samples.patch_table import ListedPatches  # it imports pandas

        return ListedPatches(self.patches.at, self.store, self.axes, allowed)

    @cached_property
    def _steps(self) -> Array:
        return algorithm.grid_steps(self.axes.size, 0 if self.is_random else self.patches.overlap)

    def _counts(self) -> Array:
        """How many patches each row has."""
        if self._listed:
            return np.bincount(np.searchsorted(self._rows, self._listed.rows))
        counts = algorithm.grid_counts(self.axes.sizes(self._rows), self.axes.size, self._steps).prod(axis=1)
        if self.is_random and self.patches.per_row:
            counts[:] = self.patches.per_row
        if (total := counts.sum(dtype=float)) > _MOST_PATCHES:
            raise UsageError(
                f"{self.name!r} would have {total:,.0f} patches, and an epoch may have {_MOST_PATCHES:,}. "
                "Use larger patches, less overlap or a smaller per_row."
            )
        return counts

    # Numbers and ids

    @cached_property
    def members(self) -> RowSet:
        return RowSet.from_rows(self._rows)

    @cached_property
    def used_rows(self) -> RowSet:
        return self.members

    def for_order(self, shuffle: bool) -> Self:
        if shuffle == self._is_shuffled:
            return self
        return type(self)(self.split, replace(self.options, shuffle=shuffle), self.as_in_format_2)

    def _rows_of_numbers(self, numbers: Array) -> Array:
        if self._listed:
            return self._listed.rows[numbers]
        return self._rows[np.searchsorted(self.first_positions, numbers, "right") - 1]

    def ids_of(self, numbers: Array, seed: str = "", position: int = 0) -> Array:
        """The ids of the patches with these numbers.

        Random origins depend on ``seed`` and on the first one's ``position``.
        """
        rows = self._rows_of_numbers(numbers)
        if self.is_random:
            keys = raw_keys(derive(algorithm.ALGORITHM, seed), len(numbers), position)
            upper = (keys >> np.uint64(1 + self._row_bits)).view(np.int64)
        else:
            upper = numbers if self._listed else numbers - self.first_positions[np.searchsorted(self._rows, rows)]
        return upper << self._row_bits | rows

    def with_ids(self, epoch: Epoch, seed: str) -> Epoch:
        return RewrittenEpoch(epoch, lambda window: self.ids_of(epoch.window(window), seed, epoch.bounds(window)[0]))

    def row_numbers(self, ids: Array) -> Array:
        return ids & (1 << self._row_bits) - 1

    def by_number(self, by_row: Array) -> Array:
        return by_row[self._listed.rows] if self._listed else by_row[self._rows].repeat(np.diff(self.first_positions))

    def class_table(self, field: str, missing_is_a_class: bool = False) -> ClassTable:
        if not self._listed or field not in self._listed.columns:
            return super().class_table(field, missing_is_a_class)
        column = self._listed.columns[field]
        values, codes = np.unique(column.values, return_inverse=True)
        are_missing = values == -1 if column.field.kind == "category" else values != values
        missing = int(are_missing.argmax()) if are_missing.any() else None
        return ClassTable(self.numbers, self.order.block_rows, codes, len(values), missing)

    # Where patches lie

    def origins(self, ids: Array) -> Array:
        """The first corner of each patch, as a table with a line for each patch and a column for each axis."""
        rows, upper, size = self.row_numbers(ids), ids >> self._row_bits, self.axes.size
        if self._listed:
            return self._listed.origins[upper]
        sizes = self.axes.sizes(rows)
        if not self.is_random:
            return algorithm.grid_origins(upper, sizes, size, self._steps)
        origins = algorithm.random_origins(ids, sizes, size)
        preferences = algorithm.preferences(ids, list((self.patches.prefer or {}).values()))
        for number, (foreground, cut) in enumerate(self._preferred):
            own = np.flatnonzero(preferences == number)
            found, centres = foreground.centres(ids[own], rows[own])
            for axis, column in cut.columns.items() if len(found) else ():
                origins[own[found], column] = centres[:, axis] - size[column] // 2
        return np.clip(origins, 0, algorithm.last_origins(sizes, size))

    @property
    def origin_axes(self) -> int:
        return len(self.axes.size)

    def box_reader(self, key: str) -> BoxReader:
        return self._readers[key]

    @property
    def in_row_order(self) -> Patches:
        """The same patches, with those of a table sorted by their rows."""
        if not self._listed:
            return self.patches
        others = np.setdiff1d(np.arange(len(self.patches.at)), self._listed.lines)
        lines = np.append(self._listed.lines[np.argsort(self._listed.rows, kind="stable")], others)
        return replace(self.patches, at=self.patches.at.iloc[lines])

    # Values that are not read from the store's rows

    @classmethod
    def listed_keys(cls, options: SampleOptions) -> list[str]:
        table = Patches.of(options.patch).at
        return [] if table is None else list(map(str, table.columns))

    @cached_property
    def own_fields(self) -> Mapping[str, Field]:
        listed = {name: column.field for name, column in self._listed.columns.items()} if self._listed else {}
        return {name: field for name, field in self._static_fields.items() if name in self.cuts} | listed

    def own_values(self, key: str, ids: Array, origins: Array) -> Array:
        if self._listed and key in self._listed.columns:
            return self._listed.columns[key].values[ids >> self._row_bits]
        cut, values = self.cuts[key], self.store.static(key)
        out = np.zeros((len(ids), *cut.field.shape), values.dtype)
        for target, start in zip(out, cut.starts(origins)):
            part = values[*map(slice, start, start + cut.field.shape)]
            target[*map(slice, part.shape)] = part
        return out

    def categories(self, key: str, only_used: bool = False) -> list[str]:
        if not self._listed or key not in self._listed.columns:
            return super().categories(key, only_used)
        column = self._listed.columns[key]
        used = distinct(column.values[column.values >= 0]) if only_used else range(len(column.categories))
        return [column.categories[code] for code in used]

    # States

    def settings(self) -> dict[str, Any]:
        return {"patch": self.patches}

    @property
    def _is_whole(self) -> bool:
        return False

    @property
    def identity(self) -> str:
        return derive(super().identity, _digest(self._rows, self.first_positions), self.order.block_rows)

    @property
    def identity_parts(self) -> tuple[int | str, ...]:
        listed = (self._listed.rows, self._listed.origins) if self._listed else ()
        preferred = zip((self.patches.prefer or {}).items(), self._preferred) if self.is_random else ()
        shares = [f"{name}@{self.store.edition(name)}:{share}:{own.tile}" for (name, share), (own, _) in preferred]
        return algorithm.ALGORITHM, _digest(self.axes.numbers, self.axes.size, self._steps, *listed), *shares


def _digest(*arrays: Array) -> str:
    return hashlib.sha256(np.concatenate(arrays, axis=None, dtype="<i8").data).hexdigest()
