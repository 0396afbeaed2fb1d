"""Keeps a second copy of each replaced field's shards, so that other Zarr readers see the field's new values.

When a field is replaced, its old shards stay where they are, because running loaders and older manifest versions read
them. The new shards go under ``_editions``. Other Zarr readers look only in the folder that has the field's name, so
its ``zarr.json`` points them to a copy of the new shards there. zarrloader itself reads the copies only in ``verify``.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields

from zarrloader.arrays import spans
from zarrloader.storage import Storage
from zarrloader.storage.parallel import parallel_map
from zarrloader.store.catalogue import Catalogue
from zarrloader.store.footer import footer_size
from zarrloader.store.schema import ArraySpec

_STEP_BYTES = 8 << 20
_MOST_THREADS = 4


def copied_shards(catalogue: Catalogue) -> list[tuple[ArraySpec, int]]:
    return [(spec, number) for spec in catalogue.arrays.values() if spec.edition for number in range(len(spec.shards))]


def refresh_copies(storage: Storage, catalogue: Catalogue) -> None:
    """Write the copies that are missing or out of date."""

    def refresh(shard: tuple[ArraySpec, int]) -> None:
        spec, number = shard
        original, copy = spec.key(number), spec.copy_key(number)
        if _footer(storage, copy, spec) != _footer(storage, original, spec):
            with storage.writer(copy) as write:
                for data in _content(storage, original):
                    write([data])

    list(parallel_map(refresh, copied_shards(catalogue), min(_MOST_THREADS, storage.threads)))


class _CopySpec(ArraySpec):
    """An array whose shards are looked up under the keys of their copies."""

    def key(self, shard: int) -> str:
        return self.copy_key(shard)


def copies_as_arrays(catalogue: Catalogue) -> list[ArraySpec]:
    """The copies as arrays, so that ``verify`` can check them.

    After a killed append, an intact copy may be shorter than its shard.
    """
    replaced = (spec for spec in catalogue.arrays.values() if spec.edition)
    return [_CopySpec(**{each.name: getattr(spec, each.name) for each in fields(spec)}) for spec in replaced]


def _footer(storage: Storage, key: str, spec: ArraySpec) -> bytes:
    """A shard's footer. It has every chunk's checksum, so two shards with equal footers are equal."""
    entry, count = storage.stat(key), footer_size(spec.as_tiles)
    if entry is None or entry.size < count:
        return b""
    with storage.open(key) as reader:
        return reader.read(entry.size - count, count)


def _content(storage: Storage, key: str) -> Iterator[bytes]:
    if entry := storage.stat(key):
        with storage.open(key) as reader:
            for start, stop in spans(0, entry.size, _STEP_BYTES):
                yield reader.read(start, stop - start)
