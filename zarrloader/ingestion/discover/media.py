"""Decides whether images and sounds belong to the data, and finds the small text files that go with them.

Such a text file is called a "note". It belongs to one sample, as a caption or a YOLO file of boxes does.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from zarrloader.ingestion.discover.kinds import path_of
from zarrloader.ingestion.patterns import FILES_END, files_part
from zarrloader.ingestion.recipe import Recipe
from zarrloader.sources.file import Source
from zarrloader.sources.registry import extensions
from zarrloader.sources.whole_files import MEDIA_ENDINGS, NOTE_ENDINGS, NUMBER_ENDINGS, ReadAs, ending_of
from zarrloader.tables.formats import COLUMNAR_ENDINGS

#: Up to this many pictures beside other data are taken to be illustrations.
FEW_PICTURES = 4
_OF_TARGETS = re.compile(
    r"(?<![a-z])(mask|label|seg|segmentation|annotation|gt|target|depth)s?(?![a-z])", re.IGNORECASE
)
_OF_YOLO = re.compile(r"/labels/([^/]+/)?[^/]+\.txt$")
_NUMBER = re.compile("[0-9]+")


def key_of(path: str) -> str:
    """Cut a path at the first dot of the file's name. As in WebDataset, files with the same key are one sample."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def pair_with_arrays(media: Collection[Source], arrays: Collection[Source]) -> bool:
    """Whether the media files are further fields of the arrays' samples.

    Equal names do not suffice, since previews have those too. The files must lie together in a tar, or exactly one of
    the two kinds must be named like masks or labels.
    """
    in_tars = {key_of(file.url) for file in arrays if file.position is not None}
    if 2 * sum(key_of(file.url) in in_tars for file in media) > len(media):
        return True
    are_targets = [all(_OF_TARGETS.search(path_of(file)) for file in files) for files in (media, arrays)]
    shared = set(map(_identifier, media)) & set(map(_identifier, arrays))
    return are_targets[0] != are_targets[1] and len(shared) > 1 and 2 * len(shared) > len(set(map(_identifier, media)))


def _identifier(file: Source) -> str:
    stem = key_of(posixpath.basename(file.url))
    return " ".join(_NUMBER.findall(stem)) or stem


def notes_beside(data: Collection[Source], others: Collection[Source]) -> list[Source]:
    """Find the text files among ``others`` that each belong to one sample, and are named after it.

    They count only if most samples have one, or if they lie in YOLO's folder of labels. A note whose sample is missing
    is returned too, so that the pairing reports it.
    """
    notes = [file for file in others if ending_of(file.url) in NOTE_ENDINGS]
    samples = [file.url for file in data if _may_have_notes(file)] if notes else []
    if not samples:
        return []
    keys, stems = set(map(key_of, samples)), set(map(_stem, samples))
    paired = {file.url for file in notes if key_of(file.url) in keys or _stem(file.url) in stems}
    counts = Counter(map(ending_of, paired))
    usual = {url for url in paired if 2 * counts[ending_of(url)] > len(keys) or _OF_YOLO.search(url)}
    places = {(posixpath.dirname(url), ending_of(url)) for url in usual}
    beside = (file for file in notes if (posixpath.dirname(file.url), ending_of(file.url)) in places)
    # classes.txt and README.txt are not named like the samples.
    return [file for file in beside if file.url in usual or _NUMBER.search(posixpath.basename(file.url))]


def _stem(url: str) -> str:
    return url.rpartition("/")[2].rpartition(".")[0]


def _may_have_notes(file: Source) -> bool:
    return file.position is not None or ending_of(file.url) in MEDIA_ENDINGS


def endings_read_whole(sources: Sequence[Source], recipe: Recipe) -> Mapping[str, ReadAs]:
    """Return the extensions whose files are each read as one value, with whether that is a note or raw bytes.

    A text file is a note if it is named after a sample. Otherwise it is read as a table.
    """
    endings = {ending_of(source.inside or source.key) for source in sources}
    found: dict[str, ReadAs] = dict.fromkeys(endings.intersection(NUMBER_ENDINGS), "note")
    if endings.intersection(NOTE_ENDINGS):
        notes = [source for source in sources if ending_of(source.url) in NOTE_ENDINGS]
        samples = (source for source in sources if ending_of(source.url) not in NOTE_ENDINGS)
        stems = {_identifier(source) for source in samples if _may_have_notes(source)}
        found |= {ending_of(note.url): "note" for note in notes if _identifier(note) in stems}
    for name, where in recipe.fields.items():
        is_container = FILES_END in where or ending_of(where) in (*extensions(), *COLUMNAR_ENDINGS)
        if recipe.dtypes.get(name) == "bytes" and files_part(where) and not is_container:
            found[ending_of(where)] = "bytes"
    return found
