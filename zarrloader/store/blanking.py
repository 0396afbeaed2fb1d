"""Rewrites shards with the values of erased rows blanked: set to zero, or to missing where the dtype allows.

Every other entry keeps its position in its array. So a reader gets the right values for the other rows from any mixture
of old and new shards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zarrloader.arrays import Array, spans, text_array
from zarrloader.machine import usable_cores
from zarrloader.progress import progress
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.layouts import EntryKind, layout_of
from zarrloader.store.reader import ArrayReader
from zarrloader.store.schema import PROVENANCE, ArraySpec, Field, Shard, categories_path
from zarrloader.store.tiled_reader import TiledReader, open_arrays
from zarrloader.store.writer import digest_of_values, write_shard

#: Slabs are small here, because blanking computes a few int64 numbers for every entry.
_SLAB_BYTES = 1 << 20
_MOST_THREADS = 4


class StoredValues(NamedTuple):
    """One edition of a field, and a reader for each of its arrays."""

    field: Field
    readers: Mapping[str, ArrayReader]


@dataclass(frozen=True)
class Blanks:
    """What to overwrite in one array: ascending ranges of its entries, and their new values."""

    reader: ArrayReader
    starts: Array
    stops: Array
    #: A function that gives the new values. It takes each entry's range number, and the entry's position in that range.
    fill: Callable[[Array, Array], Any]

    @property
    def as_stored(self) -> Blanks:
        """The same ranges, counted in the entries that shards are made of.

        For a ragged field in tiles, those are tiles.
        """
        reader = self.reader
        if not (isinstance(reader, TiledReader) and reader.spec.ragged_tiles):
            return self
        return Blanks(reader.as_tiles, reader.tiles_before(self.starts), reader.tiles_before(self.stops), self.fill)

    def shards(self) -> set[int]:
        """The numbers of the stored shards that the ranges touch."""
        return self.as_stored.untiled_shards()

    def untiled_shards(self) -> set[int]:
        """The numbers of the shards that the ranges would touch if the array had no tiles."""
        size, filled = self.reader.spec.shard_rows, self.stops > self.starts
        ends = set(zip((self.starts[filled] // size).tolist(), ((self.stops[filled] - 1) // size).tolist()))
        return {shard for first, last in ends for shard in range(first, last + 1)}

    def blanked(self, shard: int) -> Iterator[Array]:
        """The values of one shard after blanking, a few MB at a time.

        The shard is numbered as if there were no tiles.
        """
        reader, spec = self.reader, self.reader.spec
        first, end = shard * spec.shard_rows, min(len(reader), (shard + 1) * spec.shard_rows)
        if not isinstance(reader, TiledReader):
            for slab in reader.slabs(first, end, _SLAB_BYTES):
                self._apply(slab, first)
                yield slab
                first += len(slab)
            return
        blank = np.full(_SLAB_BYTES // spec.typesize, self.fill(self.starts, self.starts), spec.dtype)
        inside = (self.starts < end) & (self.stops > first)
        for start, stop in np.clip([self.starts[inside], self.stops[inside]], first, end).T.tolist():
            yield from reader.runs(first, start)
            count = (stop - start) * math.prod(spec.shape[1:])
            yield from (blank[: high - low] for low, high in spans(0, count, len(blank)))
            first = stop
        yield from reader.runs(first, end)

    def _apply(self, slab: Array, first: int) -> None:
        if np.searchsorted(self.stops, first, "right") == np.searchsorted(self.starts, first + len(slab)):
            return
        entries = np.arange(first, first + len(slab))
        ranges = np.searchsorted(self.starts, entries, "right") - 1
        inside = (ranges >= 0) & (entries < self.stops[ranges])
        ranges = ranges[inside]
        slab[inside] = self.fill(ranges, entries[inside] - self.starts[ranges])


def renamed(reader: ArrayReader, names: Mapping[int, str]) -> Blanks:
    """The change that gives some codes of a categorical field other texts."""
    codes = np.array(sorted(names), np.int64)
    texts = text_array([names[code] for code in codes.tolist()])
    return Blanks(reader, codes, codes + 1, lambda ranges, _: texts[ranges])


def codes_in_use(codes: ArrayReader, count: int, without_rows: Array) -> Array:
    """For each of ``count`` category codes, whether any row has it.

    The rows ``without_rows``, which ascend, do not count.
    """
    used, first = np.zeros(count + 1, bool), 0  # the last place is for the missing code, -1
    for slab in codes.slabs():
        low, high = np.searchsorted(without_rows, [first, first + len(slab)])
        slab[without_rows[low:high] - first] = -1
        used[slab] = True
        first += len(slab)
    return used[:count]


def plan_blanks(editions: Sequence[StoredValues], rows: Array, erased: Array) -> tuple[list[Blanks], set[str]]:
    """Plan the blanking of ``rows`` in some fields. ``erased`` has all erased rows, including ``rows``.

    Returns the changes, and the names of the categories that only erased rows had. Those names are overwritten too.

    The fields ``source_file`` and ``source_row`` are not blanked. They hold only numbers, and an append needs them to
    tell which rows a file has given before.
    """
    editions = [each for each in editions if each.field.name not in PROVENANCE]
    blanks = [found for each in editions for found in _of_values(each, rows)]
    categorical = [each for each in editions if each.field.kind == "category"]
    # A replaced field inherits its categories, so it may list a category that these rows had only in an earlier
    # edition.
    theirs: dict[str, set[str]] = {}
    for field, readers in categorical:
        codes = readers[field.name].take(rows[rows < len(readers[field.name])])
        texts = readers[categories_path(field.name)].take(np.unique(codes[codes >= 0]).astype(np.int64))
        theirs.setdefault(field.name, set()).update(texts.tolist())
    gone: set[str] = set()
    for field, readers in categorical:
        vocabulary = readers[categories_path(field.name)]
        unused = np.flatnonzero(~codes_in_use(readers[field.name], len(vocabulary), erased))
        names = dict(zip(unused.tolist(), vocabulary.take(unused).tolist()))
        names = {code: name for code, name in names.items() if name in theirs[field.name]}
        blanks.append(renamed(vocabulary, {code: f"<erased {code}>" for code in names}))
        gone.update(names.values())
    return blanks, gone


def _of_values(stored: StoredValues, rows: Array) -> Iterator[Blanks]:
    field, readers = stored
    roles = layout_of(field).arrays
    values = readers[roles[0].path]
    if field.layout == "dense":
        rows = rows[rows < len(values)]  # an earlier edition may be from before an append
        yield Blanks(values, rows, rows + 1, lambda *_: _blank(field))
        return
    (offsets,) = (readers[role.path] for role in roles if role.entry_kind is EntryKind.OFFSET)
    rows = rows[rows < len(offsets) - 1]
    starts, stops = offsets.row_ranges(rows)
    yield Blanks(values, starts, stops, lambda *_: np.zeros((), field.dtype))
    if field.layout == "sparse":  # a row's indices must stay sorted and distinct
        yield Blanks(readers[roles[1].path], starts, stops, lambda _, places: places)


def _blank(field: Field) -> Any:
    if field.kind == "category":
        return -1
    return np.full((), None if field.dtype.kind in "OfcmM" else 0, field.dtype)


def rewrite(work: Iterable[tuple[Blanks, Iterable[int]]], target: Storage) -> list[ArraySpec]:
    """Write some shards of each array to ``target``, and return the arrays as they then are."""
    work = list(work)
    tasks = [(blanks, shard) for blanks, shards in work for shard in sorted(shards)]

    def write(task: tuple[Blanks, int]) -> Shard:
        blanks, number = task
        spec = blanks.reader.spec
        with write_shard(target, spec.key(number), spec) as writer:
            for values in blanks.as_stored.blanked(number):
                writer.append(values)
        return writer.shard

    # Computed first, because the writes may replace the old shards.
    specs = [_with_new_digests(blanks) for blanks, _ in work]
    written = {}
    with progress("Erasing", len(tasks)) as show:
        for (blanks, number), shard in zip(tasks, parallel_map(write, tasks, min(_MOST_THREADS, usable_cores()))):
            written[blanks.reader.spec.key(number)] = shard
            show(len(written))
    return [
        replace(spec, shards=tuple(written.get(spec.key(number), old) for number, old in enumerate(spec.shards)))
        for spec in specs
    ]


def _with_new_digests(blanks: Blanks) -> ArraySpec:
    spec = blanks.reader.spec
    if not spec.ragged_tiles:
        return spec
    new = {number: digest_of_values(blanks.blanked(number)) for number in blanks.untiled_shards()}
    return spec.with_value_digests(new.get(number, old) for number, old in enumerate(spec.value_digests))


def blank_uncommitted(
    storage: Storage, fields: Iterable[Field], arrays: Mapping[str, ArraySpec], erased: Array
) -> dict[str, ArraySpec]:
    """Blank the erased rows in fields that have been written but not committed. Return ``arrays``, updated."""
    if not len(erased):
        return dict(arrays)
    readers = open_arrays(storage, arrays.values())
    blanks, _ = plan_blanks([StoredValues(field, readers) for field in fields], erased, erased)
    return {**arrays, **{spec.path: spec for spec in rewrite(((each, each.shards()) for each in blanks), storage)}}
