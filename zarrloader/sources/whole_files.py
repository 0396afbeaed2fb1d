"""Describes files that are one value each: an image, a sound, a note, or plain bytes.

A note is a small text file that belongs to the sample of the same name, such as a caption, a class number or a list of
boxes. Images and sounds are stored as the bytes of their files, so here they are only checked.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import numpy as np

from zarrloader.arrays import Array, Shape, power_of_two, text_array
from zarrloader.media import Content, content_of_image, content_of_stack, images, pillow, sounds, tiff
from zarrloader.media.errors import NotRead
from zarrloader.rows import Ragged
from zarrloader.sources.dense import InMemory, shared_reader
from zarrloader.sources.file import OpenSource
from zarrloader.sources.file_object import FileObject
from zarrloader.sources.packing.layers import without_compression
from zarrloader.sources.protocol import MOST_SAMPLE_BYTES, Access, Contents, Data, RaggedElements, RowReader, Variable

MEDIA_ENDINGS = (*images.ENDINGS, *sounds.ENDINGS)
#: WebDataset's endings for a note that holds a class number, and then the endings of all notes.
NUMBER_ENDINGS = (".cls", ".cls2", ".class", ".index", ".id")
NOTE_ENDINGS = (*NUMBER_ENDINGS, ".txt", ".text", ".caption", ".transcript", ".lab", ".json", ".xml")
#: The values of ``Contents.format``.
FORMATS = IMAGE, AUDIO, NOTE, BYTES = "image", "audio", "note", "bytes"
SAMPLE_RATE = "sample_rate"
_MOST_NOTE_BYTES = 16 << 20
#: A TIFF with at least this many bytes of values is stored as an array, unless it is an ordinary picture.
LARGE_TIFF_BYTES = 16 << 20
#: This does not match 007, which is a name, nor a number with so many digits that a float would round it.
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?|nan|NaN")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")

#: The ways in which ingest can ask for a file to be read, whatever its content is.
ReadAs = Literal["note", "bytes"]


def ending_of(path: str) -> str:
    name = without_compression(path.lower())
    return name[name.rfind(".") :]


class _Bytes(Data):
    """All the bytes of a file, as an array without axes whose one element is those bytes."""

    def __init__(self, size: int, content: Content) -> None:
        self.shape, self.dtype = (), np.dtype(np.uint8)
        # The size is rounded, so that thousands of files have equal descriptions and can share one.
        self.elements = RaggedElements((None,), power_of_two(size * math.sqrt(2)), content)

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        _require_at_most(file, MOST_SAMPLE_BYTES)
        return lambda start, stop: Ragged.of_bytes([file.bytes(0, file.size)])


class _LargeTiff(_Bytes):
    """Marks a TIFF that ingest will read through ``image_arrays`` instead."""


def is_large_tiff(contents: Contents) -> bool:
    return contents.format == IMAGE and isinstance(contents.variables[0].data, _LargeTiff)


class NoteText(Data):
    """The text of a note. The object keeps only what is needed to decide whether all notes are tables of numbers."""

    def __init__(self, text: str) -> None:
        self.shape, self.dtype = (), np.dtype(object)
        lines = _lines_of_words(text)
        self.are_numbers = all(_NUMBER.fullmatch(word) for line in lines for word in line)
        #: If the text is numbers: the different counts of numbers in a line.
        self.widths = tuple(sorted(set(map(len, lines)))) if self.are_numbers else ()
        #: If the text is numbers: roughly how many. It is rounded, so that thousands of files share one description.
        self.count = power_of_two(sum(map(len, lines))) if self.widths else 0

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        return lambda start, stop: text_array([_text_of(file)])


class _NoteNumbers(Data):
    """A note as an array with a row for each line.

    If lines differ in length, as polygons do, they are padded with NaN.
    """

    def __init__(self, shape: Shape, count: int) -> None:
        self.shape, self.dtype = (), np.dtype(np.float64)
        self.elements, self._width = RaggedElements(shape, count), shape[1]

    def access(self, axis: int, remote: bool) -> Access:
        return Access.RANDOM

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        lines = _lines_of_words(_text_of(file))
        numbers = np.full((len(lines), self._width or max(map(len, lines), default=0)), np.nan)
        for row, line in zip(numbers, lines):
            row[: len(line)] = [float(word) for word in line]
        return lambda start, stop: Ragged.of([numbers], self.dtype, 2)


def as_numbers(note: Contents, shape: Shape) -> Contents:
    """Describe a note whose text is numbers as an array of this shape."""
    text = note.variables[0].data
    assert isinstance(text, NoteText)
    return _numbers_note(shape, text.count)


@lru_cache(maxsize=256)
def _numbers_note(shape: Shape, count: int) -> Contents:
    return Contents(NOTE, [Variable(NOTE, _NoteNumbers(shape, count), "column")])


def _lines_of_words(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.replace(",", " ").split())]


class SampleRates(Data):
    """The sample rate of each sound in a table's column. A missing sound has the rate 0."""

    def __init__(self, column: Data) -> None:
        self._column = column
        self.shape, self.dtype = column.shape, np.dtype(np.int64)

    def access(self, axis: int, remote: bool) -> Access:
        return self._column.access(axis, remote)

    def nearest_start(self, row: int) -> int:
        return self._column.nearest_start(row)

    def reader(self, file: OpenSource, axis: int) -> RowReader:
        read_sounds = shared_reader(file, self._column, axis)

        def read(start: int, stop: int) -> Array:
            rows = read_sounds(start, stop)
            assert isinstance(rows, Ragged)
            return np.array([sounds.sample_rate(row.tobytes()) if len(row) else 0 for row in rows.flat_rows()])

        return read


def is_media(file: OpenSource, head: bytes) -> bool:
    return ending_of(file.source.url) in MEDIA_ENDINGS or images.is_image(head) or sounds.is_sound(head)


def read_media(file: OpenSource, head: bytes, thorough: bool) -> Contents:
    """Describe an image or a sound. Damage after the header is found when it is stored, or with ``thorough`` now."""
    if images.is_tiff(head) and (content := _content_if_large(file)):
        return Contents(IMAGE, [Variable(IMAGE, _LargeTiff(file.size, content), "main")])
    _require_at_most(file, MOST_SAMPLE_BYTES)
    if head.startswith(images.JPEG_START) and not thorough:
        return Contents(IMAGE, [Variable(IMAGE, _Bytes(file.size, "rgb"), "main")])
    is_named_as_sound = ending_of(file.source.url) in sounds.ENDINGS and not images.is_image(head)
    describe = _describe_sound if is_named_as_sound or sounds.is_sound(head) else _describe_image
    try:
        return describe(file.bytes(0, file.size), thorough)
    except ValueError as error:
        raise (file.unread if isinstance(error, NotRead) else file.damaged)(str(error)) from None


def _content_if_large(file: OpenSource) -> Content | None:
    """The decoding of a TIFF that is to be stored as an array, or None for any other TIFF."""
    try:
        header = tiff.read_header(FileObject(file))
    except NotRead:
        return None  # it may be stored as bytes, or as the picture on its first page
    except ValueError as error:
        raise file.damaged(str(error)) from None
    is_ordinary = header.is_picture and math.prod(header.shape[axis] for axis in header.plane) <= pillow.MOST_PIXELS
    is_large = math.prod(header.shape) * header.dtype.itemsize >= LARGE_TIFF_BYTES
    return content_of_stack(len(header.shape)) if is_large and not is_ordinary else None


def _describe_image(data: bytes, thorough: bool) -> Contents:
    content = content_of_image(data)
    if thorough and content == "rgb":
        with suppress(NotRead):  # it may be stored as bytes
            images.check(data, content)
    return Contents(IMAGE, [Variable(IMAGE, _Bytes(len(data), content), "main")])


def _describe_sound(data: bytes, thorough: bool) -> Contents:
    if thorough:
        sounds.check(data)
    rate = InMemory(np.array(sounds.sample_rate(data), np.int64))
    return Contents(AUDIO, [Variable(AUDIO, _Bytes(len(data), "audio"), "main"), Variable(SAMPLE_RATE, rate, "column")])


def sample_rate_of(sound: Contents) -> int:
    rate = sound.variables[-1].data
    assert isinstance(rate, InMemory)
    return int(rate.values)


def read_as(file: OpenSource, how: ReadAs) -> Contents:
    if how == BYTES:
        _require_at_most(file, MOST_SAMPLE_BYTES)
        return Contents(BYTES, [Variable(BYTES, _Bytes(file.size, "bytes"))])
    _require_at_most(file, _MOST_NOTE_BYTES)
    text = _text_of(file).strip()
    is_number = ending_of(file.source.url) in NUMBER_ENDINGS and _WHOLE_NUMBER.fullmatch(text)
    return Contents(NOTE, [Variable(NOTE, InMemory(np.array(int(text), np.int64)) if is_number else NoteText(text))])


def _text_of(file: OpenSource) -> str:
    """Read a note's text, without the final line break that editors add."""
    try:
        return file.bytes(0, file.size).decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise file.unread("it is not UTF-8 text. Save it as UTF-8, or keep it with --dtype FIELD=bytes") from None


def _require_at_most(file: OpenSource, most: int) -> None:
    if file.size > most:
        raise file.unread(
            f"it is larger than the limit of {most >> 20:,} MB for a file that is stored as one value. "
            "Divide it into smaller files"
        )
