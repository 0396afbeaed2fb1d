"""Pairs files that differ only in their endings, such as KEY.jpg and KEY.cls in WebDataset.

Each key is one sample, and each ending gives one field. ``arrangements`` tries this before any other way of pairing.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from zarrloader.errors import SourceError
from zarrloader.ingestion.discover.inventory import SourceFile
from zarrloader.ingestion.guess.file_pairs import PAIRED, may_be_absent
from zarrloader.ingestion.guess.pattern_maker import PatternMaker
from zarrloader.ingestion.guess.proposal import Proposal, field_name
from zarrloader.ingestion.guess.rules import SURE, GuessRule, always
from zarrloader.ingestion.patterns import OPTIONAL, SPLIT, escape
from zarrloader.sources import whole_files
from zarrloader.sources.packing.layers import without_compression
from zarrloader.text import listing

_MOST_ENDINGS = 16
#: A stand-in for the real endings, so that one pattern can be made for the keys of all files.
_ENDING = ".x"
_SAME_KEYS: GuessRule[object] = GuessRule(always, PAIRED, SURE, "their names differ only in their endings")


def pair_by_endings(files: Sequence[SourceFile]) -> Proposal | None:
    """Propose a field for each ending.

    None unless the files are images, sounds or notes, and most keys have several.
    """
    if not any(file.contents.format in whole_files.FORMATS for file in files):
        return None
    keys = dict(zip((file.source.name for file in files), _keys(files)))
    by_ending: dict[str, list[SourceFile]] = {}
    for file, key in zip(files, keys.values()):
        by_ending.setdefault(file.source.name[len(key) :].lower(), []).append(file)
    counts = Counter(keys.values())
    has_boxes = any(map(may_be_absent, by_ending.values()))
    if not 1 < len(by_ending) <= _MOST_ENDINGS or (
        2 * sum(n > 1 for n in counts.values()) <= len(counts) and not has_boxes
    ):
        return None
    maker = PatternMaker.of({"": list(dict(zip(keys.values(), files)).values())}, None, list(by_ending))
    pattern = maker.pattern([key + _ENDING for key in counts])
    if max(counts.values()) < 2:
        return None
    if pattern is None:
        key = max(counts, key=counts.__getitem__)
        raise SourceError(
            f"{listing(name for name in keys if keys[name] == key)} look like fields of one sample, but the samples "
            "lie at different depths. Ingest the folders one by one with --append, or say with --field how they pair."
        )
    folders, slash, own_name = pattern.removesuffix(_ENDING).rpartition("/")
    # The file's own name is matched by {_}, since appended samples may have any key.
    patterns = _by_field(by_ending, keys, folders + slash, own_name if f"{{{SPLIT}}}" in own_name else "{_}")
    reasons = (_SAME_KEYS.about(f"the files ending in {listing(by_ending)}"), *maker.reasons)
    return Proposal((f"{listing(patterns)} as {PAIRED}",), patterns, reasons=reasons, required=tuple(patterns))


def _keys(files: Sequence[SourceFile]) -> list[str]:
    """Return each file's name without its ending.

    A key may contain dots, so a longer ending such as .seg.png counts only if many keys have it. Outside a tar, a
    number after a dot, as in cat.0.jpg, is part of the key.
    """
    endings = []
    for source, _ in files:
        folder = source.name.rfind("/")
        last = without_compression(source.name).rfind(".")
        dots = re.finditer(r"\.(?![0-9])" if source.position is None else r"\.", source.name[: max(0, last)])
        starts = [*(dot.start() for dot in dots), last]
        endings.append([source.name[start:] for start in starts if start > folder] or [""])
    counts = Counter(ending for own in endings for ending in own[:-1])
    most = max(Counter(own[0] for own in endings).values())
    if most == 1 and len({own[-1] for own in endings}) < len(files) / 2:  # as in cat.rf.HASH.jpg
        most = 2
    chosen = (next((each for each in own if 2 * counts[each] > most), own[-1]) for own in endings)
    return [file.source.name.removesuffix(ending) for file, ending in zip(files, chosen)]


def _by_field(by_ending: dict[str, list[SourceFile]], keys: dict[str, str], folders: str, name: str) -> dict[str, str]:
    """Return the pattern for each field, with the images or sounds first.

    A sample's only image or sound gives the field ``image`` or ``audio``. Other fields, and those in a tar, are named
    after their endings.
    """
    kinds = (whole_files.AUDIO, whole_files.IMAGE)
    media = {ending: own for ending, own in by_ending.items() if own[0].contents.format in kinds}
    media_files = [file for own in media.values() for file in own]
    formats = {file.contents.format for file in media_files}
    one_each = len(formats) == 1 and len({keys[file.source.name] for file in media_files}) == len(media_files)
    patterns: dict[str, str] = {}
    # The extension varies, as between JPEG and PNG, so the files can pair only by a named placeholder.
    if one_each and len(media) > 1:
        name = "{key}"
        patterns[formats.pop()] = folders + name + ".{_}"
    elif one_each and media_files[0].source.position is None:
        patterns[formats.pop()] = folders + name + escape(*media)
    largest_first = sorted(media, key=lambda ending: -sum(file.source.size for file in media[ending]))
    for ending in [*([] if patterns else largest_first), *(ending for ending in by_ending if ending not in media)]:
        mark = OPTIONAL if patterns and may_be_absent(by_ending[ending]) else ""
        patterns[field_name(ending, patterns)] = folders + name + escape(ending) + mark
    return patterns
