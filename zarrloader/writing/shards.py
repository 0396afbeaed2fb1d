"""``write_shards``, which runs both passes of a write. Readers cannot see the shards until they are committed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace

from zarrloader.order.randomness import derive
from zarrloader.store.ownership import ArrayPlace
from zarrloader.store.schema import ArraySpec, Field, Shard, categories_path, features_path
from zarrloader.store.transaction import Transaction
from zarrloader.writing.assembly import AssemblyPlanner, AssemblyTask
from zarrloader.writing.describing import Describer
from zarrloader.writing.destination import Destination
from zarrloader.writing.executors import Executors
from zarrloader.writing.first_pass import SeekableWrite, write_sequential
from zarrloader.writing.geometry import Geometry
from zarrloader.writing.ragged_tiles import DigestTask
from zarrloader.writing.statics import static_places
from zarrloader.writing.stream import SeekableStream, SequentialStream, StoredField, Workload
from zarrloader.writing.worker_pool import WorkerPool


@dataclass(frozen=True)
class WrittenShards:
    """The fields and arrays that the store will have after the commit. If fields are added, it has only those."""

    rows: int
    fields: dict[str, Field]
    arrays: dict[str, ArraySpec]
    chunk_rows: int
    shard_rows: int
    describer: Describer
    #: The hash of each new source's first row, by its ``source_file`` code.
    first_rows: Mapping[int, int] = field(default_factory=dict)


def write_shards(
    transaction: Transaction, geometry: Geometry, stream: SeekableStream | SequentialStream, executors: Executors
) -> WrittenShards:
    of_fields = (place for stored in geometry.fields for place in _places(stored))
    transaction.claim([*of_fields, *static_places(geometry.describer, transaction.base)])
    base = geometry.base
    start = base.rows if base else 0
    destination = Destination(transaction.storage, transaction.target, base.catalogue.arrays if base else {})
    if isinstance(stream, SeekableStream):
        pool = WorkerPool.for_workload(executors, transaction.storage, geometry, stream.workload)
        first = SeekableWrite(
            stream, geometry, destination, pool, start, _setup_fingerprint(transaction, geometry)
        ).run()
    else:
        pool = WorkerPool.for_workload(executors, transaction.storage, geometry, Workload())
        first = write_sequential(stream, geometry, destination, start)

    arrays = dict(destination.old_arrays)
    for path, spec in geometry.direct_specs(first.rows).items():
        shards = (receipt.shards[path] for receipt in first.receipts.values())
        arrays[path] = _with_shards(spec, arrays.get(path), start // spec.shard_rows, shards)

    planner = AssemblyPlanner(destination, geometry, base, first.receipts, first.rows, first.fingerprint)
    assemblies = [planner.plan(stored) for stored in geometry.fields]
    for spec in (spec for assembly in assemblies for spec in assembly.arrays):
        old = arrays.get(spec.path, spec)
        arrays[spec.path] = replace(spec, shards=old.shards).with_value_digests(old.value_digests)
    tasks = [task for assembly in assemblies for task in assembly.tasks]
    for task, shard in zip(tasks, _assemble(tasks, destination, pool)):
        spec = arrays[task.spec.path]
        if isinstance(task, DigestTask):
            arrays[spec.path] = spec.with_value_digests([*spec.value_digests[: task.shard], shard.values])
        else:
            arrays[spec.path] = _with_shards(spec, spec, task.shard, [shard])

    fields = {assembly.field.name: assembly.field for assembly in assemblies}
    first_rows = {code: hashed for receipt in first.receipts.values() for code, hashed in receipt.first_rows}
    arrays = dict(sorted(arrays.items()))
    return WrittenShards(
        first.rows, fields, arrays, geometry.chunk_rows, geometry.shard_rows, geometry.describer, first_rows
    )


def _places(stored: StoredField) -> list[ArrayPlace]:
    """Every array that the field may need. Whether it has categories is known only after the first pass."""
    paths = (*(role.path for role in stored.layout.arrays), categories_path(stored.name), features_path(stored.name))
    return [ArrayPlace(path, stored.spec.edition) for path in paths]


def _assemble(tasks: list[AssemblyTask | DigestTask], destination: Destination, pool: WorkerPool) -> list[Shard]:
    receipts = destination.receipts([task.expected for task in tasks])
    left = [task for task in tasks if task.key not in receipts]
    pool.run("Packing", left, [task.key for task in left])
    receipts |= destination.required_receipts([task.expected for task in left])
    return [receipts[task.key].shards[task.spec.path] for task in tasks]


def _with_shards(spec: ArraySpec, before: ArraySpec | None, first: int, shards: Iterable[Shard]) -> ArraySpec:
    """``spec`` with the shards of ``before`` up to number ``first``, followed by the new ``shards``."""
    kept = before.shards[:first] if before else ()
    return replace(spec, shards=(*kept, *shards))


def _setup_fingerprint(transaction: Transaction, geometry: Geometry) -> str:
    """A digest of everything that a piece's bytes depend on, apart from its rows."""
    fields = [
        {
            "name": stored.name,
            "shape": stored.spec.shape,
            "dtype": stored.spec.dtype.str,
            "text_as": stored.spec.text_as.name,
            "layout": stored.layout.field.layout,
            "direct": stored.direct,
            "codec": asdict(stored.codec),
            "tile": stored.tile,
            "content": stored.spec.content,
        }
        for stored in geometry.fields
    ]
    setup = {
        "fields": fields,
        "chunk_rows": geometry.chunk_rows,
        "shard_rows": geometry.shard_rows,
        "codec": geometry.settings.codec,
        "hashed": geometry.hasher and geometry.hasher.fields,
        "base": transaction.base.id if transaction.base else None,
        "replaces": transaction.replaces,
    }
    return derive(json.dumps(setup))
