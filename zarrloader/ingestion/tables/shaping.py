"""Give the tables among the sources their variables."""

from __future__ import annotations

from dataclasses import replace

from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.request import IngestRequest
from zarrloader.store.store import Store


def shape_tables(inventory: Inventory, request: IngestRequest, base: Store | None) -> Inventory:
    """``base`` is the store that is appended to."""
    tables = [file for file in inventory.files if file.contents.table]
    if not tables:
        return inventory
    from zarrloader.ingestion.tables.variables import with_variables  # it imports pyarrow

    shaped, notices = with_variables(tables, request, base)
    by_url = {file.source.url: file for file in shaped}
    files = tuple(by_url.get(file.source.url, file) for file in inventory.files)
    return replace(inventory, files=files, notices=(*inventory.notices, *notices))
