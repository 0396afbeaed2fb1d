"""What the sources hold and what an ingest would do with them, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.listing import list_sources
from zarrloader.ingestion.discover.parts import without_parts
from zarrloader.ingestion.new_sources import narrow_to_new
from zarrloader.ingestion.plan.agreement import type_name
from zarrloader.ingestion.prepare import Prepared, prepare
from zarrloader.ingestion.request import IngestRequest
from zarrloader.storage import open_storage
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.schema import PROVENANCE
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.writing.executors import Executors

#: A guess at what is stored of text, as a share of its Python objects.
_TEXT_STORED_SHARE = 0.1


def inspect_sources(request: IngestRequest) -> dict[str, Any]:
    found, base = list_sources(request), None
    if request.mode is Mode.APPEND:
        storage = open_storage(request.to, request.storage_options)
        base = Store(storage, read_catalogue(storage))
        found, request = narrow_to_new(found, request, base)
    with Executors(request.scheduler) as executors:
        inventory = read_headers(found, request, executors)
    if len(found.sources) == len(found.held):
        return _describe_sources(inventory)
    try:
        prepared = prepare(without_parts(inventory, request, base), request, base)
    except SourceError as error:
        return _describe_sources(inventory) | {"problem": str(error)}
    described = _describe_sources(prepared.inventory)
    described["skipped"] |= prepared.plan.skipped
    described["notices"] += prepared.notices
    return described | _describe_plan(prepared)


def _describe_sources(inventory: Inventory) -> dict[str, Any]:
    files = inventory.files
    return {
        "root": inventory.root,
        "files": len(files),
        "formats": dict(Counter(file.contents.format for file in files)),
        "source_bytes": sum(file.source.size for file in files),
        "variables": _describe_variables(inventory),
        "skipped": {item.name: item.reason for file in files for item in file.contents.skipped},
        "damaged": dict(inventory.damaged),
        "notices": list(inventory.notices),
        "problem": None,
        "rows": None,
        "fields": {},
        "shards": None,
        "estimated_bytes": None,
    }


def _describe_variables(inventory: Inventory) -> list[dict[str, Any]]:
    """Each as the first file has it."""
    described: dict[str, dict[str, Any]] = {}
    for file in inventory.files:
        for variable in file.contents.variables:
            data = variable.data
            if variable.name not in described:
                described[variable.name] = {
                    "name": variable.name,
                    "shape": list(data.shape),
                    "dtype": type_name(data.dtype),
                    "files": 0,
                    "sparse": data.nonzeros is not None,
                    "varies": False,
                }
            entry = described[variable.name]
            entry["files"] += 1
            entry["varies"] |= entry["shape"] != list(data.shape)
    return list(described.values())


def _describe_plan(prepared: Prepared) -> dict[str, Any]:
    rows = prepared.stream.rows
    fields: dict[str, dict[str, Any]] = {}
    for planned, stored in zip(prepared.plan.fields, prepared.geometry.fields):
        if planned.name not in PROVENANCE:
            share = _TEXT_STORED_SHARE if planned.spec.dtype == TEXT else stored.stored_share
            fields[planned.name] = {
                "from": planned.comes_from,
                "shape": list(planned.spec.shape),
                "dtype": type_name(planned.spec.dtype),
                "layout": stored.layout.field.layout,
                "estimated_bytes": int(rows * stored.row_bytes * share),
            }
    return {
        "rows": rows,
        "fields": fields,
        "shards": -(-rows // prepared.geometry.shard_rows),
        "estimated_bytes": sum(field["estimated_bytes"] for field in fields.values()),
    }
