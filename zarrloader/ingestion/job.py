"""An ingest from start to finish."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from zarrloader.errors import DamagedSource, SourceError, StoreError, ZarrloaderError
from zarrloader.ingestion import publish
from zarrloader.ingestion.claim import Claim, claim
from zarrloader.ingestion.execute import Execution
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.pieces import PIECES
from zarrloader.ingestion.plan import Plan
from zarrloader.ingestion.pool import Pool
from zarrloader.ingestion.survey import Survey
from zarrloader.manifest.commit import commit_appended, commit_first
from zarrloader.manifest.versions import Versions
from zarrloader.sampling.keys import derive
from zarrloader.storage import Storage, open_storage
from zarrloader.store.catalogue import (
    ROOT,
    STAGING,
    Catalogue,
    Snapshot,
    data_id,
    document_key,
    read_catalogue,
    read_root,
)
from zarrloader.store.store import Store
from zarrloader.text import listing, notice, plural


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
    history = (*(base.catalogue.history if base else ()), Snapshot(plan.stop, data_id(execution.fields, arrays)))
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
