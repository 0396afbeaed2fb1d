"""Put a write's description in its catalogue, and write the static arrays that are new."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.arrays import TEXT, Array, power_of_two
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.catalogue import Catalogue
from zarrloader.store.codecs import LZ4, Codec
from zarrloader.store.description import Description, Static
from zarrloader.store.layouts import layout_of
from zarrloader.store.ownership import ArrayPlace
from zarrloader.store.schema import ArraySpec, Field, dimensions, sample_bytes
from zarrloader.store.transaction import Transaction
from zarrloader.store.writer import write_shard
from zarrloader.text import notice
from zarrloader.writing.describing import Describer

_CHUNK_BYTES = 1 << 20


def with_description(catalogue: Catalogue, describer: Describer, transaction: Transaction) -> Catalogue:
    """``catalogue`` has the new fields and arrays, and the description from before."""
    before, description = catalogue.description, describer.description
    new = {name: values for name, values in describer.new_values.items() if name in description.statics}
    # Earlier manifest versions still read the static arrays that have gone, or have been replaced.
    old = transaction.base.catalogue.arrays if transaction.base else {}
    gone = [old[name] for name in before.statics if name in old and (name in new or name not in description.statics)]
    arrays = {path: spec for path, spec in catalogue.arrays.items() if spec not in gone}
    catalogue = replace(catalogue, retired=tuple(dict.fromkeys([*catalogue.retired, *gone])))

    specs = [_spec(description.statics[name], catalogue) for name, values in new.items() if values.shape]
    if new:
        scalars = [ArrayPlace(name) for name, values in new.items() if not values.shape]
        transaction.claim([*scalars, *(ArrayPlace(spec.path, spec.edition) for spec in specs)])
    written = parallel_map(lambda spec: _written(spec, new[spec.path], transaction), specs, transaction.target.threads)
    arrays |= {spec.path: spec for spec in written}
    for name in description.fields:
        arrays |= _with_dimensions(catalogue.fields[name], description, arrays)
    for line in describer.notices:
        notice(line)
    return replace(catalogue, arrays=dict(sorted(arrays.items())), description=description)


def _spec(static: Static, catalogue: Catalogue) -> ArraySpec:
    """One shard."""
    length = static.shape[0]
    chunk = min(length, power_of_two(_CHUNK_BYTES / sample_bytes(static.shape[1:], static.dtype)))
    codec, edition = Codec("lz4") if static.dtype == TEXT else LZ4, catalogue.next_edition(static.name)
    shard = -(-length // chunk) * chunk
    return ArraySpec(static.name, static.shape, static.dtype, static.axes, chunk, shard, codec, edition=edition)


def _written(spec: ArraySpec, values: Array, transaction: Transaction) -> ArraySpec:
    with write_shard(transaction.target, spec.key(0), spec) as writer:
        for start in range(0, len(values), spec.chunk_rows):
            writer.append(values[start : start + spec.chunk_rows])
    return replace(spec, shards=(writer.shard,))


def _with_dimensions(field: Field, description: Description, arrays: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
    names = dict(zip(dimensions(field), description.dimensions(field)))
    return {
        role.path: replace(arrays[role.path], dims=tuple(names.get(dim, dim) for dim in role.dims))
        for role in layout_of(field).arrays
    }
