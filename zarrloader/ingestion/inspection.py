"""What the sources hold and what an ingest would do with them, as plain data."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from zarrloader.arrays import TEXT, DType
from zarrloader.errors import SourceError
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.plan import Plan
from zarrloader.ingestion.pool import Pool
from zarrloader.ingestion.survey import Survey
from zarrloader.storage import open_storage
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.schema import PROVENANCE
from zarrloader.store.store import Store


def _type(dtype: DType) -> str:
    return "text" if dtype == TEXT else dtype.name


def inspect_sources(options: Options) -> dict[str, Any]:
    plan, problem = None, None
    with closing(Pool(options.scheduler)) as pool:
        survey = Survey(options, pool)
        if options.append:
            storage = open_storage(options.to, options.storage_options)
            survey.only_new(Store(storage, read_catalogue(storage)))
        if survey.sources:
            survey.read()
            try:
                plan = survey.plan()
            except SourceError as error:
                problem = str(error)
    variables: dict[str, dict[str, Any]] = {}
    for _, contents in survey.files:
        for variable in contents.variables:
            data = variable.data
            blank = {"name": variable.name, "shape": list(data.shape), "dtype": _type(data.dtype), "files": 0}
            entry = variables.setdefault(variable.name, blank | {"sparse": data.nonzeros is not None, "varies": False})
            entry["files"] += 1
            entry["varies"] |= entry["shape"] != list(data.shape)
    unreadable = {item.name: item.reason for _, contents in survey.files for item in contents.skipped}
    return {
        "root": survey.root,
        "files": len(survey.files),
        "formats": dict(Counter(contents.format for _, contents in survey.files)),
        "source_bytes": sum(source.size for source, _ in survey.files),
        "variables": list(variables.values()),
        "skipped": unreadable | (plan.skipped if plan else {}),
        "damaged": survey.damaged,
        "notices": [*survey.notices, *(plan.notices if plan else [])],
        "problem": problem,
    } | (_planned(plan) if plan else {"rows": None, "fields": {}, "shards": None, "estimated_bytes": None})


def _planned(plan: Plan) -> dict[str, Any]:
    rows = plan.stop - plan.start
    fields = {
        field.name: {
            "from": field.origin,
            "shape": list(field.shape),
            "dtype": _type(field.dtype),
            "layout": field.layout,
            "estimated_bytes": int(rows * field.row_bytes * (0.1 if field.dtype == TEXT else field.share)),
        }
        for field in plan.fields
        if field.name not in PROVENANCE
    }
    total = sum(field["estimated_bytes"] for field in fields.values())  # type: ignore[misc]
    return {"rows": rows, "fields": fields, "shards": -(-rows // plan.shard_rows), "estimated_bytes": total}
