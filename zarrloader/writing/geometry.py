"""Chooses the geometry of a write from a few sample rows: each field's layout and codec, and the size of chunks.

Nothing here depends on the memory budget, the workers or the kind of storage, so the same rows always give the same
shards. The data id depends on where shards are cut, so the constants here are part of the format.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, nonzero_bits, power_of_two, spans
from zarrloader.rows import Rows, Streamed
from zarrloader.store.bands import trial_tiles
from zarrloader.store.codecs import Codec, choose_codec, choose_tile_codec
from zarrloader.store.layouts import ArrayRole, RaggedLayout, layout_of
from zarrloader.store.schema import (
    PROVENANCE,
    TEXT_CHUNK_BYTES,
    TEXT_RUN_ROWS,
    ArraySpec,
    Field,
    LayoutName,
    kind_of,
    ragged_field,
    sample_bytes,
)
from zarrloader.store.store import Store
from zarrloader.store.tiles import choose_tile
from zarrloader.writing.describing import Describer
from zarrloader.writing.row_hashes import RowHasher
from zarrloader.writing.specs import FieldSpec, TextAs, WriteSettings
from zarrloader.writing.stream import RowStream, StoredField

#: A value for ``WriteSettings.layout``: a field is sparse if its rows come sparse, and otherwise dense.
_AS_GIVEN = "as given"

#: A chunk is the smallest block that a loader shuffles. Blocks of more rows would mix badly, however small the rows.
_MOST_CHUNK_ROWS = 2048
#: These limit the size of a shard's index.
_MOST_SHARD_CHUNKS, _MOST_SMALL_SHARD_CHUNKS = 1024, 4096
_MOST_TEXT_SHARD_CHUNKS, _MOST_RAGGED_SHARD_TILES = 1 << 16, 8192

#: About one chunk is sampled at each place. If that is only a row or two, a few more are, unless they are huge.
_SAMPLE_BYTES = 256 << 10
_FEW_ROWS, _FEW_ROWS_BYTES = 16, 4 << 20
_CODEC_TRIALS = 4

#: Narrower fields gain too little from leaving zeros out.
_LEAST_SPARSE_WIDTH = 32
#: A field is stored sparse if that makes it this many times smaller. It then also decodes faster.
_SPARSE_GAIN = 3
_SPARSE_INDEX_BYTES = 2
#: The share of sparse counts that is assumed to be left after compression. Only ``inspect`` uses it.
_SPARSE_STORED_SHARE = 0.4
#: The chunks of a sparse field do not end where rows do, so reading a block wastes one chunk on average. A block
#: therefore spans several chunks, and may be larger than a dense block.
_CHUNKS_IN_SPARSE_BLOCK, _SPARSE_BLOCK_GROWTH = 8, 4
_SPARSE_CHUNK_STEP, _MOST_SPARSE_CHUNK_STEPS = 256, 256
#: The smallest and the largest chunk of a ragged field. Its blocks are formed like those of a sparse field.
_RAGGED_CHUNK_BYTES = 8 << 10, 128 << 10

#: A field is small if the largest field is this many times its size. Its shards are smaller by the same factor.
_SMALL_FIELD_RATIO = 16
#: Loaders keep a small field in memory whole if it compresses and has at most this many bytes.
_HELD_BYTES = 32 << 20
#: The chunks of a field that loaders keep in memory are this many times smaller than usual. Those of any other small
#: field may be smaller by up to the second factor.
_HELD_CHUNK_RATIO, _TINY_CHUNK_RATIO = 4, 128


@dataclass(frozen=True)
class Geometry:
    """How a write will store its fields: their layouts and codecs, and the rows in a chunk and in a shard."""

    fields: tuple[StoredField, ...]
    chunk_rows: int
    shard_rows: int
    settings: WriteSettings
    #: For each field that was sampled, the rows on which the choices are based.
    samples: Mapping[str, list[Array]] = field(default_factory=dict, repr=False, compare=False)
    #: The store that the rows are appended to, if any.
    base: Store | None = field(default=None, repr=False, compare=False)
    #: If this is set, the write hashes the first row of each source, by which later appends recognise copies.
    hasher: RowHasher | None = None
    #: Holds the description that the store will have after the write.
    describer: Describer = field(default_factory=lambda: Describer(None), repr=False, compare=False)

    @property
    def row_bytes(self) -> float:
        return sum(stored.row_bytes for stored in self.fields)

    def fields_for_tasks(self) -> list[StoredField]:
        return [replace(stored, spec=stored.spec.without_names()) for stored in self.fields]

    def direct_specs(self, rows: int) -> dict[str, ArraySpec]:
        """The arrays that the first pass writes straight to their shards, for a store of this many rows."""
        specs = {}
        for stored in self.fields:
            if stored.direct:
                (role,) = stored.layout.arrays
                spec = array_spec(role, rows, self.chunk_rows, self.shard_rows, stored.codec, stored.spec.edition)
                specs[role.path] = replace(spec, tile=stored.tile)
        return specs

    def small_array_shape(self, role: ArrayRole, length: int, codec: Codec) -> tuple[int, int]:
        """The entries in a chunk and in a shard, for an array that is small compared with the largest field."""
        entry_bytes = sample_bytes(role.shape, role.dtype)
        filling = power_of_two(self.settings.shard_bytes / _SMALL_FIELD_RATIO / entry_bytes)
        shard = max(self.shard_rows, filling)
        if role.dtype == TEXT:
            return min(shard, TEXT_RUN_ROWS), shard
        # An array that loaders keep in memory is quickest to read in large chunks. Any other array gets the same chunks
        # as the largest field, unless those would be tiny.
        held = codec.compresses and length * entry_bytes <= _HELD_BYTES
        least_bytes = self.settings.chunk_bytes // (_HELD_CHUNK_RATIO if held else _TINY_CHUNK_RATIO)
        chunk = max(self.chunk_rows, power_of_two(least_bytes / entry_bytes), shard // _MOST_SMALL_SHARD_CHUNKS)
        return min(shard, chunk), shard

    def value_array_shape(self, values_per_row: float, dtype: DType) -> tuple[int, int]:
        """The entries in a chunk and in a shard, for the values or the indices of a sparse field."""
        wanted = values_per_row * self.chunk_rows / _CHUNKS_IN_SPARSE_BLOCK
        chunk = int(np.clip(wanted // _SPARSE_CHUNK_STEP, 1, _MOST_SPARSE_CHUNK_STEPS)) * _SPARSE_CHUNK_STEP
        return chunk, chunk * _shard_chunks(chunk * dtype.itemsize, self.settings, _MOST_SMALL_SHARD_CHUNKS)

    def ragged_array_shape(self, role: ArrayRole, entries_per_row: float) -> tuple[int, int]:
        """The entries in a chunk and in a shard, for the values of a ragged field. One entry may itself be large."""
        entry_bytes = sample_bytes(role.shape, role.dtype)
        wanted_bytes = entries_per_row * entry_bytes * self.chunk_rows / _CHUNKS_IN_SPARSE_BLOCK
        chunk = power_of_two(np.clip(wanted_bytes, *_RAGGED_CHUNK_BYTES) / entry_bytes)
        return chunk, chunk * _shard_chunks(chunk * entry_bytes, self.settings, _MOST_SMALL_SHARD_CHUNKS)

    def tiles_in_ragged_shard(self, tile: tuple[int, ...], dtype: DType) -> int:
        return _shard_chunks(sample_bytes(tile, dtype), self.settings, _MOST_RAGGED_SHARD_TILES)


def text_chunk_rows(shard_rows: int, characters_in_row: float) -> int:
    """The rows in a chunk of text. Long texts get fewer, which does not change the data id."""
    fitting = power_of_two(TEXT_CHUNK_BYTES / max(1, characters_in_row))
    return min(shard_rows, TEXT_RUN_ROWS, max(fitting, shard_rows // _MOST_TEXT_SHARD_CHUNKS))


def array_spec(role: ArrayRole, length: int, chunk: int, shard: int, codec: Codec, edition: int) -> ArraySpec:
    return ArraySpec(role.path, (length, *role.shape), role.dtype, role.dims, chunk, shard, codec, edition=edition)


def choose_geometry(
    specs: Sequence[FieldSpec], stream: RowStream, settings: WriteSettings, base: Store | None = None
) -> Geometry:
    """Choose how to store a stream. An append keeps the geometry of ``base``, whose fields the specs must match."""
    describer = Describer(base)
    if base is None:
        describer.add_fields(specs)
        return replace(_first_geometry(specs, stream, settings), describer=describer)
    describer.add_rows(specs)
    fields, catalogue = tuple(_as_in_store(spec, base) for spec in specs), base.catalogue
    return Geometry(fields, catalogue.chunk_rows, catalogue.shard_rows, settings, base=base, describer=describer)


def _first_geometry(specs: Sequence[FieldSpec], stream: RowStream, settings: WriteSettings) -> Geometry:
    from_sources = [_as_in_sources(spec, settings) for spec in specs]
    samples = _sample([stored for stored in from_sources if _needs_samples(stored)], stream)
    with_layouts = [
        _sparse_if_it_pays(stored, samples[stored.name], settings, main=number == 0)
        if stored.name in samples
        else stored
        for number, stored in enumerate(from_sources)
    ]

    chunk_rows = power_of_two(min(_rows_in_chunk(stored, settings) for stored in with_layouts))
    row_bytes = sum(stored.row_bytes for stored in with_layouts)
    shard_rows = chunk_rows * _shard_chunks(chunk_rows * row_bytes, settings, _MOST_SHARD_CHUNKS)

    largest = max(stored.row_bytes for stored in with_layouts)
    finished = []
    for stored in with_layouts:
        if stored.name in samples and stored.layout.addressable:
            sampled = samples[stored.name]
            if sampled.tile:
                codec, share = choose_tile_codec(settings.codec, sampled.tiles, stored.spec.source_share)
            else:
                trials = _trial_chunks(sampled.rows, chunk_rows)
                codec, share = choose_codec(settings.codec, trials, stored.spec.source_share)
            direct = stored.row_bytes * _SMALL_FIELD_RATIO > largest
            stored = replace(stored, direct=direct, codec=codec, stored_share=share, tile=sampled.tile)
        finished.append(stored)
    rows = {name: sampled.rows for name, sampled in samples.items()}
    return Geometry(tuple(finished), chunk_rows, shard_rows, settings, rows)


def geometry_for_added_fields(specs: Sequence[FieldSpec], stream: RowStream, base: Store) -> Geometry:
    """Choose how to store fields that are added to a store's rows. They are sparse only if they come sparse."""
    alone = _first_geometry(specs, stream, WriteSettings(layout=_AS_GIVEN))
    # Their chunks are no longer than the store's, so that reading a block does not decode other blocks' rows.
    chunk_rows = min(alone.chunk_rows, base.catalogue.chunk_rows)
    shard_rows = min(alone.shard_rows, base.catalogue.shard_rows)
    largest = max(map(base.row_bytes, base.fields.values()))
    fields = [
        replace(each, direct=each.direct and each.row_bytes * _SMALL_FIELD_RATIO > largest) for each in alone.fields
    ]
    return Geometry(tuple(fields), chunk_rows, shard_rows, alone.settings)


def laid_out(spec: FieldSpec, layout: LayoutName = "dense") -> StoredField:
    """A field in a given layout, before its codec is chosen. A field whose samples vary in size is always ragged."""
    if spec.is_ragged:
        ragged = RaggedLayout(ragged_field(spec.name, spec.shape, spec.dtype, spec.content))
        return StoredField(spec, ragged, entries_per_row=spec.mean_values / math.prod(ragged.entry_shape))
    return StoredField(spec, layout_of(Field(spec.name, spec.shape, spec.dtype, layout, kind_of(spec.dtype))))


def _sparse(spec: FieldSpec, nonzeros: float) -> StoredField:
    return replace(laid_out(spec, "sparse"), entries_per_row=nonzeros, stored_share=_SPARSE_STORED_SHARE)


def _as_in_store(spec: FieldSpec, base: Store) -> StoredField:
    if spec.name not in base.fields:  # the store will gain this field before any row is written
        return laid_out(spec)
    existing = base.fields[spec.name]
    array = base.specs(existing)[0]
    spec = replace(spec, edition=array.edition)
    if spec.dtype == TEXT:
        spec = replace(spec, text_as=TextAs.CATEGORY if existing.kind == "category" else TextAs.STRINGS)
    stored = laid_out(spec, existing.layout)
    aligned = (array.chunk_rows, array.shard_rows) == (base.catalogue.chunk_rows, base.catalogue.shard_rows)
    return replace(
        stored,
        # Text cannot go straight to its shards, because its categories are known only at the end.
        direct=aligned and stored.layout.addressable and spec.dtype != TEXT,
        codec=array.codec,
        tile=() if array.ragged_tiles else array.tile,
        entries_per_row=spec.source_nonzeros or stored.entries_per_row or base.entries_per_row(existing),
        stored_share=min(1.0, base.stored_bytes(existing) / base.rows / base.row_bytes(existing)),
    )


def _as_in_sources(spec: FieldSpec, settings: WriteSettings) -> StoredField:
    if spec.source_nonzeros is None or spec.is_ragged or len(spec.shape) != 1 or settings.layout == "dense":
        return laid_out(spec)
    return _sparse(spec, min(spec.source_nonzeros, spec.shape[0]))


def _needs_samples(stored: StoredField) -> bool:
    return stored.layout.addressable and stored.spec.dtype != TEXT and stored.name not in PROVENANCE


@dataclass
class _Sampled:
    """What has been learnt about a field from its sample rows."""

    #: The shape of the field's tiles, or ``()`` if it has none, and a few tiles to try codecs on.
    tile: tuple[int, ...]
    tiles: list[Array] = field(default_factory=list)
    #: The sample rows. Of a huge row, only some values from its middle are kept.
    rows: list[Array] = field(default_factory=list)
    count: int = 0
    nonzeros: int = 0

    def add(self, rows: Rows) -> None:
        self.count += len(rows)
        shape, size = rows.sample_shape, len(rows) * math.prod(rows.sample_shape)
        if self.tile:
            self.tiles += trial_tiles(np.array([shape] * len(rows)), self.tile, rows.runs_between)
        if _could_be_sparse(shape, rows.dtype):
            self.nonzeros += sum(int(np.count_nonzero(nonzero_bits(run))) for run in rows.runs())
        if isinstance(rows, Streamed) or rows.nbytes > 2 * _FEW_ROWS_BYTES:
            stop = min(size, size // 2 + _FEW_ROWS_BYTES // rows.dtype.itemsize)
            self.rows.append(np.concatenate(list(rows.runs_between(size // 2, stop)))[None])
        else:
            self.rows.append(rows.to_dense())


def _tile_of(spec: FieldSpec) -> tuple[int, ...]:
    return () if spec.text_as is TextAs.CODES else choose_tile(spec.shape, spec.dtype.itemsize)


def _could_be_sparse(shape: tuple[int, ...], dtype: DType) -> bool:
    return len(shape) == 1 and dtype.kind in "biufc"


def _sample(fields: list[StoredField], stream: RowStream) -> dict[str, _Sampled]:
    if not fields:
        return {}
    row_bytes = max(stored.row_bytes for stored in fields)
    a_chunk = min(_SAMPLE_BYTES // row_bytes, _MOST_CHUNK_ROWS)
    a_few = min(_FEW_ROWS, _FEW_ROWS_BYTES // row_bytes)
    sampled: dict[str, _Sampled] = {}
    for slab in stream.samples(fields, int(max(1, a_chunk, a_few))):
        for stored in fields:
            sampled.setdefault(stored.name, _Sampled(_tile_of(stored.spec))).add(slab[stored.name])
        del slab  # frees the memory before the next slab is read
    return sampled


def _sparse_if_it_pays(stored: StoredField, sampled: _Sampled, settings: WriteSettings, main: bool) -> StoredField:
    spec = stored.spec
    if not _could_be_sparse(spec.shape, spec.dtype) or settings.layout in ("dense", _AS_GIVEN):
        return stored
    nonzeros = sampled.nonzeros / sampled.count
    # SciPy cannot hold float16.
    suitable = spec.shape[0] >= _LEAST_SPARSE_WIDTH and spec.dtype != np.float16 and nonzeros > 0
    if settings.layout == "sparse":
        chosen = main or suitable
    else:
        sparse_bytes = nonzeros * (spec.dtype.itemsize + _SPARSE_INDEX_BYTES)
        chosen = suitable and sparse_bytes * _SPARSE_GAIN <= stored.row_bytes
    return _sparse(spec, nonzeros) if chosen else stored


def _rows_in_chunk(stored: StoredField, settings: WriteSettings) -> float:
    growth = 1 if stored.layout.addressable else _SPARSE_BLOCK_GROWTH
    return min(_MOST_CHUNK_ROWS, settings.chunk_bytes * growth / stored.row_bytes)


def _shard_chunks(chunk_bytes: float, settings: WriteSettings, most: int) -> int:
    """The chunks in a shard: the power of two that brings the shard nearest to the wanted size."""
    return power_of_two(min(most, math.sqrt(2) * settings.shard_bytes / chunk_bytes))


def _trial_chunks(samples: list[Array], chunk_rows: int) -> list[Array]:
    chunks = [rows[start:stop] for rows in samples for start, stop in spans(0, len(rows), chunk_rows)]
    return chunks[:: max(1, len(chunks) // _CODEC_TRIALS)]
