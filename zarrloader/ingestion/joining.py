"""Add a label table's columns to a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from zarrloader.arrays import TEXT, Array, offsets_of
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover import parent_storage
from zarrloader.ingestion.feed import Feed
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.parts import Part
from zarrloader.ingestion.plan import Plan
from zarrloader.ingestion.tables import Join, Matcher, Table, file_matcher, identifier_matcher, joined_columns
from zarrloader.sources.dense import Inline
from zarrloader.text import listing


def read_table(options: Options) -> Table:
    storage, key = parent_storage(options.labels or "", options.storage_options)
    if storage.stat(key) is None:
        raise SourceError(f"The label table {storage.name(key)} does not exist. Check the path of --labels.")
    return Table(storage.name(key), storage.read(key))


def _columns(
    plan: Plan, join: Join, matcher: Matcher, items: Sequence[object], what: str
) -> Iterator[tuple[str, list[str]]]:
    for column, cells in joined_columns(join, matcher, items, what).items():
        if empty := [item for item, cell in zip(items, cells) if not cell]:
            plan.notices.append(f"{join.origin} has no {column} for {listing(empty, 3)}; that is kept as missing.")
        yield column, cells


def join_table(
    plan: Plan, table: Table, by_file: Join | None, add: Callable[[str, list[str]], Array]
) -> dict[str, Array]:
    """Add the table's columns. Those that have a value for each file are returned."""
    names = [source.name for source in plan.sources]
    if by_file is None or by_file.matched < len(names) or by_file.repeats:
        keys = [
            p
            for p in plan.fields
            if not p.shape and p.dtype.kind in "Oiu" and p.origin not in ("folders", "variable names")
        ]
        for key in sorted(keys, key=lambda p: (p.kind != "text", p.dtype != TEXT)):
            stop = sum(segment.rows for segment in plan.segments)
            slabs = Feed([key], plan.segments, 0, 256 << 20).slabs(0, stop, stop)
            identifiers = [None if v is None else str(v) for slab in slabs for v in slab[key.name].tolist()]
            matcher = identifier_matcher(identifiers)
            unique = key.kind == "text" or len(set(identifiers)) == len(identifiers)
            join = table.join(matcher) if unique else None
            if join and (by_file is None or by_file.repeats or join.matched / stop > by_file.matched / len(names)):
                plan.notices.append(f"{table.origin} is joined by {key.name}.")
                offsets = offsets_of([segment.rows for segment in plan.segments])
                for column, cells in _columns(plan, join, matcher, identifiers, "sample"):
                    values = add(column, cells)
                    for segment, start in zip(plan.segments, offsets):
                        segment.parts[plan.fields[-1].name] = Part(Inline(values[start : start + segment.rows]), 0)
                return {}
    if by_file is None:
        raise SourceError(
            f"No column of {table.origin} names the files (such as {names[0]}) or their samples' identifiers. "
            "Tables are joined by name, never by row order: add such a column, beside at least one of labels."
        )
    joined = {}
    for column, cells in _columns(plan, by_file, file_matcher(names), names, "file"):
        values = add(column, cells)
        joined[plan.fields[-1].name] = values
    plan.notices.append(f"{table.origin} is joined by file name, and gives {listing(joined)}.")
    return joined
