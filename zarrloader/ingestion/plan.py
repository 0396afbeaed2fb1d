"""The plan of an ingest: fields, and which source gives which rows. Making it writes nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array, offsets_of
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.discover import parent_storage
from zarrloader.ingestion.feed import Feed
from zarrloader.ingestion.fields import (
    Aligner,
    FieldPlan,
    Namer,
    apply_dtype,
    describe_field,
    merge_categories,
)
from zarrloader.ingestion.folders import folder_values, guess_levels
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.parts import Part, Segment, cast
from zarrloader.ingestion.select import Selection
from zarrloader.ingestion.tables import Table, file_matcher, identifier_matcher, joined_columns, typed
from zarrloader.ingestion.variables import Group, make_groups
from zarrloader.sampling.keys import derive
from zarrloader.sources.dense import Inline
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents
from zarrloader.store.schema import CODES, SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store
from zarrloader.text import format_shape, listing, suggest

Files = list[tuple[Source, Contents]]


@dataclass
class Plan:
    fields: list[FieldPlan] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    #: The options, guesses included, that read further files the same way.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: Fields that appended files may lack.
    optional: list[str] = field(default_factory=list)
    table_digest: str = ""
    #: The field that holds the splits that the sources declare.
    declared: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    #: The row of the store at which the new rows begin.
    start: int = 0
    chunk_rows: int = 1
    shard_rows: int = 1

    @cached_property
    def offsets(self) -> Array:
        return self.start + offsets_of([segment.rows for segment in self.segments])

    @property
    def stop(self) -> int:
        return int(self.offsets[-1])

    def covering(self, start: int, stop: int) -> slice:
        """The segments that hold some rows."""
        return slice(int(np.searchsorted(self.offsets, start, "right")) - 1, int(np.searchsorted(self.offsets, stop)))

    def feed(self, start: int, stop: int, budget: int, **more: Any) -> Feed:
        span = self.covering(start, stop)
        return Feed(
            more.pop("fields", self.fields),
            self.segments[span],
            int(self.offsets[span.start]),
            budget,
            **more,
        )


def make_plan(files: Files, paths: list[str], options: Options, base: Store | None) -> Plan:
    """``paths`` are the files' paths as far as their folders may name fields. ``base`` is appended to."""
    plan = Plan(sources=[source for source, _ in files], start=base.rows if base else 0)
    levels = options.path_fields
    if levels is None:
        levels, plan.notices = guess_levels(paths, bool(options.axes))
    folders = folder_values(paths, levels)
    table = _read_table(options) if options.labels else None
    by_file = table.join(file_matcher([source.name for source in plan.sources])) if table else None

    groups = make_groups(files, not options.fields and "split" not in folders, bool(base and "split" in base.fields))
    one_each = (
        "folders" if "label" in folders else "table" if by_file and not by_file.repeats and len(files) > 1 else None
    )
    selection = Selection(groups, options, one_each)
    notes = [note for _, contents in files if not options.fields for note in contents.notices]
    taken = (k.candidates[name] for k in selection.filled for name in selection.names if name in k.candidates)
    notes += [candidate.variable.note for candidate in taken if candidate.variable.note]
    plan.notices += [*selection.notices, *dict.fromkeys(notes)][:20]
    _note_skipped(plan, selection)

    namer = Namer(plan.notices)
    by_name = any(group.split for group in groups)
    folder_names = {level: namer(level) for level in [*folders, *["split"] * by_name]}
    described = {key: describe_field(selection, key, namer) for key in selection.names}
    plan.fields = list(described.values())
    if base:
        _match_names(plan, base)
    _make_segments(plan, selection, groups, described, base)

    def add(name: str, origin: str, cells: list[str], decimals: bool) -> Array:
        known = base.fields.get(name) if base else None
        text = name == "split" or options.dtypes.get(name) in ("category", "text") or (known and known.kind != "number")
        values = typed(cells, f"{origin}, column {name}", bool(text), decimals)
        kind = "category" if values.dtype == TEXT and (not decimals or name in ("split", "label")) else None
        plan.fields.append(FieldPlan(name, "table" if decimals else origin, (), values.dtype, kind))
        return values

    numbers = {source.url: number for number, source in enumerate(plan.sources)}
    per_file = {
        folder_names[level]: add(folder_names[level], "folders", cells, False) for level, cells in folders.items()
    }
    if by_name:
        splits = [segment.values.get("split", "") for segment in plan.segments]
        if "" in splits:
            odd = plan.segments[splits.index("")].source.url
            raise SourceError(f"Some files name their splits, as in X_train, but {odd} does not. Choose with --field.")
        add("split", "variable names", splits, False)
        plan.notices.append(f"The variables' names declare the splits {listing(dict.fromkeys(splits))}.")
    if table:
        per_file |= _join_table(plan, table, by_file, lambda name, cells: add(namer(name), table.origin, cells, True))
    if any(p.name == "split" and p.origin in ("folders", "table", "variable names") for p in plan.fields):
        plan.declared = "split"

    _settle_types(plan, options, base)
    dtypes = {p.name: p for p in plan.fields}
    columns = {
        name: cast(values, dtypes[name].dtype, dtypes[name].may_round, f"In {name}, {dtypes[name].misfit}")
        for name, values in per_file.items()
        if name in dtypes
    }
    first_code = len(base.categories(SOURCE_FILE)) if base else 0
    for segment in plan.segments:
        number = numbers[segment.source.url]
        segment.values |= {name: values[number] for name, values in columns.items()} | {
            SOURCE_FILE: first_code + number
        }
    plan.fields += [FieldPlan(SOURCE_FILE, "", (), CODES), FieldPlan(SOURCE_ROW, "", (), np.dtype(np.int64))]
    if options.shuffle and plan.declared:
        order = {split: None for split in (segment.values.get("split") for segment in plan.segments)}
        plan.segments.sort(key=lambda segment: list(order).index(segment.values.get("split")))
    plan.recipe = {
        "fields": options.fields,
        "axes": selection.recorded_axes(),
        "dtypes": options.dtypes,
        "path_fields": levels,
        "labels": table.origin if table else None,
    }
    roles = {key: kind.candidates[key].variable.role for kind in selection.filled for key in kind.candidates}
    plan.optional = [planned.name for key, planned in described.items() if roles[key] == "column"]
    plan.table_digest = derive(table.text) if table else ""
    return plan


def _note_skipped(plan: Plan, selection: Selection) -> None:
    if selection.options.fields:
        plan.skipped = selection.passed
        return
    seen = [kind.group for kind in selection.filled]
    plan.skipped = {s.name: s.reason for group in seen for s in group.contents.skipped} | selection.passed
    grouped = {variable.name for group in seen for variable in group.variables.values()}
    loose = (v.name for group in seen if group.split for v in group.contents.variables if v.name not in grouped)
    plan.skipped |= dict.fromkeys(loose, "its name puts it in no split")


def _match_names(plan: Plan, base: Store) -> None:
    """Give appended fields the store's spelling. A lone variable is the field x, whatever its name."""
    spellings = {name.casefold(): name for name in base.fields}
    for planned in plan.fields:
        planned.name = spellings.get(planned.name.casefold(), planned.name)
    first = next(iter(base.fields))
    if len(plan.fields) == 1 and plan.fields[0].name not in base.fields and first == "x":
        plan.fields[0].name = first


def _make_segments(
    plan: Plan, selection: Selection, groups: list[Group], described: dict[str, FieldPlan], base: Store | None
) -> None:
    aligners: dict[str, Aligner] = {}
    declared: dict[str, set[tuple[str, ...]]] = {key: set() for key in described}
    for key, planned in described.items():
        if base and planned.name in base.fields and (names := base.features(planned.name)) is not None:
            planned.features = tuple(names)
        aligners[key] = Aligner(planned, base.storage.url if base else "")
    picks: dict[tuple[int, str], Any] = {}
    for group, kind in zip(groups, selection.kinds):
        if not kind.rows:
            continue
        parts = {}
        for key in (key for key in described if key in kind.candidates):
            candidate = kind.candidate(key, group)
            if (id(kind), key) not in picks:
                picks[id(kind), key] = candidate.sample(kind.axes[key])[1]
            part = Part(candidate.variable.data, kind.axes[key], picks[id(kind), key])
            parts[described[key].name] = aligners[key](part, candidate, group.source.url)
            if candidate.variable.categories is not None:
                declared[key].add(candidate.variable.categories)
        before = plan.segments[-1] if plan.segments and plan.segments[-1].source is group.source else None
        values = {"split": group.split} if group.split else {}
        plan.segments.append(
            Segment(group.source, kind.rows, parts, values, before.first + before.rows if before else 0)
        )
    for key, planned in described.items():
        if declared[key]:
            planned.kind, planned.categories = "category", merge_categories(declared[key])
        if planned.features and aligners[key].unnamed:
            plan.notices.append(f"{aligners[key].unnamed} has no feature names, so its columns are taken in order.")
        lacking = [segment.source.name for segment in plan.segments if planned.name not in segment.parts]
        if lacking:
            plan.notices.append(f"{planned.name} is missing in {listing(lacking, 3)}; those rows get missing values.")


def _read_table(options: Options) -> Table:
    storage, key = parent_storage(options.labels or "", options.storage_options)
    if storage.stat(key) is None:
        raise SourceError(f"The label table {storage.name(key)} does not exist. Check the path of --labels.")
    return Table(storage.name(key), storage.read(key))


def _join_table(plan: Plan, table: Table, by_file: Any, add: Any) -> dict[str, Array]:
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
                for column, cells in joined_columns(join, matcher, identifiers, "sample").items():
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
    for column, cells in joined_columns(by_file, file_matcher(names), names, "file").items():
        values = add(column, cells)
        joined[plan.fields[-1].name] = values
    plan.notices.append(f"{table.origin} is joined by file name, and gives {listing(joined)}.")
    return joined


def _settle_types(plan: Plan, options: Options, base: Store | None) -> None:
    by_name = {planned.name: planned for planned in plan.fields}
    for name, wanted in options.dtypes.items():
        if name not in by_name:
            raise UsageError(f"--dtype names no field {name!r}. {suggest(name, by_name)}")
        apply_dtype(by_name[name], wanted)
    if base is None:
        return
    example, fields = plan.sources[0].url, []
    optional = base.sources().get("optional", [])
    for stored in base.fields.values():
        dtype = TEXT if stored.kind in ("category", "text") else stored.dtype
        planned = by_name.pop(stored.name, None)
        if stored.name in (SOURCE_FILE, SOURCE_ROW):
            continue
        if planned is None and stored.name in optional and dtype.kind in "Ofc":
            plan.notices.append(f"The new files lack {stored.name}; their rows get missing values.")
            planned = FieldPlan(stored.name, "", stored.shape, dtype)
        if planned is None:
            raise SourceError(
                f"{base.storage.url} has the field {stored.name}, and {example} gives only "
                f"{listing(p.name for p in plan.fields)}. Name its variable with --field, or ingest into a new place."
            )
        numbers = {dtype.kind, planned.dtype.kind} <= set("biufc")
        if planned.shape != stored.shape or not (numbers or dtype.kind == planned.dtype.kind):
            raise SourceError(
                f"{stored.name} is {format_shape(stored.shape)} {dtype} in {base.storage.url}, and "
                f"{format_shape(planned.shape)} {planned.dtype} in {example}. Ingest these files into a new place."
            )
        if planned.dtype != dtype:
            planned.may_round = False
            planned.misfit = f"\0, its type in {base.storage.url}. Allow rounding with --dtype, or use --overwrite."
        planned.dtype, planned.layout = dtype, stored.layout
        planned.kind = stored.kind if dtype == TEXT else None
        fields.append(planned)
    plan.skipped |= {planned.origin: "the repository has no such field" for planned in by_name.values()}
    plan.fields = fields
