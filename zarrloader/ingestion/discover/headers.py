"""Read every source's header, side by side where that pays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from zarrloader.arrays import spans
from zarrloader.errors import DamagedSource
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.request import IngestRequest
from zarrloader.progress import progress
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents
from zarrloader.sources.registry import read_contents
from zarrloader.storage import Storage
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
    tasks = [_HeaderTask(sources[start:stop], request.skip_damaged) for start, stop in spans(0, len(sources), size)]
    with progress("Reading headers", len(tasks)) as show:
        batches = executors.lend(workers, processes).run(tasks, show)

    files, damaged, share = [], {}, _FeatureSharer()
    for source, result in zip(sources, (result for batch in batches for result in batch)):
        if isinstance(result, DamagedSource):
            damaged[result.url] = result.cause
        else:
            files.append(SourceFile(source, share(result)))
    return Inventory(found.root, tuple(files), damaged, found.notices, found.anchors, found.held)


@dataclass(frozen=True)
class _HeaderTask:
    sources: Sequence[Source]
    skip_damaged: bool

    def __call__(self) -> list[Contents | DamagedSource]:
        results: list[Contents | DamagedSource] = []
        share = _FeatureSharer()
        for source in self.sources:
            try:
                results.append(share(read_contents(source)))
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
