"""Makes every decision of an ingest that comes between reading the headers and writing.

``prepare`` lets tables and recordings define their variables, guesses what the options leave open, makes the plan, and
chooses the sizes of chunks and shards. It reads some sample rows, and writes nothing. Ingests, appends, ``inspect`` and
the comparison with sources all go through it.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace

from zarrloader.errors import DamagedSource, ReadAgain, SourceError
from zarrloader.ingestion.conventions import Conventions
from zarrloader.ingestion.discover.changes import blaming_changes
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.guess.guesser import guess_interpretation, scalar_notices
from zarrloader.ingestion.guess.hints import hints
from zarrloader.ingestion.guess.label_tables import tag_hints
from zarrloader.ingestion.labels.notes import settle_notes
from zarrloader.ingestion.plan.appending import has_nan
from zarrloader.ingestion.plan.channels import stack_channels, with_channel_fields
from zarrloader.ingestion.plan.features import FeaturesDiffer
from zarrloader.ingestion.plan.image_arrays import with_image_arrays
from zarrloader.ingestion.plan.interpretation import Interpretation
from zarrloader.ingestion.plan.plan import Plan
from zarrloader.ingestion.plan.planner import make_plan
from zarrloader.ingestion.plan.stream import PlannedRows
from zarrloader.ingestion.plan.table_ids import joined_by_ids
from zarrloader.ingestion.recordings.shaping import shape_recordings
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.shaping import shape_tables
from zarrloader.ingestion.tables.star_matrix import add_star_matrices
from zarrloader.media.masks import masks_by_picture
from zarrloader.store.store import Store
from zarrloader.text import listing
from zarrloader.writing.budget import require_room_for_a_row, shortfall
from zarrloader.writing.geometry import Geometry, choose_geometry, laid_out
from zarrloader.writing.stream import SAMPLING_MEMORY


@dataclass(frozen=True)
class PreparedIngest:
    """Everything that ``writing`` needs to store the sources' rows."""

    #: The sources, without those that were found to be damaged while planning.
    inventory: Inventory
    plan: Plan
    stream: PlannedRows
    geometry: Geometry
    notices: tuple[str, ...]
    #: Only the audit needs this. It takes memory for every file, so it is dropped before anything is written.
    interpretation: Interpretation | None = None


class NothingReadable(SourceError):
    """Every source was skipped as damaged. An append takes this to mean that there is nothing new."""

    def __init__(self, inventory: Inventory, message: str) -> None:
        super().__init__(message)
        self.inventory = inventory


def prepare(inventory: Inventory, request: IngestRequest, base: Store | None) -> PreparedIngest:
    """Plan the ingest, and plan it again whenever a damaged file is skipped or the values call for another type."""
    while inventory.files:
        try:
            with blaming_changes(inventory):
                return _prepare(inventory, request, base)
        except DamagedSource as error:
            inventory = skip_or_raise(inventory, error, request)
        except ReadAgain as finding:
            request = replace(request, recipe=request.recipe.amended(finding, is_append=base is not None))
        except FeaturesDiffer as error:
            raise _with_commands(error, request) from None
    causes = listing((f"{url}: {cause}" for url, cause in inventory.damaged.items()), 3)
    raise NothingReadable(inventory, f"None of the sources can be read. {causes}.")


def _prepare(inventory: Inventory, request: IngestRequest, base: Store | None) -> PreparedIngest:
    conventions, tables = (
        Conventions(request, base),
        shape_tables(settle_notes(inventory, request.recipe, base), request, base),
    )
    recordings = shape_recordings(tables.inventory, request, base)
    request = replace(request, recipe=with_channel_fields(recordings.request.recipe, recordings.inventory))
    starred = add_star_matrices(conventions.align(recordings.inventory), request, base)
    interpretation = conventions.check(starred.inventory, guess_interpretation(starred.inventory, request, base))
    interpretation = stack_channels(joined_by_ids(interpretation, starred.inventory), request)
    interpretation = with_image_arrays(interpretation, starred.inventory, base)
    if interpretation.left_out:
        inventory = inventory.without_all(interpretation.left_out)
    plan = make_plan(interpretation, base, request.settings.shuffle)
    if base is not None and (complete := _floats_without_gaps(plan, base)):
        plan = make_plan(interpretation, base, request.settings.shuffle, complete)
    plan = recordings.describe(conventions.describe(plan, interpretation, starred.inventory))
    if base is None:
        plan = replace(plan, notices=(*plan.notices, *scalar_notices(interpretation, plan)))
    plan = replace(plan, remembered={**plan.remembered, **tables.remembered})
    if request.sources:  # a request without sources only compares stored rows with their files
        masks = masks_by_picture(plan.specs)
        plan = replace(plan, fields=tuple(replace(each, masks=masks.get(each.name, ())) for each in plan.fields))
    stream = PlannedRows(plan)
    require_room_for_a_row(request.settings.memory, stream.workload.row_bytes)  # before a row is read as a sample
    geometry = choose_geometry(plan.specs, stream, request.settings, base)
    advice = hints(plan, geometry) if base is None and not request.recipe.fields else []
    if base is None:
        advice += tag_hints(interpretation.labels, plan, request)
    if too_many_files := shortfall(request.settings.memory, stream.workload):
        advice.append(too_many_files)
    return PreparedIngest(
        inventory, plan, stream, geometry, (*tables.notices, *starred.notices, *plan.notices, *advice), interpretation
    )


def _floats_without_gaps(plan: Plan, base: Store) -> set[str]:
    """Find the fields that are stored as integers or booleans, and that the new files give as floats without NaN.

    Those fields can keep their stored type. Finding that out takes a pass over their new values.
    """
    whole = {name for name, field in base.fields.items() if field.kind == "number" and field.dtype.kind in "biu"}
    fields = [
        laid_out(spec, base.fields[spec.name].layout)
        for spec in plan.specs
        if spec.name in whole and spec.dtype.kind == "f"
    ]
    complete, stream = {field.name for field in fields}, PlannedRows(plan)
    if fields:
        with closing(stream.portion(fields, 0, stream.rows, SAMPLING_MEMORY).slabs()) as slabs:
            for slab in slabs:
                complete -= {name for name, rows in slab.items() if has_nan(rows)}
                if not complete:
                    break
    return complete


def _with_commands(error: FeaturesDiffer, request: IngestRequest) -> SourceError:
    """Add a command to the error for each value of ``--features`` that would work."""
    lines = [str(error)]
    if request.sources:  # a comparison with the store has no sources, and so no command to print
        for choice, meaning in error.choices.items():
            lines += [f"  for {meaning}:", f"    {request.with_recipe(features=choice).command()}"]
    return SourceError("\n".join(lines))


def skip_or_raise(inventory: Inventory, error: DamagedSource, request: IngestRequest) -> Inventory:
    """Drop a source that failed while it was read, if ``--on-error skip`` was given. Otherwise raise its error."""
    if not request.skip_damaged or error.url in inventory.damaged:
        raise error
    return inventory.without(error)
