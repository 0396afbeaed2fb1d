"""From the sources that were named to a plan for them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from zarrloader.errors import DamagedSource, SourceError
from zarrloader.ingestion.budget import Budget
from zarrloader.ingestion.compare import differences, with_recipe
from zarrloader.ingestion.discover import discover, relative, renamed
from zarrloader.ingestion.geometry import choose_geometry
from zarrloader.ingestion.headers import read_headers
from zarrloader.ingestion.options import Options
from zarrloader.ingestion.plan import Files, Plan
from zarrloader.ingestion.planning import make_plan
from zarrloader.ingestion.pool import Pool
from zarrloader.sources.file import Source
from zarrloader.storage import open_storage
from zarrloader.store.catalogue import encode_json
from zarrloader.store.store import Store
from zarrloader.text import listing, plural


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
