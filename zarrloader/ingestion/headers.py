"""Read every source's header, side by side where that pays."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zarrloader.arrays import spans
from zarrloader.errors import DamagedSource
from zarrloader.ingestion.budget import Budget
from zarrloader.ingestion.plan import Files
from zarrloader.ingestion.pool import Pool
from zarrloader.progress import progress
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents
from zarrloader.sources.registry import read_contents

#: Starting worker processes costs about as much as this many HDF5 headers.
MANY_FILES = 2000


@dataclass(frozen=True)
class _HeaderTask:
    sources: list[Source]
    skip: bool

    def __call__(self) -> list[Contents | DamagedSource]:
        results: list[Contents | DamagedSource] = []
        names: dict[Any, Any] = {}
        for source in self.sources:
            try:
                results.append(_interned(read_contents(source), names))
            except DamagedSource as error:
                if not self.skip:
                    raise
                results.append(error.with_traceback(None))
        return results


def _interned(contents: Contents, known: dict[Any, Any]) -> Contents:
    """Let files share one copy of equal feature names."""
    contents.variables = [
        replace(v, features=known.setdefault(v.features, v.features)) if v.features else v for v in contents.variables
    ]
    return contents


def read_headers(sources: list[Source], skip: bool, budget: Budget, pool: Pool) -> tuple[Files, dict[str, str]]:
    """The readable sources with their contents, and the cause for each of the others by URL."""
    remote = sources[0].storage.remote
    processes = not remote and len(sources) >= MANY_FILES and budget.workers(True) > 1
    workers = 32 if remote else budget.workers(True) if processes else 1
    size = max(1, min(250, len(sources) // (4 * workers)))
    tasks = [_HeaderTask(sources[a:b], skip) for a, b in spans(0, len(sources), size)]
    with progress("Reading headers", len(tasks)) as show:
        results = [result for batch in pool.run(tasks, workers, processes, show) for result in batch]
    names: dict[Any, Any] = {}
    files = [(s, _interned(r, names)) for s, r in zip(sources, results) if isinstance(r, Contents)]
    return files, {result.url: result.cause for result in results if isinstance(result, DamagedSource)}
