"""Runs an ingest from start to finish. ``api.ingest`` calls ``run_ingest``.

The steps are: list the sources, return early if the same ingest has been done already, plan and audit, write the
shards, and commit. If the values turn out to contradict the plan, the plan is corrected and the writing starts again.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from zarrloader.errors import AlreadyExists, DamagedSource, Outdated, ReadAgain, ZarrloaderWarning
from zarrloader.ingestion.adding.addition import Addition
from zarrloader.ingestion.adding.changed_options import require_options_to_hold
from zarrloader.ingestion.adding.planning import AdditionPlanner
from zarrloader.ingestion.audit.stopping import audited_addition
from zarrloader.ingestion.discover.changes import blaming_changes, require_unchanged
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.repeated_ingest import find_difference
from zarrloader.ingestion.repositories.joining import open_repositories, plan_joining
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored.existing import guard_overwrite, mode_here
from zarrloader.ingestion.stored.retyping import with_types_of
from zarrloader.ingestion.stored_labels import require_stored_labels
from zarrloader.ingestion.tables.commands import with_commands
from zarrloader.machine import fewer_collections
from zarrloader.manifest.audit import leaking_groups
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import Rule
from zarrloader.manifest.versions import DEFAULT
from zarrloader.storage import Storage, open_storage
from zarrloader.store.after_commit import after_commit
from zarrloader.store.catalogue import read_catalogue, read_root
from zarrloader.store.lease import LeaseTaken, clear_ended_leases
from zarrloader.store.staging import is_being_written
from zarrloader.store.store import Store
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.tables.table import NeedsFullSurvey, UnclearTable
from zarrloader.text import notice
from zarrloader.writing.commit import begin_write, commit_rows
from zarrloader.writing.executors import Executors
from zarrloader.writing.geometry import choose_geometry
from zarrloader.writing.shards import write_shards

_MOST_SKIPPED_NAMED = 10


def run_ingest(request: IngestRequest) -> Store:
    """Ingest the request's sources, and return the committed store."""
    storage, was_overtaken = open_storage(request.to, request.storage_options), False
    storage.require_writable()
    with Executors(request.scheduler) as executors, fewer_collections():
        while True:
            # Another writer may commit first. The ingest then starts again, and decides what is still left to do.
            try:
                return _ingest(request, storage, executors, was_overtaken)
            except (Outdated, AlreadyExists):
                was_overtaken = True
            except UnclearTable as error:
                raise with_commands(error, request) from None


def _ingest(asked: IngestRequest, storage: Storage, executors: Executors, was_overtaken: bool) -> Store:
    """Make one attempt. ``was_overtaken`` says that another writer committed during an earlier attempt."""
    request = replace(asked, mode=mode_here(storage, asked.mode))
    found = list_sources(request)
    purpose = _fingerprint(request, found)
    command = f"{request.mode.name} {purpose}"
    may_be_done = asked.mode is Mode.CREATE or (asked.mode is Mode.OVERWRITE and was_overtaken)
    if may_be_done and read_root(storage) is not None:
        store = Store(storage, read_catalogue(storage))
        difference = find_difference(found, request, store, executors)
        if difference is None:
            notice(f"{storage.url} has these sources already, so nothing is written.")
            if is_being_written(storage):
                earlier = Transaction(storage, Mode.OVERWRITE, command, purpose)
                if earlier.already_committed:
                    _finish_earlier_work(earlier)
                else:
                    clear_ended_leases(storage)
            return store
        if asked.mode is Mode.CREATE:
            raise difference.refusal(request)

    transaction = Transaction(storage, request.mode, command, purpose=purpose)
    if transaction.already_committed:
        _finish_earlier_work(transaction)
        return Store(storage, read_catalogue(storage))
    if transaction.replaces:
        guard_overwrite(storage, request.force)
    if stores := open_repositories(found, request):
        _ingest_repositories(stores, found, request, transaction, executors)
    else:
        _ingest_files(found, request, transaction, executors)
    return transaction.committed or Store(storage, read_catalogue(storage))


def _ingest_files(given: Listing, request: IngestRequest, transaction: Transaction, executors: Executors) -> None:
    planning, said = AdditionPlanner(given, request, transaction.base, executors), set[str]()
    if planning.narrowed:
        require_options_to_hold(request, planning.narrowed)
    addition, passed_over = audited_addition(planning, request)
    _say_once([*passed_over, *_notices(planning, addition)], said)
    if addition and addition.stream.rows:
        with begin_write(transaction):
            while addition and addition.stream.rows and not _write(addition, planning, transaction, executors):
                addition = planning.addition()
                _say_once(_notices(planning, addition), said)
    else:
        if request.recipe.labels and transaction.base:
            require_stored_labels(given, planning.request, transaction.base)
        _append_nothing(transaction)
    for url, cause in planning.inventory.damaged.items():
        notice(f"Skipped {url}: {cause}.")


def _write(addition: Addition, planning: AdditionPlanner, transaction: Transaction, executors: Executors) -> bool:
    """Write and commit the new rows. Return False if the files need another plan, which ``planning`` then gives."""
    prepared, geometry, base = addition.prepared, addition.prepared.geometry, transaction.base
    try:
        if base is not None:
            retyped = with_types_of(addition.specs, base, transaction, executors)
            geometry = choose_geometry(addition.specs, addition.stream, geometry.settings, retyped)
        with blaming_changes(prepared.inventory):
            geometry = replace(geometry, hasher=addition.record.hasher)
            written = write_shards(transaction, geometry, addition.stream, executors)
        require_unchanged(prepared.inventory)
    except DamagedSource as error:
        planning.skip(error)
        return False
    except ReadAgain as finding:
        planning.amend(finding)
        notice(f"{finding} The ingest starts again.")
        transaction.start_over()
        return False
    except NeedsFullSurvey:
        if planning.inventory.is_fully_surveyed:
            raise
        notice("A column's later rows do not fit the type of its first ones, so all rows are surveyed first.")
        planning.survey_all_rows()
        transaction.start_over()
        return False
    split_field = prepared.plan.split_field if base is None else None
    declared = [Rule(by=split_field, declared=True)] if split_field else []
    commit_rows(transaction, written, addition.document(written.first_rows), lambda versions: declared)
    return True


def _ingest_repositories(
    stores: list[Store], found: Listing, request: IngestRequest, transaction: Transaction, executors: Executors
) -> None:
    """Copy the rows and splits of sources that are repositories themselves."""
    joining = plan_joining(stores, request, transaction.base)
    _say_once([*found.notices, *(joining.notices if joining else ())], set())
    if joining is None:
        return _append_nothing(transaction)
    with begin_write(transaction):
        written = write_shards(transaction, joining.geometry, joining.stream, executors)
        erased = joining.erased_rows(transaction.target, written)
        copied = [store.catalogue for store, _ in joining.origins]
        commit_rows(transaction, written, joining.provenance.document, joining.splits.rules, copied, erased)
    assert transaction.committed is not None
    with after_commit("looking for groups that lie in two splits"):
        for leak in leaking_groups(CommittedManifest.resolve(transaction.committed, DEFAULT)):
            warnings.warn(leak, ZarrloaderWarning, stacklevel=5)


def _append_nothing(transaction: Transaction) -> None:
    notice("There is nothing new to append.")
    _finish_earlier_work(transaction)


def _fingerprint(request: IngestRequest, found: Listing) -> str:
    """Return a digest of the options and the files. The number of workers does not affect it."""
    digest = hashlib.sha256(json.dumps([request.options(), request.skip_damaged, request.force]).encode())
    for source in found.sources:
        digest.update(f"{source.url}\0{source.size}\0{source.stamp}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _finish_earlier_work(transaction: Transaction) -> None:
    """Clean up after an ingest that was killed between its commit and its end."""
    with suppress(LeaseTaken), begin_write(transaction):  # if another writer is at work, it cleans up itself
        pass  # entering and leaving a transaction does the cleaning


def _notices(planning: AdditionPlanner, addition: Addition | None) -> list[str]:
    if addition is None or not addition.stream.rows:
        return [*planning.inventory.notices, *(addition.notices if addition else ())]
    prepared = addition.prepared
    skipped = [f"Skipped {name}: {reason}." for name, reason in prepared.plan.skipped.items()]
    unnamed = len(skipped) - _MOST_SKIPPED_NAMED
    if unnamed > 2:  # for fewer, a summary would save no space
        skipped[_MOST_SKIPPED_NAMED:] = [f"Skipped {unnamed:,} more variables; `zarrloader inspect` lists them."]
    return [*prepared.inventory.notices, *prepared.notices, *addition.notices, *skipped]


def _say_once(lines: Iterable[str], said: set[str]) -> None:
    for line in lines:
        if line not in said:
            said.add(line)
            notice(line)
