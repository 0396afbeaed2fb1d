"""Hints about options that would probably serve better than the defaults. ``prepare`` prints them, and applies none."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from zarrloader.arrays import TEXT
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.sources.dense import RecordMember
from zarrloader.store.schema import PROVENANCE
from zarrloader.writing.geometry import Geometry

#: In a smaller matrix, a column of whole numbers is no sign of a label.
_LEAST_ROWS, _LEAST_COLUMNS = 8, 3
_FEW_FIELDS = 3


def hints(plan: Plan, geometry: Geometry) -> list[str]:
    """Return the hints for a new store whose fields the user did not name."""
    return [*_label_column(plan, geometry), *_like_members(plan)]


def _label_column(plan: Plan, geometry: Geometry) -> Iterator[str]:
    """Point out that the first or last column of a lone matrix of floats holds a few whole numbers, as labels do."""
    main, *others = plan.fields
    alone = all(other.name in PROVENANCE for other in others)
    is_table = len(main.spec.shape) == 1 and main.spec.dtype.kind == "f" and geometry.fields[0].layout.addressable
    if not (alone and is_table and plan.segments[0].extracts[main.name].axis == 0):
        return
    rows = np.concatenate(geometry.samples[main.name])
    count, width = rows.shape
    whole = (rows == np.round(rows)).all(axis=0)
    if count < _LEAST_ROWS or width < _LEAST_COLUMNS or whole.sum() >= width / 2:
        return
    for column, rest in ((width - 1, f":{width - 1}"), (0, "1:")):
        if whole[column] and len(np.unique(rows[:, column])) <= count / 2:
            yield (
                f"Column {column} of {main.variable} looks like a label. To make it a field of its own: "
                f"--field 'x={main.variable}[:, {rest}]' --field 'y={main.variable}[:, {column}]' --dtype y=int64"
            )
            return


def _like_members(plan: Plan) -> Iterator[str]:
    """Point out that the many numbers of one type with which a structured array begins could be one 2-D field."""
    extracts = plan.segments[0].extracts
    members = [
        planned
        for planned in plan.fields
        if planned.name in extracts and isinstance(extracts[planned.name].data, RecordMember) and not planned.spec.shape
    ]
    run = list(takewhile(lambda planned: planned.spec.dtype == members[0].spec.dtype, members))
    if len(run) > _FEW_FIELDS and run[0].spec.dtype != TEXT and not any(planned.optional for planned in plan.fields):
        rest = "".join(f" --field {planned.name}={planned.variable}" for planned in members[len(run) :][:_FEW_FIELDS])
        yield (
            f"{len(run)} like columns each become a field. One 2-D field loads much faster: "
            f"--field x={run[0].variable}..{run[-1].variable}{rest}"
        )
