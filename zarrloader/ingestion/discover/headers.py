"""Read every source's header, side by side where that pays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from zarrloader.errors import DamagedSource
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.request import IngestRequest
from zarrloader.progress import progress
from zarrloader.sources.file import Source
from zarrloader.sources.packing.unwrap import unwrapped
from zarrloader.sources.protocol import Contents
from zarrloader.sources.raw import RawLayout, parse_raw
from zarrloader.sources.registry import read_contents
from zarrloader.storage import Storage
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.writing.budget import Budget
from zarrloader.writing.executors import Executors
from zarrloader.writing.stream import Workload

#: Starting worker processes costs about as much as this many HDF5 headers.
MANY_FILES = 2000
#: Several tasks for each worker even out their finishing times, and short ones keep the progress bar moving.
_TASKS_A_WORKER, _MOST_FILES_A_TASK = 4, 250


def many_local_files(storage: Storage, count: int) -> bool:
    """Whether the Python work for each file adds up to more than worker processes take to start."""
    return not storage.remote and count >= MANY_FILES


def read_headers(found: Listing, request: IngestRequest, executors: Executors) -> Inventory:
    sources, settings = found.sources, request.settings
    if not sources:
        return Inventory(found.root, (), notices=found.notices)
    storage = sources[0].storage
    process_count = Budget(settings.memory, settings.workers, Workload(), processes=True).workers
    processes = many_local_files(storage, len(sources)) and process_count > 1
    workers = process_count if processes else storage.threads

    size = max(1, min(_MOST_FILES_A_TASK, len(sources) // (_TASKS_A_WORKER * workers)))
    layout = parse_raw(request.recipe.raw) if request.recipe.raw else None
    tasks = [_HeaderTask(batch, layout, request.skip_damaged) for batch in _batches(sources, size)]
    with progress("Reading headers", len(tasks)) as show:
        batches = executors.lend(workers, processes).run(tasks, show)

    files, damaged, share = [], {}, _FeatureSharer()
    for source, result in zip(sources, (result for batch in batches for result in batch)):
        if isinstance(result, DamagedSource):
            damaged[result.url] = result.cause
        else:
            files.append(SourceFile(result.unwrapped or source, share(result.contents)))
    return Inventory(found.root, tuple(files), damaged, found.notices, found.anchors, found.held)


def _batches(sources: Sequence[Source], size: int) -> Iterator[list[Source]]:
    """A compressed tar is not divided, because each of its tasks would decode it from the start."""
    batch: list[Source] = []
    for source in sources:
        if len(batch) >= size and not (source.in_one_stream and source.key == batch[-1].key):
            yield batch
            batch = []
        batch.append(source)
    yield batch


class _Header(NamedTuple):
    contents: Contents
    #: Set only where it differs from the listed source, which saves sending that back.
    unwrapped: Source | None


@dataclass(frozen=True)
class _HeaderTask:
    sources: Sequence[Source]
    layout: RawLayout | None
    skip_damaged: bool

    def __call__(self) -> list[_Header | DamagedSource]:
        results: list[_Header | DamagedSource] = []
        share = _FeatureSharer()
        for source in self.sources:
            stop_if_abandoned()
            try:
                ready = unwrapped(source)
                contents = share(read_contents(ready, self.layout))
                results.append(_Header(contents, None if ready is source else ready))
            except DamagedSource as error:
                if not self.skip_damaged:
                    raise
                results.append(error.with_traceback(None))
        return results


class _FeatureSharer:
    """Lets files share one copy of equal feature names, such as 33,000 genes."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], tuple[str, ...]] = {}

    def __call__(self, contents: Contents) -> Contents:
        if not any(variable.features for variable in contents.variables):
            return contents
        variables = [
            replace(variable, features=self._known.setdefault(variable.features, variable.features))
            if variable.features
            else variable
            for variable in contents.variables
        ]
        return replace(contents, variables=variables)
