"""Make a plan's fields fit the store that it is appended to."""

from __future__ import annotations

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.fields import FieldPlan
from zarrloader.ingestion.plan import Plan
from zarrloader.store.schema import SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store
from zarrloader.text import format_shape, listing


def match_names(plan: Plan, base: Store) -> None:
    """Give appended fields the store's spelling. A lone variable is the field x, whatever its name."""
    spellings = {name.casefold(): name for name in base.fields}
    for planned in plan.fields:
        planned.name = spellings.get(planned.name.casefold(), planned.name)
    first = next(iter(base.fields))
    if len(plan.fields) == 1 and plan.fields[0].name not in base.fields and first == "x":
        plan.fields[0].name = first


def match_types(plan: Plan, base: Store) -> None:
    """Keep exactly the store's fields, in its order and types."""
    by_name = {planned.name: planned for planned in plan.fields}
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
