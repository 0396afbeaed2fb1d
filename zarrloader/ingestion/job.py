"""An ingest from start to finish."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from zarrloader.errors import DamagedSource, SourceError, StoreError, ZarrloaderError
from zarrloader.ingestion import publish
from zarrloader.ingestion.budget import Budget
from zarrloader.ingestion.claim import Claim, claim
from zarrloader.ingestion.compare import differences, with_recipe
from zarrloader.ingestion.discover import discover, relative, renamed
from zarrloader.ingestion.execute import PIECES, Execution
from zarrloader.ingestion.geometry import choose_geometry
from zarrloader.ingestion.headers import read_headers
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.plan import Files, Plan, make_plan
from zarrloader.ingestion.pool import Pool
from zarrloader.manifest.commit import commit_appended, commit_first
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.keys import derive
from zarrloader.sources.file import Source
from zarrloader.storage import Storage, open_storage
from zarrloader.store.catalogue import (
    ROOT,
    STAGING,
    Catalogue,
    Snapshot,
    data_id,
    document_key,
    encode_json,
    read_catalogue,
    read_root,
)
from zarrloader.store.store import Store
from zarrloader.text import listing, notice, plural


class Survey:
    """The sources of an ingest and their headers. Writes nothing."""

    def __init__(self, options: Options, pool: Pool) -> None:
        self.options, self.pool = options, pool
        self.root, self.sources, self.notices = discover(
            options.sources, options.storage_options, open_storage(options.to).url
        )
        self.base: Store | None = None
        self.files: Files = []
        self.damaged: dict[str, str] = {}

    def only_new(self, base: Store) -> None:
        """Narrow the sources to those that a store does not hold yet."""
        document = base.sources()
        self.base, self.options = base, with_recipe(self.options, document["recipes"][-1])
        known = {item["path"]: code for code, item in enumerate(document["sources"])}
        own = {source.url: source.name for source in self.sources}
        self.root, new, suspects = document["root"], [], {}
        for source in renamed(self.sources, self.root):
            # The same name under another root may be a moved copy, or a new file.
            code = known.get(source.name, known.get(own[source.url]))
            item = None if code is None else document["sources"][code]
            if code is None or item is None or (source.name not in known and item["size"] != source.size):
                new.append(source)
            elif (item["path"], item["size"], item["stamp"]) != (source.name, source.size, source.stamp):
                suspects[source.url] = code, replace(source, name=item["path"]), source
        moved = {code: source for code, source, _ in suspects.values()}
        changed = dict(differences(base, moved, self.options)) if moved else {}
        for code, compared, source in suspects.values():
            if source.name in known and code in changed:
                raise SourceError(
                    f"{source.url} has changed since it was ingested: {changed[code]}. An append takes new files "
                    "only. Give it a new name, or ingest everything again with --overwrite."
                )
            if code in changed or moved[code] is not compared:
                new.append(source)
        if held := len(self.sources) - len(new):
            self.notices.append(f"{plural(held, 'file')} already in the repository will not be added again.")
        self.sources = renamed(new, self.root)

    def read(self) -> None:
        budget = Budget(self.options.memory, self.options.workers)
        self.files, self.damaged = read_headers(self.sources, self.options.on_error == "skip", budget, self.pool)

    def drop(self, error: DamagedSource) -> None:
        """Leave out a source whose damage its header did not show, if that was asked for."""
        if self.options.on_error != "skip" or error.url in self.damaged:
            raise error
        self.damaged[error.url] = error.cause
        self.files = [file for file in self.files if file[0].url != error.url]

    def plan(self) -> Plan:
        while True:
            if not self.files:
                causes = listing((f"{url}: {cause}" for url, cause in self.damaged.items()), 3)
                raise SourceError(f"None of the sources can be read. {causes}.")
            guessing = self.options.path_fields is None
            paths = [
                source.name if guessing else source.url.rpartition("://")[2].lstrip("/") for source, _ in self.files
            ]
            try:
                plan = make_plan(self.files, paths, self.options, self.base)
                choose_geometry(plan, self.options, self.base)
                return plan
            except DamagedSource as error:
                self.drop(error)

    def document(self, plan: Plan) -> bytes:
        """The list of sources for the catalogue."""
        old: dict[str, Any] = (
            self.base.sources()
            if self.base
            else {"sources": [], "recipes": [], "skipped": [], "optional": plan.optional}
        )
        rows: Counter[str] = Counter()
        for segment in plan.segments:
            rows[segment.source.name] += segment.rows

        def entry(source: Source) -> dict[str, Any]:
            facts = {"size": source.size, "rows": rows[source.name], "stamp": source.stamp}
            return {"path": source.name, **facts, "recipe": len(old["recipes"])}

        skipped = {item["path"]: item["reason"] for item in old["skipped"] if item["path"] not in rows}
        skipped |= {relative(url, self.root): cause for url, cause in sorted(self.damaged.items())}
        return encode_json(
            {
                "root": self.root,
                "sources": [*old["sources"], *map(entry, plan.sources)],
                "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
                "recipes": [*old["recipes"], plan.recipe],
                "optional": old["optional"],
            }
        )


def _check_place(storage: Storage, options: Options) -> dict[str, Any] | None:
    """The root of the repository that is there, if the options allow for it."""
    root = read_root(storage)
    if root is None:
        if not storage.list(STAGING) and not storage.is_empty(STAGING):
            raise StoreError(
                f"{storage.url} exists and is not a zarrloader repository, so it is left alone, "
                "even with --overwrite. Choose a new or empty folder."
            )
        if options.append:
            read_catalogue(storage)
    elif not (options.append or options.overwrite):
        raise StoreError(
            f"{storage.url} already exists. Add new files with --append, replace it with --overwrite, "
            "or choose another --to."
        )
    return root


def run_ingest(options: Options) -> Storage:
    storage = open_storage(options.to, options.storage_options)
    with closing(Pool(options.scheduler)) as pool:
        survey = Survey(options, pool)
        chosen = replace(options, sources=(), to="", scheduler=None, workers=None, memory=0)
        command = derive(repr(chosen), repr([(s.url, s.size, s.stamp) for s in survey.sources]))
        if publish.is_moving(storage):
            notice("Finishing an overwrite that was interrupted.")
            held = claim(storage)
            try:
                publish.finish_move(storage)
            finally:
                held.release(finished=False)
        root = read_root(storage)
        plan = None
        if not publish.was_done(storage, command):
            root = _check_place(storage, options)
            if options.append:
                survey.only_new(Store(storage, read_catalogue(storage)))
            if survey.sources:
                survey.read()
                plan = survey.plan() if survey.files or not options.append else None
            _announce(survey, plan)
        existed = storage.remote or os.path.exists(storage.url)
        held = claim(storage)
        try:
            if read_root(storage) != root:
                raise StoreError(f"Another ingest has changed {storage.url} meanwhile. Run this one again.")
            if plan:
                _ingest(survey, plan, storage, held, command, replacing=root is not None and options.overwrite)
            if options.append:
                commit_appended(Store(storage, read_catalogue(storage)), Versions(storage))
            publish.clean_up(storage, held)
        except (SourceError, ValueError):
            with suppress(ZarrloaderError, OSError):
                if not storage.list(PIECES):  # nothing worth resuming
                    (publish.abandon if root is None else publish.clean_up)(storage, held)
                    if not existed:
                        os.rmdir(storage.url)
            raise
        finally:
            held.release(finished=False)
    for url, cause in survey.damaged.items():
        notice(f"Skipped {url}: {cause}.")
    return storage


def _announce(survey: Survey, plan: Plan | None) -> None:
    skipped = [f"Skipped {name}: {reason}." for name, reason in plan.skipped.items()] if plan else []
    if len(skipped) > 12:
        skipped[10:] = [f"Skipped {len(skipped) - 10:,} more variables; `zarrloader inspect` lists them."]
    for line in [*survey.notices, *(plan.notices if plan else ["There is nothing new to append."]), *skipped]:
        notice(line)


def _ingest(survey: Survey, plan: Plan, storage: Storage, held: Claim, command: str, replacing: bool) -> None:
    base, target = survey.base, storage.child(publish.STAGED) if replacing else storage
    while True:
        execution = Execution(plan, survey.options, storage, target, base, survey.pool)
        try:
            execution.run()
            break
        except DamagedSource as error:
            survey.drop(error)
            plan = survey.plan()
    sources = survey.document(plan)
    arrays = dict(sorted(execution.arrays.items()))
    history = (
        *(base.catalogue.history if base else ()),
        Snapshot(plan.stop, data_id(execution.fields, arrays)),
    )
    catalogue = Catalogue(execution.fields, arrays, plan.chunk_rows, plan.shard_rows, history, document_key(sources))

    held.confirm()
    publish.sweep(target, catalogue, keep_manifests=base is not None)
    root = publish.write_metadata(target, catalogue, sources)
    if base is None:
        commit_first(Store(target, catalogue), Versions(target), plan.declared)
    publish.mark_done(storage, command, catalogue)
    held.confirm()
    target.write(ROOT, root)
    if replacing:
        old = (f"{name} ({plural(len(numbers), 'version')})" for name, numbers in Versions(storage).list().items())
        notice(f"Replacing {storage.url}, which discards its manifests: {listing(old, 100)}.")
        publish.begin_move(storage)
        publish.finish_move(storage)
