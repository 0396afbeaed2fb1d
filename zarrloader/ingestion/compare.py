"""Compare stored rows with the files that they came from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from zarrloader.arrays import Array, spans
from zarrloader.errors import SourceError
from zarrloader.ingestion.bridge import row_hashes
from zarrloader.ingestion.budget import Budget
from zarrloader.ingestion.discover import absolute, parent_storage
from zarrloader.ingestion.headers import read_headers
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.planning import make_plan
from zarrloader.ingestion.pool import Pool
from zarrloader.progress import progress
from zarrloader.sources.file import Source
from zarrloader.store.schema import PROVENANCE, SOURCE_FILE, SOURCE_ROW
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


def with_recipe(options: Options, recipe: dict[str, Any]) -> Options:
    """Fill in what was left out from how earlier files were read."""
    return replace(
        options,
        fields=options.fields or recipe["fields"],
        axes=options.axes or recipe["axes"],
        dtypes=recipe["dtypes"] | options.dtypes,
        path_fields=tuple(recipe["path_fields"]) if options.path_fields is None else options.path_fields,
        labels=options.labels or recipe["labels"],
    )


def _stored_hashes(store: Store, names: list[str], rows: Array) -> dict[str, Array]:
    hashes = {}
    for field in store.pick(names):
        parts = []
        for low, high in spans(0, len(rows), store.slab_rows(field)):
            values: Any = store.take(field, rows[low:high])
            parts.append(row_hashes(store.decode(field, values.to_dense()) if field.kind == "category" else values))
        hashes[field.name] = np.concatenate([np.zeros(0, np.uint64), *parts])
    return hashes


def differences(store: Store, sources: dict[int, Source], options: Options) -> Iterator[tuple[int, str]]:
    """For each source, by its ``source_file`` code, that does not give the stored rows: how it differs."""
    document = store.sources()
    codes = store.arrays[SOURCE_FILE].slice()
    for number, recipe in enumerate(document["recipes"]):
        chosen = {code: source for code, source in sources.items() if document["sources"][code]["recipe"] == number}
        if chosen:
            settings = with_recipe(Options((), append=True, storage_options=options.storage_options), recipe)
            yield from _compare(store, chosen, settings, codes)


def _compare(store: Store, sources: dict[int, Source], options: Options, codes: Array) -> Iterator[tuple[int, str]]:
    code_of = {source.url: code for code, source in sources.items()}
    with closing(Pool(None)) as pool:
        files, damaged = read_headers(list(sources.values()), True, Budget(options.memory, None), pool)
    yield from ((code_of[url], cause) for url, cause in damaged.items())
    expected = np.bincount(codes, minlength=max(sources) + 1)
    try:
        plan = make_plan(files, [source.url for source, _ in files], options, store) if files else None
    except SourceError as error:
        if len(files) > 1:  # halve until the files at fault stand alone
            readable = [(code_of[source.url], source) for source, _ in files]
            for half in (readable[: len(files) // 2], readable[len(files) // 2 :]):
                yield from _compare(store, dict(half), options, codes)
        elif expected[code_of[files[0][0].url]]:
            yield code_of[files[0][0].url], str(error).rstrip(".")
        return
    if plan is None:
        return
    fields = [field for field in plan.fields if field.name not in PROVENANCE]
    rows = np.flatnonzero(np.isin(codes, list(sources)))
    stored = _stored_hashes(store, [field.name for field in fields], rows)
    order = np.lexsort((store.arrays[SOURCE_ROW].slice()[rows], codes[rows]))
    firsts = np.searchsorted(codes[rows][order], np.arange(len(expected)))
    counts: dict[str, int] = {source.url: 0 for source, _ in files}
    for segment in plan.segments:
        counts[segment.source.url] += segment.rows
    for url, count in counts.items():
        if count != expected[code_of[url]]:
            yield (code_of[url], f"it has {plural(count, 'row')}, and the store has {expected[code_of[url]]:,} from it")
    with progress("Comparing", len(plan.segments)) as show:
        for number, segment in enumerate(plan.segments):
            show(number)
            code, (start, stop) = code_of[segment.source.url], plan.offsets[number : number + 2].tolist()
            if counts[segment.source.url] != expected[code]:
                continue
            at = segment.first
            try:
                for slab in plan.feed(start, stop, options.memory // 2, fields=fields).slabs(start, stop, plan.stop):
                    places = order[firsts[code] + at :][: len(slab[fields[0].name])]
                    unequal = {name: row_hashes(values) != stored[name][places] for name, values in slab.items()}
                    if names := [name for name, mask in unequal.items() if mask.any()]:
                        first = int(np.argmax(unequal[names[0]]))
                        yield (
                            code,
                            f"its row {at + first} differs from stored row {rows[places[first]]} in {listing(names)}",
                        )
                        break
                    at += len(places)
            except SourceError as error:
                yield code, getattr(error, "cause", str(error).rstrip("."))


def verify_sources(store: Store, storage_options: Any) -> list[str]:
    document, problems, sources = store.sources(), [], {}
    folders: dict[str, Any] = {}
    for code, item in enumerate(document["sources"]):
        url = absolute(item["path"], document["root"])
        folder, _, key = url.rpartition("/")
        if folder not in folders:
            storage = parent_storage(url, storage_options)[0]
            folders[folder] = storage, storage.list() if storage.remote else None
        storage, listed = folders[folder]
        if entry := (storage.stat(key) if listed is None else listed.get(key)):
            sources[code] = Source(storage, key, item["path"], entry.size, entry.stamp)
        else:
            problems.append(f"The source {url} is missing.")
    found = dict(differences(store, sources, Options((), storage_options=storage_options)))
    return problems + [f"The source {sources[code].url} does not match: {found[code]}." for code in sorted(found)]
