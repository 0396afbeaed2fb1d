"""From headers and options to a plan. Writes nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from zarrloader.arrays import TEXT, Array
from zarrloader.errors import SourceError, UsageError
from zarrloader.ingestion.appending import match_names, match_types
from zarrloader.ingestion.cells import typed
from zarrloader.ingestion.fields import Aligner, FieldPlan, Namer, apply_dtype, describe_field, merge_categories
from zarrloader.ingestion.folders import folder_values, guess_levels
from zarrloader.ingestion.joining import join_table, read_table
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.parts import Part, Segment, cast
from zarrloader.ingestion.plan import Files, Plan
from zarrloader.ingestion.select import Selection
from zarrloader.ingestion.tables import file_matcher
from zarrloader.ingestion.variables import Group, make_groups
from zarrloader.sampling.keys import derive
from zarrloader.store.schema import CODES, SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store
from zarrloader.text import listing, suggest


def make_plan(files: Files, paths: list[str], options: Options, base: Store | None) -> Plan:
    """``paths`` are the files' paths as far as their folders may name fields. ``base`` is appended to."""
    plan = Plan(sources=[source for source, _ in files], start=base.rows if base else 0)
    levels = options.path_fields
    if levels is None:
        levels, plan.notices = guess_levels(paths, bool(options.axes))
    folders = folder_values(paths, levels)
    table = read_table(options) if options.labels else None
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
        match_names(plan, base)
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
        per_file |= join_table(plan, table, by_file, lambda name, cells: add(namer(name), table.origin, cells, True))
    if any(p.name == "split" and p.origin in ("folders", "table", "variable names") for p in plan.fields):
        plan.declared = "split"

    _apply_dtypes(plan, options)
    if base:
        match_types(plan, base)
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


def _apply_dtypes(plan: Plan, options: Options) -> None:
    by_name = {planned.name: planned for planned in plan.fields}
    for name, wanted in options.dtypes.items():
        if name not in by_name:
            raise UsageError(f"--dtype names no field {name!r}. {suggest(name, by_name)}")
        apply_dtype(by_name[name], wanted)
