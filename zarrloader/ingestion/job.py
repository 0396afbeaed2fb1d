"""An ingest from start to finish."""

from __future__ import annotations

import hashlib
import json

from zarrloader.errors import DamagedSource
from zarrloader.ingestion.discover.changes import blaming_changes, require_unchanged
from zarrloader.ingestion.discover.headers import read_headers
from zarrloader.ingestion.discover.inventory import Inventory
from zarrloader.ingestion.discover.listing import Listing, list_sources
from zarrloader.ingestion.discover.parts import without_parts
from zarrloader.ingestion.new_sources import narrow_to_new
from zarrloader.ingestion.prepare import Prepared, prepare, skip_or_raise
from zarrloader.ingestion.record import record_sources
from zarrloader.ingestion.request import IngestRequest
from zarrloader.ingestion.stored_labels import require_stored_labels
from zarrloader.manifest.appending import settle
from zarrloader.storage import Storage, open_storage
from zarrloader.store.transaction import Mode, Transaction
from zarrloader.text import notice
from zarrloader.writing.commit import commit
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

    base, given, has_table = transaction.base, found, request.recipe.labels is not None
    if base is not None:
        found, request = narrow_to_new(found, request, base)
    with Executors(request.scheduler) as executors:
        inventory = without_parts(read_headers(found, request, executors), request, base)
        if base is not None and all(file.source.url in inventory.held for file in inventory.files):
            if has_table:
                require_stored_labels(given, request, base)
            for line in (*inventory.notices, "There is nothing new to append."):
                notice(line)
            _finish_earlier_work(transaction)
        else:
            prepared = prepare(inventory, request, base)
            _announce(prepared)
            with transaction:
                if base is not None:
                    settle(storage)  # now, so that editors need not wait for this append to find the lease free
                inventory = _write(prepared, request, transaction, executors)
    for url, cause in inventory.damaged.items():
        notice(f"Skipped {url}: {cause}.")
    return storage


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
    with transaction:
        if transaction.mode is Mode.APPEND:
            settle(transaction.storage)


def _announce(prepared: Prepared) -> None:
    skipped = [f"Skipped {name}: {reason}." for name, reason in prepared.plan.skipped.items()]
    unnamed = len(skipped) - _MOST_SKIPPED_NAMED
    if unnamed > 2:  # or the line about them saves nothing
        skipped[_MOST_SKIPPED_NAMED:] = [f"Skipped {unnamed:,} more variables; `zarrloader inspect` lists them."]
    for line in (*prepared.inventory.notices, *prepared.notices, *skipped):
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
    commit(transaction, written, {**record.encode(), **prepared.plan.remembered}, prepared.plan.split_field)
    return prepared.inventory
