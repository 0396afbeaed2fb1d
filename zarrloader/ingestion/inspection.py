"""Implements ``inspect``: says what the sources hold and what an ingest would do with them, as plain data.

It takes the same steps as ``job`` up to the point of writing. If an ingest would stop, the result still describes the
files, and has the error under the key "problem".
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from zarrloader.arrays import TEXT
from zarrloader.errors import SourceError
from zarrloader.ingestion.adding.planning import AdditionPlanner
from zarrloader.ingestion.audit.stopping import audited_addition
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.plan.agreement import type_name
from zarrloader.ingestion.repositories.joining import open_repositories, plan_joining
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.existing import mode_here
from zarrloader.ingestion.tables.shaping import shape_tables
from zarrloader.sources.edf.header import with_each_channel
from zarrloader.sources.protocol import Contents
from zarrloader.storage import open_storage
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.schema import PROVENANCE, field_type
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import Geometry

#: An estimate of the stored size of text, as a share of its size as Python strings.
_TEXT_STORED_SHARE = 0.1


def inspect_sources(request: IngestRequest) -> dict[str, Any]:
    storage = open_storage(request.to, request.storage_options)
    request = replace(request, mode=mode_here(storage, request.mode))
    found = list_sources(request)
    base = Store(storage, read_catalogue(storage)) if request.mode is Mode.APPEND else None
    if stores := open_repositories(found, request):
        return _describe_repositories(stores, found, request, base)
    with Executors(request.scheduler) as executors:
        planning = None
        try:
            planning = AdditionPlanner(found, request, base, executors, quick_survey=False)
            addition, passed_over = audited_addition(planning, request)
        except SourceError as error:
            inventory = planning.inventory if planning else read_headers(found, request, executors)
            with suppress(SourceError):
                inventory = shape_tables(inventory, planning.request if planning else request, base).inventory
            return _describe_sources(inventory) | {"problem": str(error)}
    if addition is None:
        return _describe_sources(planning.inventory)
    prepared, request = addition.prepared, planning.request
    described = _describe_sources(shape_tables(prepared.inventory, request, base).inventory)
    described["skipped"] |= prepared.plan.skipped
    described["notices"] += (*passed_over, *prepared.notices, *addition.notices)
    described["reasons"] = [reason._asdict() for reason in prepared.plan.reasons]
    origins = {planned.name: planned.comes_from for planned in prepared.plan.fields}
    return described | _describe_plan(addition.stream.rows, prepared.geometry, origins)


def _describe_repositories(
    stores: list[Store], found: Listing, request: IngestRequest, base: Store | None
) -> dict[str, Any]:
    files = tuple(SourceFile(source, Contents("repository")) for source in found.sources)
    described = _describe_sources(Inventory(found.root, files, notices=found.notices))
    try:
        joining = plan_joining(stores, request, base)
    except SourceError as error:
        return described | {"problem": str(error)}
    if joining is None:
        return described
    described["notices"] += joining.notices
    origins = {stored.name: stored.name for stored in joining.geometry.fields}
    return described | _describe_plan(joining.stream.rows, joining.geometry, origins)


def _describe_sources(inventory: Inventory) -> dict[str, Any]:
    files = (*inventory.files, *inventory.static_files)
    return {
        "root": inventory.root,
        "files": len(files),
        "formats": dict(Counter(file.contents.format for file in files)),
        "source_bytes": sum(file.source.size for file in files),
        "variables": _describe_variables(inventory),
        "skipped": {item.name: item.reason for file in files for item in file.contents.skipped},
        "damaged": dict(inventory.damaged),
        "notices": list(inventory.notices),
        "reasons": [],
        "problem": None,
        "rows": None,
        "fields": {},
        "shards": None,
        "estimated_bytes": None,
    }


def _describe_variables(inventory: Inventory) -> list[dict[str, Any]]:
    """Describe each variable as the first file has it, with how many files have it and whether its shape varies."""
    described: dict[str, dict[str, Any]] = {}
    for file in (*inventory.files, *inventory.static_files):
        for variable in with_each_channel(file.contents):
            data = variable.data
            if variable.name not in described:
                described[variable.name] = {
                    "name": variable.name,
                    "shape": [*data.shape, *(data.elements.shape if data.elements else ())],
                    "dtype": type_name(data.dtype),
                    "files": 0,
                    "sparse": data.nonzeros is not None,
                    "varies": False,
                }
            entry = described[variable.name]
            entry["files"] += 1
            entry["varies"] |= entry["shape"][: len(data.shape)] != list(data.shape)
    return list(described.values())


def _describe_plan(rows: int, geometry: Geometry, origins: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, dict[str, Any]] = {}
    for stored in geometry.fields:
        if stored.name not in PROVENANCE:
            share = _TEXT_STORED_SHARE if stored.spec.dtype == TEXT else stored.stored_share
            fields[stored.name] = {
                "from": origins[stored.name],
                "shape": list(stored.spec.shape),
                "dtype": field_type(stored.layout.field) if stored.spec.content else type_name(stored.spec.dtype),
                "layout": stored.layout.field.layout,
                "estimated_bytes": int(rows * stored.row_bytes * share),
            }
    return {
        "rows": rows,
        "fields": fields,
        "shards": -(-rows // geometry.shard_rows),
        "estimated_bytes": sum(field["estimated_bytes"] for field in fields.values()),
    }
