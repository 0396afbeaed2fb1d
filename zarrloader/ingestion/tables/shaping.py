"""Give the tables among the sources their variables."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.tables.families import find_families, require_one_family
from zarrloader.store.store import Store

#: The key in a store's record of sources.
_RECORD_KEY = "tables"


class Shaped(NamedTuple):
    inventory: Inventory
    notices: list[str]
    #: What the store's record keeps or gains.
    remembered: dict[str, Any]


def shape_tables(inventory: Inventory, request: IngestRequest, base: Store | None) -> Shaped:
    """``base`` is the store that is appended to."""
    recorded = base.sources().get(_RECORD_KEY, {}) if base else {}
    families = find_families([file for file in inventory.files if file.contents.table])
    if request.sources and not request.recipe.fields:
        require_one_family(families, request)
    shaped: dict[str, SourceFile] = {}
    notices = []
    for family in families:
        from zarrloader.ingestion.tables.variables import Shaper  # it imports pyarrow

        shaper = Shaper(family, request, base, recorded)
        shaped |= {file.source.url: file for file in shaper.shaped()}
        notices += shaper.notices
        recorded = shaper.formats | recorded
    if shaped:
        inventory = replace(inventory, files=tuple(shaped.get(file.source.url, file) for file in inventory.files))
    return Shaped(inventory, notices, {_RECORD_KEY: recorded} if recorded else {})
