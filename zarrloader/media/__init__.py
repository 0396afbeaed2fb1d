"""Images and sounds, which are stored as the bytes of their files and decoded when they are read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import numpy as np

from zarrloader.arrays import Array, object_array
from zarrloader.media import images, sounds
from zarrloader.rows import Encoded, Ragged

#: What the rows of a ragged field of bytes stand for.
Content = Literal["bytes", "rgb", "grey", "pixels", "audio"]
CONTENTS: tuple[Content, ...] = ("bytes", "rgb", "grey", "pixels", "audio")
#: The most axes that a decoded sample has. An image's are pages, height, width and channels.
IMAGE_AXES, SOUND_AXES = 4, 2
SNIFFED_VALUES = 8
_NAME_OF_MASKS = re.compile(
    r"(?<![a-z])(y|gt|groundtruth|truth|(mask|label|lbl|target|seg|segmentation|annotation|trimap|depth)s?)(?![a-z])",
    re.IGNORECASE,
)
#: In these, such a word does not make a mask of the picture.
_NAME_OF_PICTURES = re.compile(r"target[^a-z]*(image|img|photo)s?|(?<![a-z])with[^a-z].*", re.IGNORECASE)


class Undecodable(ValueError):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause


def decode(
    data: bytes, content: Content, image_size: tuple[int, int] | None = None, frames: int | None = None
) -> Array:
    return sounds.decode(data, frames) if content == "audio" else images.decode(data, content, image_size)


def as_values(rows: Ragged, content: Content | None) -> Array:
    """An object for each row, as users read it. A missing image or sound is None."""
    if content is None:
        return rows.native()
    blobs = [row.tobytes() for row in rows.flat_rows()]
    if content == "bytes":
        return object_array(blobs)
    return object_array([decode(blob, content) if blob else None for blob in blobs])


def examined(rows: Ragged, content: Content | None) -> Ragged:
    """Rows of bytes as they are stored. Each image or sound is decoded once, which gives its shape or finds damage."""
    if content is None or content == "bytes" or isinstance(rows, Encoded):
        return rows
    shapes = np.zeros((len(rows), SOUND_AXES if content == "audio" else IMAGE_AXES), np.int64)
    for number, row in enumerate(rows.flat_rows()):
        if len(row):
            try:
                shape = sounds.check(row.tobytes()) if content == "audio" else images.check(row.tobytes(), content)
            except ValueError as error:
                raise Undecodable(number, str(error)) from None
            shapes[number, : len(shape)] = shape
    return Encoded(rows.values, rows.offsets, shapes)


def _content_of_bytes(data: bytes) -> Content:
    """What a file's bytes are by their own header, and how they would be decoded unasked."""
    if sounds.is_sound(data) or sounds.begins_like_mp3(data):
        return "audio"
    try:
        return "rgb" if images.is_photo(data) else "pixels"
    except ValueError:
        return "bytes"


def content_of_column(blobs: Iterable[bytes]) -> Content:
    """What most of its first values are. A damaged one among them is then found, and not taken for plain bytes."""
    counts = Counter(map(_content_of_bytes, islice(filter(None, blobs), SNIFFED_VALUES)))
    return max(reversed(CONTENTS), key=counts.__getitem__) if counts else "bytes"


def for_field(name: str, content: Content) -> Content:
    """The values of a mask are classes, which converting its palette or its greys to colours would hide."""
    words = _NAME_OF_PICTURES.sub("", re.sub("(?<=[a-z])(?=[A-Z])", "_", name))
    return "pixels" if content == "rgb" and _NAME_OF_MASKS.search(words) else content


def can_join(given: Content | None, stored: Content | None) -> bool:
    """Whether rows lose nothing in a field that is decoded as ``stored``. Each is still examined."""
    if given is None or stored is None:
        return given == stored
    return given == stored or "bytes" in (given, stored) or (given == "rgb" and stored != "audio")
