"""Writes a write's new static arrays, and puts its description in the catalogue, just before the commit."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.arrays import TEXT, Array, power_of_two
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.catalogue import Catalogue
from zarrloader.store.codecs import LZ4, Codec
from zarrloader.store.description import Description, Static
from zarrloader.store.layouts import layout_of
from zarrloader.store.ownership import ArrayPlace
from zarrloader.store.schema import ArraySpec, Field, dimensions, sample_bytes
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.store.writer import write_shard
from zarrloader.text import notice
from zarrloader.writing.describing import Describer

_CHUNK_BYTES = 1 << 20


def static_places(describer: Describer, base: Store | None) -> list[ArrayPlace]:
    """The places of the static arrays that are to be written.

    One that replaces another gets a new edition, because earlier manifest versions still read the old one.
    """
    statics = describer.description.statics
    new = (statics[name] for name in describer.new_values if name in statics)
    return [ArrayPlace(each.name, base.catalogue.next_edition(each.name) if base and each.shape else 0) for each in new]


def with_description(catalogue: Catalogue, describer: Describer, transaction: Transaction) -> Catalogue:
    """Write the new static arrays, and return the catalogue with them and with the new description.

    ``catalogue`` already has the write's fields and their arrays, but still the old description.
    """
    description, base, target = describer.description, transaction.base, transaction.target
    editions = dict(static_places(describer, base))
    old = [spec for path, spec in base.catalogue.arrays.items() if path in base.statics] if base else []
    gone = [spec for spec in old if spec.path in editions or spec.path not in description.statics]
    arrays = {path: spec for path, spec in catalogue.arrays.items() if spec not in gone}

    if editions:  # later batches may have brought static arrays that were not claimed at the start
        transaction.claim(ArrayPlace(*place) for place in editions.items())
    statics = (description.statics[name] for name in editions)
    specs = [_spec(static, editions[static.name]) for static in statics if static.shape]
    written = parallel_map(lambda spec: _written(spec, describer.new_values[spec.path], target), specs, target.threads)
    arrays |= {spec.path: spec for spec in written}

    arrays |= {name: replace(arrays[name], dims=each.axes) for name, each in description.statics.items() if each.shape}
    for name in description.fields:
        arrays |= _with_dimensions(catalogue.fields[name], description, arrays)
    for line in describer.notices:
        notice(line)
    retired = tuple(dict.fromkeys([*catalogue.retired, *gone]))
    return replace(catalogue, arrays=dict(sorted(arrays.items())), retired=retired, description=description)


def _spec(static: Static, edition: int) -> ArraySpec:
    """The spec of a static array, which always has a single shard."""
    length = static.shape[0]
    chunk = min(length, power_of_two(_CHUNK_BYTES / sample_bytes(static.shape[1:], static.dtype)))
    codec = Codec("lz4") if static.dtype == TEXT else LZ4
    shard = -(-length // chunk) * chunk
    return ArraySpec(static.name, static.shape, static.dtype, static.axes, chunk, shard, codec, edition=edition)


def _written(spec: ArraySpec, values: Array, target: Storage) -> ArraySpec:
    with write_shard(target, spec.key(0), spec) as writer:
        for start in range(0, len(values), spec.chunk_rows):
            writer.append(values[start : start + spec.chunk_rows])
    return replace(spec, shards=(writer.shard,))


def _with_dimensions(field: Field, description: Description, arrays: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
    names = dict(zip(dimensions(field), description.dimensions(field)))
    return {
        role.path: replace(arrays[role.path], dims=tuple(names.get(dim, dim) for dim in role.dims))
        for role in layout_of(field).arrays
    }
