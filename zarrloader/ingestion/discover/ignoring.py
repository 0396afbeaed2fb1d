"""Implements ``--ignore``: finds the files that a glob leaves out, and makes globs for the commands in messages."""

from __future__ import annotations

import glob
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from fsspec.utils import glob_translate

from zarrloader.ingestion.grouping import grouped
from zarrloader.ingestion.request import IngestRequest
from zarrloader.sources.file import Source
from zarrloader.text import printable


def _compiled(text: str) -> re.Pattern[str]:
    """Compile a glob. It matches whole levels anywhere in a path, so a folder's name matches
    everything in the folder.
    """
    text = re.sub(r"^(\.{0,2}/)+", "", text).rstrip("/")
    levels = (level if level == "**" else re.sub(r"\*+", "*", level) for level in text.split("/"))
    pattern = glob_translate("/".join(levels)).removesuffix(r"\Z")
    return re.compile(rf"(?:^|/)(?:{pattern}|{re.escape(text)})(?:/|\Z)")


def matching(text: str, files: Sequence[Source]) -> set[str]:
    """Return the URLs of the files that a glob matches. The files must be from one listing."""
    pattern = _compiled(text)
    found = {file.url for file in files if pattern.search(f"{file.key}/{file.inside}")}
    if found or not files or "/" not in text.strip("/") or pattern.search(files[0].storage.url):
        return found
    # The glob may begin above the source folder, as the paths that a shell completes do.
    return {file.url for file in files if pattern.search(file.url)}


def ignoring(files: Sequence[Source], kept: Iterable[Source], request: IngestRequest) -> IngestRequest:
    """Return the request with ``--ignore`` globs that match ``files``, and no ``kept`` file or label table."""
    globs = globs_for(files, [*(source.url for source in kept), *request.recipe.labels])
    return request.with_recipe(ignore=tuple(dict.fromkeys([*request.recipe.ignore, *globs])))


def globs_for(files: Sequence[Source], kept: Collection[str]) -> list[str]:
    """Return a few globs that together match all of ``files``, and none of the URLs in ``kept``."""
    by_ending = grouped(files, lambda file: posixpath.splitext(file.name)[1])
    chosen: dict[str, re.Pattern[str]] = {}
    too_wide: set[str] = set()
    for ending, alike in by_ending.items():
        for file in alike:
            if any(pattern.search(file.url) for pattern in chosen.values()):
                continue
            for text in _candidates(file, ending if len(alike) > 2 else None):
                if text not in too_wide and not any(map((pattern := _compiled(text)).search, kept)):
                    chosen[text] = pattern
                    break
                too_wide.add(text)
    return list(chosen)


def _candidates(file: Source, ending: str | None) -> Iterator[str]:
    """Yield globs that match a file, the widest first. ``ending`` is its extension, if several such files have that."""
    # A control character would be printed in another spelling, so a wildcard stands for it.
    url = "".join(each if printable(each) == each else "?" for each in glob.escape(file.url))
    depth = file.name.count("/") + 1
    levels = url.split("/")
    *folders, name = levels[-depth:]
    yield from ("/".join(folders[:count]) for count in range(1, depth))
    if ending is not None and "." in name:
        any_name = "*" + name[name.rindex(".") :]
        yield "/".join([*(re.sub("[0-9]+", "*", folder) for folder in folders), any_name])  # as in sub-*/eeg/*.json
        yield "/".join([*folders, any_name])
        yield "/".join([*folders, re.sub("[0-9]+", "*", name)])
    yield from ("/".join(levels[-count:]) for count in range(depth, len(levels) + 1))
