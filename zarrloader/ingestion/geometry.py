"""Layouts, codecs and chunk shapes, from a few samples of each field.

Nothing here depends on the memory budget, the workers or the kind of storage, so the same
sources always give the same shards.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from zarrloader.arrays import TEXT, Array, DType, nonzero_bits, power_of_two, spans
from zarrloader.ingestion.bridge import dense_rows
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.plan import Plan
from zarrloader.sources.dense import Member
from zarrloader.sources.protocol import Access
from zarrloader.store.codecs import Codec, choose_codec
from zarrloader.store.schema import PROVENANCE, ArraySpec, Field, dimensions, sample_bytes
from zarrloader.store.store import Store

_MOST_CHUNK_ROWS = 2048
_MOST_SHARD_CHUNKS = 1024
_PROBE_BYTES = 256 << 10
_PROBE_BUDGET = 64 << 20
_SPARSE_WIDTH = 32


def _probe(plan: Plan, fields: list[FieldPlan]) -> dict[str, list[Array]]:
    """Dense samples from the start, the middle and the end."""
    fields = [replace(field, layout="dense") for field in fields]
    row_bytes = max(field.row_bytes for field in fields)
    count = int(max(1, min(_PROBE_BYTES // row_bytes, _MOST_CHUNK_ROWS), min(16, (4 << 20) // row_bytes)))
    total = plan.stop - plan.start
    starts: dict[int, int] = {}
    for start in (plan.start, plan.start + total // 2, max(plan.start, plan.stop - count)):
        number = plan.covering(start, start + 1).start
        segment = plan.segments[number]
        access = max((segment.parts[f.name].access(True) for f in fields if f.name in segment.parts), default=0)
        if access != Access.WHOLE or segment.source.size < 32 << 20 or not starts:
            first = int(plan.offsets[number]) if access else start
            last = min(number + (1 if access else 32), len(plan.segments))
            starts[first] = min(first + count, int(plan.offsets[last]))
    samples: dict[str, list[Array]] = {field.name: [] for field in fields}
    for start, stop in starts.items():
        slabs = list(plan.feed(start, stop, _PROBE_BUDGET, fields=fields, glance=True).slabs(start, stop, plan.stop))
        for name, found in samples.items():
            found.append(np.concatenate([dense_rows(slab[name]) for slab in slabs]))
    return samples


def _sparse_sources(plan: Plan, field: FieldPlan) -> float | None:
    """Values in a row, if every source stores the field sparsely."""
    counts = [
        segment.parts[field.name].data.nonzeros if field.name in segment.parts else None for segment in plan.segments
    ]
    return None if None in counts else sum(filter(None, counts)) / (plan.stop - plan.start)


def choose_geometry(plan: Plan, options: Options, base: Store | None) -> None:
    if base:
        plan.chunk_rows, plan.shard_rows = base.catalogue.chunk_rows, base.catalogue.shard_rows
        for field in plan.fields:
            stored = base.fields[field.name]
            spec = base.specs(stored)[0]
            field.nonzeros = _sparse_sources(plan, field) or spec.shape[0] / base.rows
            aligned = (spec.chunk_rows, spec.shard_rows) == (plan.chunk_rows, plan.shard_rows)
            field.direct, field.codec = (aligned and field.layout == "dense" and field.dtype != TEXT, spec.codec)
            field.share = min(1.0, base.stored_bytes(stored) / base.rows / base.row_bytes(stored))
        return

    numeric = [field for field in plan.fields if field.dtype != TEXT and field.name not in PROVENANCE]
    for field in numeric:
        nonzeros = _sparse_sources(plan, field) if len(field.shape) == 1 else None
        if nonzeros is not None and options.layout != "dense":
            field.layout, field.nonzeros, field.share = "sparse", min(nonzeros, field.shape[0]), 0.4
    dense = [field for field in numeric if field.layout == "dense"]
    samples = _probe(plan, dense) if dense else {}
    for field in dense:
        if len(field.shape) == 1 and field.dtype.kind in "biufc":
            rows = np.concatenate(samples[field.name])
            field.nonzeros = float(nonzero_bits(rows).sum() / len(rows))
            # Below a third of the dense size, CSR also decodes faster. SciPy cannot hold float16.
            pays = field.nonzeros * (field.dtype.itemsize + 2) * 3 <= field.row_bytes
            fit = field.shape[0] >= _SPARSE_WIDTH and field.dtype != np.float16 and field.nonzeros > 0
            if (
                options.layout == "sparse"
                and (field is plan.fields[0] or fit)
                or (options.layout == "auto" and pays and fit)
            ):
                field.layout, field.share = "sparse", 0.4
            elif field is plan.fields[0] and not options.fields and len(plan.fields) == 1 + len(PROVENANCE):
                _point_out_label(plan, field, rows)
    if not options.fields:
        _point_out_members(plan)

    # A sparse block spans many chunks of its arrays, whose ends do not line up with rows.
    fitting = (options.chunk_bytes * (4 if f.layout == "sparse" else 1) / f.row_bytes for f in plan.fields)
    plan.chunk_rows = power_of_two(min(_MOST_CHUNK_ROWS, *fitting))
    chunks = math.sqrt(2) * options.shard_bytes / (plan.chunk_rows * sum(field.row_bytes for field in plan.fields))
    plan.shard_rows = plan.chunk_rows * power_of_two(min(_MOST_SHARD_CHUNKS, chunks))
    largest = max(field.row_bytes for field in plan.fields)
    for field in (field for field in dense if field.layout == "dense"):
        field.direct = field.row_bytes * 16 > largest
        part = next((s.parts[field.name] for s in plan.segments if field.name in s.parts), None)
        ratio = part.data.share() if part else 1.0
        cut = [rows[a:b] for rows in samples[field.name] for a, b in spans(0, len(rows), plan.chunk_rows)]
        field.codec, field.share = choose_codec(options.codec, cut[:: max(1, len(cut) // 4)], ratio)


def _point_out_label(plan: Plan, field: FieldPlan, rows: Array) -> None:
    if rows.dtype.kind != "f" or rows.shape[1] < 3 or len(rows) < 8 or plan.segments[0].parts[field.name].axis != 0:
        return
    whole = (rows == np.round(rows)).all(axis=0)
    for column, rest in ((rows.shape[1] - 1, f":{rows.shape[1] - 1}"), (0, "1:")):
        if whole[column] and whole.sum() * 2 < len(whole) and len(np.unique(rows[:, column])) * 2 <= len(rows):
            plan.notices.append(
                f"Column {column} of {field.origin} looks like a label. To make it a field of its own: "
                f"--field 'x={field.origin}[:, {rest}]' --field 'y={field.origin}[:, {column}]' --dtype y=int64"
            )
            return


def _point_out_members(plan: Plan) -> None:
    parts = plan.segments[0].parts
    members = [f for f in plan.fields if f.name in parts and isinstance(parts[f.name].data, Member) and not f.shape]
    run = [f for i, f in enumerate(members) if all(earlier.dtype == f.dtype for earlier in members[:i])]
    if len(run) > 3 and run[0].dtype != TEXT and not plan.optional:
        others = "".join(f" --field {field.name}={field.origin}" for field in members[len(run) :][:3])
        plan.notices.append(
            f"{len(run)} like columns each become a field. One 2-D field loads much faster: "
            f"--field x={run[0].origin}..{run[-1].origin}{others}"
        )


def direct_spec(plan: Plan, field: FieldPlan) -> ArraySpec:
    dims = dimensions(Field(field.name, field.shape, field.dtype))
    shape = (plan.stop, *field.shape)
    return ArraySpec(field.name, shape, field.dtype, dims, plan.chunk_rows, plan.shard_rows, field.codec)


def small_shape(plan: Plan, shape: tuple[int, ...], dtype: DType, codec: Codec, options: Options) -> tuple[int, int]:
    """Rows in a chunk and in a shard, for a field that is small beside the main one."""
    row_bytes = sample_bytes(shape[1:], dtype)
    shard_rows = max(plan.shard_rows, power_of_two(options.shard_bytes / 16 / row_bytes))
    # A field that the loader will hold whole is quickest to read in large chunks. Any other follows
    # the main field's chunks, unless that would make them tiny.
    held = dtype == TEXT or (codec.compresses and shape[0] * row_bytes <= 32 << 20)
    size = options.chunk_bytes // (4 if held else 128)
    chunk_rows = max(plan.chunk_rows, power_of_two(size / row_bytes), shard_rows // 4096)
    return min(shard_rows, _MOST_CHUNK_ROWS if dtype == TEXT else chunk_rows), shard_rows


def sparse_shape(plan: Plan, nonzeros: int, itemsize: int, options: Options) -> tuple[int, int]:
    """Values in a chunk and in a shard. A block wastes one chunk on average, so it gets eight."""
    chunk = int(np.clip(nonzeros / plan.stop * plan.chunk_rows / 8 // 256, 1, 256)) * 256
    return chunk, chunk * power_of_two(min(4096, math.sqrt(2) * options.shard_bytes / (chunk * itemsize)))
