"""An ingest from start to finish."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Sequence

from zarrloader.errors import DamagedSource, SourceError, ZarrloaderWarning
from zarrloader.ingestion.discover.changes import blaming_changes, require_unchanged
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.discover.parts import without_parts
from zarrloader.ingestion.new_sources import narrow_to_new
from zarrloader.ingestion.prepare import Prepared, prepare, skip_or_raise
from zarrloader.ingestion.record import record_sources
from zarrloader.ingestion.repositories.joining import open_repositories, plan_joining
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored_labels import require_stored_labels
from zarrloader.manifest.audit import leaking_groups
from zarrloader.manifest.committed import CommittedManifest
from zarrloader.manifest.model import Rule
from zarrloader.manifest.versions import DEFAULT
from zarrloader.sources.tables.table import Unsettled
from zarrloader.storage import Storage, open_storage
from zarrloader.store.catalogue import read_catalogue
from zarrloader.store.store import Store
from zarrloader.store.transaction import Transaction
from zarrloader.text import notice
from zarrloader.writing.commit import begun, commit_rows
from zarrloader.writing.executors import Executors
from zarrloader.writing.shards import write_shards

_MOST_SKIPPED_NAMED = 10


def run_ingest(request: IngestRequest) -> Storage:
    storage = open_storage(request.to, request.storage_options)
    found = list_sources(request)
    transaction = Transaction(storage, request.mode, _fingerprint(request, found))
    if transaction.already_committed:
        _finish_earlier_work(transaction)
        return storage
    with Executors(request.scheduler) as executors:
        if stores := open_repositories(found, request):
            _ingest_repositories(stores, found, request, transaction, executors)
        else:
            _ingest_files(found, request, transaction, executors)
    return storage


def _ingest_files(given: Listing, request: IngestRequest, transaction: Transaction, executors: Executors) -> None:
    base, found, has_table = transaction.base, given, request.recipe.labels is not None
    if base is not None:
        found, request = narrow_to_new(given, request, base)

    def survey(hasty: bool) -> Inventory:
        return without_parts(read_headers(found, request, executors, hasty), request, base)

    inventory = survey(hasty=True)
    if base is not None and all(file.source.url in inventory.held for file in inventory.files):
        if has_table:
            require_stored_labels(given, request, base)
        _append_nothing(inventory.notices, transaction)
    else:
        said: set[str] = set()
        try:
            prepared = prepare(inventory, request, base)
        except SourceError:  # perhaps only for a type that the first rows gave
            if inventory.is_settled:
                raise
            prepared = prepare(survey(hasty=False), request, base)
        _announce(prepared, said)
        with begun(transaction):
            try:
                inventory = _write(prepared, request, transaction, executors)
            except Unsettled:
                notice("A column's later rows do not fit the type of its first ones, so all rows are surveyed first.")
                prepared = prepare(survey(hasty=False), request, base)
                _announce(prepared, said)
                transaction.start_over()
                inventory = _write(prepared, request, transaction, executors)
    for url, cause in inventory.damaged.items():
        notice(f"Skipped {url}: {cause}.")


def _ingest_repositories(
    stores: list[Store], found: Listing, request: IngestRequest, transaction: Transaction, executors: Executors
) -> None:
    joining = plan_joining(stores, request, transaction.base)
    if joining is None:
        return _append_nothing(found.notices, transaction)
    for line in (*found.notices, *joining.notices):
        notice(line)
    with begun(transaction):
        written = write_shards(transaction, joining.geometry, joining.stream, executors)
        commit_rows(transaction, written, joining.provenance.document, joining.splits.rules, joining.added)
    joined = Store(transaction.storage, read_catalogue(transaction.storage))
    for leak in leaking_groups(CommittedManifest.resolve(joined, DEFAULT)):
        warnings.warn(leak, ZarrloaderWarning, stacklevel=4)


def _append_nothing(notices: Sequence[str], transaction: Transaction) -> None:
    for line in (*notices, "There is nothing new to append."):
        notice(line)
    _finish_earlier_work(transaction)


def _fingerprint(request: IngestRequest, found: Listing) -> str:
    """Equal when the same command is run again on the same files, on whatever workers."""
    settings = request.settings
    command = {
        "recipe": request.recipe.to_record(),
        "mode": request.mode.name,
        "skip_damaged": request.skip_damaged,
        "storing": [settings.codec, settings.layout, settings.shuffle, settings.seed],
    }
    digest = hashlib.sha256(json.dumps(command).encode())
    for source in found.sources:
        digest.update(json.dumps([source.url, source.size, source.stamp]).encode())
    return digest.hexdigest()


def _finish_earlier_work(transaction: Transaction) -> None:
    """An ingest may have been killed between its commit and its end."""
    with begun(transaction):
        pass  # entering and leaving it do the rest


def _announce(prepared: Prepared, said: set[str]) -> None:
    skipped = [f"Skipped {name}: {reason}." for name, reason in prepared.plan.skipped.items()]
    unnamed = len(skipped) - _MOST_SKIPPED_NAMED
    if unnamed > 2:  # or the line about them saves nothing
        skipped[_MOST_SKIPPED_NAMED:] = [f"Skipped {unnamed:,} more variables; `zarrloader inspect` lists them."]
    for line in (*prepared.inventory.notices, *prepared.notices, *skipped):
        if line not in said:
            said.add(line)
            notice(line)


def _write(prepared: Prepared, request: IngestRequest, transaction: Transaction, executors: Executors) -> Inventory:
    """Write and commit. Return the inventory without the sources that turned out to be damaged."""
    while True:
        try:
            with blaming_changes(prepared.inventory):
                written = write_shards(transaction, prepared.geometry, prepared.stream, executors)
            require_unchanged(prepared.inventory)
            break
        except DamagedSource as error:
            prepared = prepare(skip_or_raise(prepared.inventory, error, request), request, transaction.base)
    record = record_sources(prepared.plan, prepared.inventory, transaction.base)
    split_field = prepared.plan.split_field if transaction.base is None else None
    declared = [Rule(by=split_field, declared=True)] if split_field else []
    commit_rows(transaction, written, {**record.encode(), **prepared.plan.remembered}, lambda versions: declared)
    return prepared.inventory
