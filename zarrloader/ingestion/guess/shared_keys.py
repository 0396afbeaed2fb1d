"""Files that differ only in their endings are one sample, as in WebDataset: KEY.jpg with KEY.cls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.discover.media import key_of
from zarrloader.ingestion.guess.proposal import Proposal, field_name
from zarrloader.ingestion.guess.templates import Templater, levels_of
from zarrloader.ingestion.patterns import SPLIT, escape
from zarrloader.sources import whole_files
from zarrloader.text import listing

_MOST_ENDINGS = 16
#: Stands for every ending while one pattern is made for all.
_ENDING = ".x"


def find_shared_keys(files: Sequence[SourceFile]) -> Proposal | None:
    if not any(file.contents.format in whole_files.FORMATS for file in files):
        return None
    keys = [key_of(file.source.name) for file in files]
    by_ending: dict[str, list[SourceFile]] = defaultdict(list)
    for key, file in zip(keys, files):
        by_ending[file.source.name[len(key) :].lower()].append(file)
    shared = sum(count > 1 for count in Counter(keys).values())
    if not 1 < len(by_ending) <= _MOST_ENDINGS or 2 * shared <= len(set(keys)):
        return None
    names = [key + _ENDING for key in dict.fromkeys(keys)]
    pattern = Templater.for_paths(list(map(levels_of, names)), None, list(by_ending)).pattern(names)
    if pattern is None:
        return None
    folders, slash, own_name = pattern.removesuffix(_ENDING).rpartition("/")
    # Appended samples may have any key.
    patterns = _by_field(by_ending, folders + slash + (own_name if f"{{{SPLIT}}}" in own_name else "{_}"))
    return Proposal((f"{listing(patterns)} as fields of the same samples",), patterns, required=tuple(patterns))


def _by_field(by_ending: dict[str, list[SourceFile]], stem: str) -> dict[str, str]:
    """The images or sounds come first. In a tar their fields are named by their endings too."""
    kinds = (whole_files.AUDIO, whole_files.IMAGE)
    media = {ending: own for ending, own in by_ending.items() if own[0].contents.format in kinds}
    media_files = [file for own in media.values() for file in own]
    formats = {file.contents.format for file in media_files}
    one_each = len(formats) == 1 and len({key_of(file.source.name) for file in media_files}) == len(media_files)
    patterns: dict[str, str] = {}
    if one_each and len(media) > 1:  # some are JPEGs and some PNGs, so only a named placeholder can pair them
        folders, slash, _ = stem.rpartition("/")
        stem = folders + slash + "{key}"
        patterns[formats.pop()] = stem + ".{_}"
    elif one_each and media_files[0].source.position is None:
        patterns[formats.pop()] = stem + escape(*media)
    rest = [ending for ending in by_ending if ending not in media]
    for ending in rest if patterns else [*sorted(media, key=lambda ending: -_size(media[ending])), *rest]:
        patterns[field_name(ending, patterns)] = stem + escape(ending)
    return patterns


def _size(files: list[SourceFile]) -> int:
    return sum(file.source.size for file in files)
