"""Drops the attributes that differ between the files or batches of a write, since they are not true of all rows."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.store.attributes import NO_ATTRIBUTES, as_text, encode_attributes
from zarrloader.text import listing
from zarrloader.writing.description_draft import DescriptionDraft, by_grid
from zarrloader.writing.specs import DatasetGrid, FieldSpec


def agreeing_attributes(draft: DescriptionDraft, stored: str, given: Mapping[str, Any], owner: str | None) -> str:
    """The ``stored`` attributes without those that the ``given`` ones contradict.

    Both the argument and the result are JSON.

    ``owner`` is the field that has the attributes, or None for the data set.
    """
    if not given or stored == NO_ATTRIBUTES:
        return stored
    ours, theirs = json.loads(stored), json.loads(encode_attributes(given)[0])
    differing = [name for name in ours if name != "units" and not _is_same(ours[name], theirs.get(name, ours[name]))]
    if differing:
        draft.dropped |= {(owner, name) for name in differing}
        whose = owner or "the data set"
        draft.add_notice(f"The rows differ in these attributes of {whose}, which are not kept: {listing(differing)}.")
    return as_text({name: value for name, value in ours.items() if name not in differing})


def without_contradicted(draft: DescriptionDraft, specs: Sequence[FieldSpec]) -> list[FieldSpec]:
    """The first batch's specs, without the attributes and static arrays that later batches have contradicted."""

    def kept(attributes: Mapping[str, Any], owner: str | None) -> dict[str, Any]:
        return {name: value for name, value in attributes.items() if (owner, name) not in draft.dropped}

    grids = {
        grid: DatasetGrid(
            tuple(each for each in grid.statics if each.name not in draft.dropped),
            kept(grid.attributes, None),
            grid.origin,
        )
        for grid, _ in by_grid(specs)
    }
    return [
        replace(each, attributes=kept(each.attributes, each.name), grid=each.grid and grids[each.grid])
        for each in specs
    ]


def _is_same(ours: Any, theirs: Any) -> bool:
    """Compare two attribute values. Floats may differ a little, as one file may have float32 and the next float64."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return bool(np.isclose(ours, theirs, 1e-6, 0, equal_nan=True))
    return bool(ours == theirs) or as_text(ours) == as_text(theirs)
