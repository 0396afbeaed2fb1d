"""Tells whether an ingest repeats the one that made an existing repository.

``job`` asks this when the destination exists. A repeat returns that repository and writes nothing, so a script is safe
to run twice. Any other ingest is refused, with a message that says what differs.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from zarrloader.errors import SourceError, StoreError, UsageError
from zarrloader.ingestion.adding.planning import AdditionPlanner
from zarrloader.ingestion.audit.stopping import audit
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.linked_files import without_linked_files
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.prepare import prepare
from zarrloader.ingestion.recipe import Recipe
from zarrloader.ingestion.record import SourceRecord
from zarrloader.ingestion.repositories.joining import open_repositories
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.existing import other_settings
from zarrloader.ingestion.stored.stored_sources import StoredSources
from zarrloader.ingestion.stored_labels import require_stored_labels
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.text import listing
from zarrloader.writing.executors import Executors

#: How many files a message names.
_NAMED = 3


class IngestDifference(NamedTuple):
    """How an ingest differs from the one that made the repository."""

    #: Completes "REPO already exists, and ...".
    cause: str
    #: Whether the sources have rows that an append could add.
    may_append: bool = False

    def refusal(self, request: IngestRequest) -> StoreError:
        appending, replacing = (replace(request, mode=mode, force=False) for mode in (Mode.APPEND, Mode.OVERWRITE))
        steps = [f"To add the new rows (append=True):\n  {appending.command()}"] if self.may_append else []
        steps += [f"To replace it and its manifests (overwrite=True):\n  {replacing.command()}"]
        lines = [f"{request.to} already exists, and {self.cause}.", *steps]
        return StoreError("\n".join([*lines, "To use it as it is, open it. Or choose another place."]))


def find_difference(
    found: Listing, request: IngestRequest, store: Store, executors: Executors
) -> IngestDifference | None:
    """Return None if the store was made from these sources with these options, and has all their rows.

    The store may have gained other rows, fields and splits since.
    """
    record = SourceRecord.of(store)
    if stores := open_repositories(found, request):
        difference = _other_repositories(stores, store, record)
    else:
        difference = _other_files(found, request, store, executors) or _other_recipe(found, request, record, executors)
    if difference is None and (cause := other_settings(store, record, request.settings)):
        return IngestDifference(cause)
    return difference


def _other_repositories(sources: Sequence[Store], store: Store, record: SourceRecord) -> IngestDifference | None:
    ids = [source.id for source in sources]
    if [each for each in record.repositories if each in ids] != ids:
        return IngestDifference("it was not made from these repositories as they are now", may_append=True)
    if sum(source.rows for source in sources) < store.catalogue.history[0].rows:
        return IngestDifference("it was made from more than these repositories")
    return None


def _other_files(found: Listing, request: IngestRequest, store: Store, executors: Executors) -> IngestDifference | None:
    """The files count as the same if appending them would add nothing, and none of the first ingest's is absent."""
    appending = replace(request, mode=Mode.APPEND, force=False)
    try:
        planning = AdditionPlanner(found, appending, store, executors, expects_damage=True)
        addition = planning.addition()
    except (SourceError, UsageError) as error:
        return IngestDifference(f"these are not the sources that it was made from. {str(error).rstrip('.')}")
    if addition and addition.new_files:
        return IngestDifference(f"it lacks rows of {listing(addition.new_files, _NAMED)}", may_append=True)
    assert planning.narrowed is not None
    stored = planning.narrowed.stored
    if absent := _absent(stored, planning.narrowed.found | (addition.found if addition else frozenset())):
        return IngestDifference(f"it was made from {listing(absent, _NAMED)} too, which is not among these sources")
    if request.recipe.labels:
        require_stored_labels(found, planning.request, store)
    audit(planning, addition, request)
    return None


def _absent(stored: StoredSources, given: frozenset[int]) -> list[str]:
    """Name the sources of the first ingest whose codes are not ``given``, except those whose rows are all erased."""
    sources = stored.record.sources
    given |= {part.code for code in given for part in sources[code].parts}
    codes = [code for code, source in enumerate(sources) if source.recipe == 0 and source.rows and code not in given]
    if len(stored.store.erased):
        stored.look_up(codes)
        codes = [code for code in codes if len(stored.rows(code))]
    return [sources[code].path for code in codes]


def _other_recipe(
    found: Listing, request: IngestRequest, record: SourceRecord, executors: Executors
) -> IngestDifference | None:
    """Compare the options. Two spellings count as the same if they give the same recipe, as a printed guess does."""
    if record.options and record.options.get("recipe") == request.options()["recipe"]:
        return None
    request = request.with_recipe(na_is_missing=record.recipes[0].na_is_missing)
    first = {source.path for source in record.sources if source.recipe == 0}
    found = replace(found, sources=tuple(source for source in found.sources if source.name in first) or found.sources)
    try:
        inventory = without_linked_files(read_headers(found, request, executors), request, None)
        recipe = prepare(inventory, request, None).plan.recipe
    except (SourceError, UsageError) as error:
        return IngestDifference(f"it was made with other options. With these: {str(error).rstrip('.')}")
    has_encodings = any(variable.encoding for file in inventory.files for variable in file.contents.variables)
    if _compared(recipe, has_encodings) == _compared(record.recipes[0], has_encodings):
        return None
    then, now = (shlex.join(each.arguments()) or "no option" for each in (record.recipes[0], recipe))
    return IngestDifference(f"its files were read with {then}, and this call reads them with {now}")


def _compared(recipe: Recipe, has_encodings: bool) -> tuple[Recipe, list[str]]:
    """Reduce a recipe to what must be equal in a repeat, and list its fields so that their order counts too.

    The locations of label tables do not count, because the tables' cells have been compared already.
    """
    recipe = replace(recipe, decode=has_encodings and recipe.decode is not False, masks_invalid=True, with_gaps=())
    recipe = replace(recipe, label_columns=(), unlabelled=(), anchors=("",), ignore=())
    recipe = replace(recipe, masks_empty_labels=True, refuses_subtotals=True, cell_names=None)
    fields = {name: where.removesuffix("?") for name, where in recipe.fields.items()}  # the rows have been compared
    return replace(recipe, fields=fields, labels=("tables",) if recipe.labels else ()), list(fields)
