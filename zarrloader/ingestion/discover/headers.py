"""Reads the header of every listed source, which turns a ``Listing`` into an ``Inventory``.

There may be millions of files. So headers are read on threads or in processes where that is faster, and files with
equal headers share one ``Contents``.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from xxhash import xxh3_128_intdigest

from zarrloader.errors import ChangedSource, DamagedSource
from zarrloader.ingestion.discover.changes import is_replaced
from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.discover.kinds import FileKind, kind_of
from zarrloader.ingestion.discover.listing import Listing
from zarrloader.ingestion.discover.media import endings_read_whole
from zarrloader.ingestion.request import IngestRequest
from zarrloader.progress import progress
from zarrloader.sources.archives.unwrap import unwrapped
from zarrloader.sources.attributes import Attributes
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents, Variable
from zarrloader.sources.raw import parse_raw
from zarrloader.sources.registry import HeaderOptions, read_contents
from zarrloader.sources.small_files import is_a_plain_file, read_same_range
from zarrloader.storage import Storage
from zarrloader.storage.parallel import stop_if_abandoned
from zarrloader.tables import formats
from zarrloader.tables.table import TableOptions
from zarrloader.writing.budget import WriteBudget
from zarrloader.writing.executors import Executors, OnProgress
from zarrloader.writing.stream import Workload

#: Starting worker processes costs about as much as this many HDF5 headers.
MANY_FILES = 2000
#: The memory that an ingest needs for each file, and for each description of an array that files do not share.
FILE_BYTES, ARRAY_BYTES = 900, 1000
#: Several tasks for each worker even out their finishing times, and short ones keep the progress bar moving.
_TASKS_A_WORKER, _MOST_FILES_A_TASK = 4, 250
#: The time to send one file to a worker process and its header back, and an allowance for chance delays.
_SENDING_SECONDS, _PAUSE_SECONDS = 60e-6, 0.1
#: The most distinct headers that are kept for sharing.
_MOST_REMEMBERED = 1 << 15
#: The memory for parsing one page of a text table. The budget multiplies it to allow for several copies.
_TABLE_BYTES = 12 << 20


def _many_local_files(storage: Storage, count: int) -> bool:
    """Whether the Python work for each file adds up to more than worker processes take to start."""
    return not storage.remote and count >= MANY_FILES


def read_headers(found: Listing, request: IngestRequest, executors: Executors, quick_survey: bool = False) -> Inventory:
    """Read all the headers. A damaged source is listed in ``Inventory.damaged`` if the request says to skip those.

    With ``quick_survey``, a table's column types may be taken from its first rows alone. A later value that does not
    fit then raises ``NeedsFullSurvey`` when it is read.
    """
    sources, settings = found.sources, request.settings
    if not sources:
        return Inventory(found.root, (), notices=found.notices)
    storage = sources[0].storage
    workload = Workload(header_bytes=FILE_BYTES * len(sources))
    process_count = WriteBudget(settings.memory, settings.workers, workload, processes=True).workers
    processes = _many_local_files(storage, len(sources)) and process_count > 1
    workers = process_count if processes else storage.threads
    # A table's header takes a pass over the file, which mostly runs without the GIL.
    if not processes and kind_of(sources[0], ()) is FileKind.TABLE:
        workers = WriteBudget(settings.memory, settings.workers, Workload(storage.remote, _TABLE_BYTES), False).workers

    size = max(1, min(_MOST_FILES_A_TASK, len(sources) // (_TASKS_A_WORKER * workers)))
    layout = parse_raw(request.recipe.raw) if request.recipe.raw else None
    # When damaged files are skipped, they are checked thoroughly now. Each one found later would cost a new plan.
    thorough = request.skip_damaged and bool(request.sources) and "bytes" not in request.recipe.dtypes.values()
    recipe = request.recipe
    with_dtype = frozenset(recipe.fields.get(name, name) for name in recipe.dtypes)
    for_tables = TableOptions(
        recipe.encoding,
        quick_survey,
        recipe.header,
        recipe.footer,
        recipe.missing,
        with_dtype,
        recipe.na_is_missing,
        recipe.refuses_subtotals,
    )
    of_tables = partial(formats.read_header, for_tables)
    read_whole = endings_read_whole(sources, request.recipe)
    share, options = _HeaderCache(), HeaderOptions(layout, of_tables, read_whole, thorough)
    tasks = [_HeaderTask(batch, options, request.skip_damaged, share) for batch in _batches(sources, size)]
    are_alike = not sources[0].layers and 2 * len({source.size for source in sources}) <= len(sources)
    with progress("Reading headers", len(tasks)) as show:
        batches = _while_quick(tasks, show) if processes and executors.on_this_machine and are_alike else []
        if rest := tasks[len(batches) :]:
            batches += executors.executor_for(workers, processes).run(rest, lambda done: show(len(batches) + done))

    files, damaged, attributes = [], {}, {}
    for source, result in zip(sources, (result for batch in batches for result in batch)):
        if isinstance(result, DamagedSource):
            damaged[result.url] = result.cause
        else:
            files.append(SourceFile(result.unwrapped or source, share(result.contents)))
            if result.attributes:
                attributes[files[-1].source.url] = share.attributes(result.attributes)
    return Inventory(found.root, tuple(files), damaged, found.notices, found.anchors, found.already_stored, attributes)


def _while_quick(tasks: Sequence[_HeaderTask], show: OnProgress) -> list[list[_HeaderResult | DamagedSource]]:
    """Run the first tasks in this process, for as long as a file takes less time than sending it to a worker would."""
    batches, files, start = [], 0, time.perf_counter()
    for task in tasks:
        if time.perf_counter() - start > files * _SENDING_SECONDS + _PAUSE_SECONDS:
            break
        batches.append(task())
        show(len(batches))
        files += len(task.sources)
    return batches


def _batches(sources: Sequence[Source], size: int) -> Iterator[list[Source]]:
    """Divide the sources among tasks. A compressed tar stays in one, since each task would decode it from the start."""
    batch: list[Source] = []
    for source in sources:
        if len(batch) >= size and not (source.in_one_stream and source.key == batch[-1].key):
            yield batch
            batch = []
        batch.append(source)
    yield batch


class _HeaderResult(NamedTuple):
    contents: Contents
    #: The source with its archive or compression located. None if that equals the listed source, to save sending it.
    unwrapped: Source | None
    attributes: Mapping[str, Attributes] | None = None


@dataclass(frozen=True)
class _HeaderTask:
    """Reads the headers of some sources, perhaps in another process."""

    sources: Sequence[Source]
    options: HeaderOptions
    skip_damaged: bool
    share: _HeaderCache

    def __call__(self) -> list[_HeaderResult | DamagedSource]:
        results: list[_HeaderResult | DamagedSource] = []
        # If some extensions are read as whole files, equal first bytes no longer mean equal contents.
        known = {} if self.options.read_whole else self.share.recognised(self.sources)
        for source in self.sources:
            if contents := known.get(source.name):
                results.append(_HeaderResult(contents, None))
                continue
            stop_if_abandoned()
            try:
                ready = unwrapped(source)
                contents = read_contents(ready, self.options)
                attributes = self.share.attributes(contents.attributes) if contents.attributes else None
                contents = self.share(replace(contents, attributes={}) if attributes else contents)
                self.share.remember(ready, contents)
                results.append(_HeaderResult(contents, None if ready is source else ready, attributes))
            except DamagedSource as error:
                fault = ChangedSource(source.url) if not source.refusal and is_replaced(source) else error
                if not self.skip_damaged:
                    raise fault from error.__cause__
                results.append(fault.with_traceback(None))
        return results


class _HeaderCache:
    """Saves memory and time by letting files share what their headers have in common.

    Calling it returns one shared copy of equal contents, or at least of equal feature names, such as 33,000 genes.
    """

    def __init__(self) -> None:
        self._features: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._contents: dict[int, Contents] = {}
        self._shared: set[int] = set()
        #: Contents by the size of their file, and then by the bytes of their header.
        self._by_header: dict[int, dict[bytes, Contents]] = {}
        #: The length of the latest such header. Nearly always, all headers have the same length.
        self._header_bytes = 0
        self._parts_of_attributes: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _HeaderCache, ()  # a task in another process starts with an empty cache

    def recognised(self, sources: Sequence[Source]) -> dict[str, Contents | None]:
        """Return, by name, the contents of the files that have the size and header of an earlier file.

        These need no parsing.
        """
        alike = [source for source in sources if source.size in self._by_header and is_a_plain_file(source)]
        if not alike:
            return {}
        heads, were_read = read_same_range(alike, 0, self._header_bytes)
        found = compress(zip(alike, heads.view(f"V{self._header_bytes}")[:, 0].tolist()), were_read.tolist())
        return {source.name: self._by_header[source.size].get(head) for source, head in found}

    def remember(self, source: Source, shared: Contents) -> None:
        if shared.header and id(shared) in self._shared and is_a_plain_file(source):
            self._header_bytes = len(shared.header)
            self._by_header.setdefault(source.size, {})[shared.header] = shared

    def attributes(self, by_path: Mapping[str, Attributes]) -> Mapping[str, Attributes]:
        """Return the same attributes, made of the objects that earlier files have wherever those are equal."""
        known = self._parts_of_attributes
        pairs = []
        for path, entries in by_path.items():
            if entries not in known:
                shared = tuple(known.setdefault(entry, entry) for entry in entries)
                known[shared] = shared
            pairs.append((known.setdefault(path, path), known[entries]))
        return dict(pairs)

    def __call__(self, contents: Contents) -> Contents:
        if id(contents) in self._shared or contents.table:
            return contents
        if any(variable.features for variable in contents.variables):
            return replace(contents, variables=list(map(self._with_shared_features, contents.variables)))
        digest = xxh3_128_intdigest(contents.header or pickle.dumps(contents))
        if len(self._contents) >= _MOST_REMEMBERED:
            return self._contents.get(digest, contents)
        shared = self._contents.setdefault(digest, contents)
        self._shared.add(id(shared))
        return shared

    def _with_shared_features(self, variable: Variable) -> Variable:
        if not variable.features:
            return variable
        return replace(variable, features=self._features.setdefault(variable.features, variable.features))
