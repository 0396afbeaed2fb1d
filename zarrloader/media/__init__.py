"""Images and sounds, which a store keeps as the bytes of their files, and decodes each time that they are read.

Ingest calls this module to choose how a field is decoded, and to check each file once. The loader calls it to decode
rows. ``images`` and ``sounds`` do the work, with a module for each library or format.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Literal

import numpy as np

from zarrloader.arrays import Array, object_array
from zarrloader.errors import SourceError
from zarrloader.media import images, sounds
from zarrloader.media.errors import NotRead, UndecodableRow
from zarrloader.rows import Encoded, Ragged

#: What the bytes in the rows of a ragged field stand for, and so how they are decoded. "bytes" are not decoded. "rgb"
#: and "grey" give 8 bits as a viewer shows them, and "unturned" is "rgb" without the turn that EXIF data asks for.
#: "pixels" gives the numbers that the file stores, and "hyperstack" is the same with up to eight axes. "pillow" is what
#: "pixels" meant in stores of formats 1 and 2: the values as Pillow holds them.
Content = Literal["bytes", "rgb", "grey", "unturned", "pixels", "hyperstack", "pillow", "audio"]
#: The contents that ``--dtype`` can ask for.
CONTENTS: tuple[Content, ...] = ("bytes", "rgb", "grey", "unturned", "pixels", "hyperstack", "audio")
_VARIANTS: dict[Content, Content] = {"unturned": "rgb", "hyperstack": "pixels", "pillow": "pixels"}
#: The most axes that a decoded sample may have. An image usually has at most pages, height, width and channels.
_IMAGE_AXES = 4
_MOST_AXES = {"audio": 2, "hyperstack": 8}
#: The content of a column of bytes is told from this many of its first values.
SNIFFED_VALUES = 8
_CONTENT_NAMES = {None: "numbers", "bytes": "bytes", "audio": "a sound"}
_NAME_OF_MASKS = re.compile(
    r"(?<![a-z])(y|gt|groundtruth|truth|(mask|label|lbl|target|seg|segmentation|annotation|trimap|depth)s?)(?![a-z])",
    re.IGNORECASE,
)
#: Names such as target_image and with_mask have one of those words, but are pictures and not masks.
_NAME_OF_PICTURES = re.compile(r"target[^a-z]*(image|img|photo)s?|(?<![a-z])with[^a-z].*", re.IGNORECASE)


def base_decoding(content: Content) -> Content:
    """The decoding that this one is a variant of, such as "rgb" for "unturned". Any other stays as it is."""
    return _VARIANTS.get(content, content)


def most_axes(content: Content) -> int:
    return _MOST_AXES.get(content, _IMAGE_AXES)


def decoded_rows(
    rows: Ragged, content: Content, image_size: tuple[int, int] | None = None, most: int | None = None
) -> list[Array | None]:
    """Decode each image or sound, and cut it to ``most`` along its first axis. A missing one becomes None."""

    def decode(data: bytes, length: int) -> Array:
        if content == "audio":
            # Stores of formats 1 and 2 took only a part of some sounds. Going by the stored length keeps them so.
            return sounds.decode(data, length if most is None else min(length, most))
        return images.decode(data, content, image_size)[:most]

    lengths = rows.shapes[:, 0].tolist()
    return [decode(row.tobytes(), length) if len(row) else None for row, length in zip(rows.flat_rows(), lengths)]


def as_values(rows: Ragged, content: Content | None) -> Array:
    """Make an array with one object for each row, as ``repo.read`` returns it. A missing image or sound is None."""
    if content is None:
        return rows.native()
    return object_array(
        [row.tobytes() for row in rows.flat_rows()] if content == "bytes" else decoded_rows(rows, content)
    )


def with_decoded_shapes(rows: Ragged, content: Content | None, is_asked: bool) -> Ragged:
    """Decode each image or sound once, to find damage, and return the same bytes with each one's decoded shape.

    ``is_asked`` says that the user chose the decoding. Without that, an image that "rgb" would reduce to 8 bits of its
    first page is refused.
    """
    if content is None or content == "bytes" or isinstance(rows, Encoded):
        return rows
    shapes = np.zeros((len(rows), most_axes(content)), np.int64)
    for number, row in enumerate(rows.flat_rows()):
        if len(row):
            try:
                shape = _checked_shape(row.tobytes(), content, is_asked)
            except ValueError as error:
                raise UndecodableRow(number, str(error), isinstance(error, NotRead)) from None
            shapes[number, : len(shape)] = shape
    return Encoded(rows.values, rows.offsets, shapes)


def _checked_shape(data: bytes, content: Content, is_asked: bool) -> tuple[int, ...]:
    if content == "audio":
        return sounds.check(data)
    # Ingest chooses "unturned" itself when masks need it, so that never counts as the user's choice.
    must_be_picture = content == "unturned" or (content == "rgb" and not is_asked)
    if must_be_picture and not data.startswith(images.JPEG_START) and not images.is_picture(data):
        raise NotRead(
            "the image has more than 8 bits, further bands or several pages, unlike those before it. Use --dtype "
            "FIELD=pixels for what each image holds, or --dtype FIELD=rgb for 8 bits of colour from each first page"
        )
    shape = images.check(data, content)
    if len(shape) > most_axes(content):
        step = "Save it with fewer" if content == "hyperstack" else "Use --dtype FIELD=hyperstack"
        raise NotRead(f"the image has {len(shape)} axes, and FIELD has room for {most_axes(content)}. {step}")
    if content == "pillow" and images.is_garbled_by_pillow(data):
        raise NotRead("the repository decodes FIELD with Pillow, which misreads it. Ingest all again, with --overwrite")
    return shape


def content_of_image(data: bytes) -> Content:
    """The default decoding of an image. Raises ``ValueError`` if the data is damaged, or is not an image."""
    try:
        if images.is_picture(data):
            return "rgb"
        return content_of_stack(images.axes(data))
    except NotRead:
        if not images.is_image(data):
            raise
        return "pixels" if images.is_tiff(data) else "rgb"  # it is refused later, unless it is stored as bytes


def content_of_stack(axes: int) -> Content:
    """The decoding that gives the stored values of an image with so many axes."""
    return "hyperstack" if axes > _IMAGE_AXES else "pixels"


def _content_of_bytes(data: bytes) -> Content:
    """The default decoding of any file's bytes, going by their own header."""
    if sounds.is_sound(data) or sounds.begins_like_mp3(data):
        return "audio"
    try:
        return content_of_image(data)
    except ValueError:
        return "bytes"


def content_of_column(blobs: Iterable[bytes]) -> Content:
    """The commonest content among a column's first values. A damaged image then does not make the column "bytes"."""
    counts = Counter(map(_content_of_bytes, islice(filter(None, blobs), SNIFFED_VALUES)))
    return max(reversed(CONTENTS), key=counts.__getitem__) if counts else "bytes"


def is_named_like_masks(name: str) -> bool:
    return bool(_NAME_OF_MASKS.search(_NAME_OF_PICTURES.sub("", re.sub("(?<=[a-z])(?=[A-Z])", "_", name))))


def content_for_field(name: str, content: Content) -> Content:
    """Choose "pixels" for a field that is named like masks. Their values are classes, which colours would hide."""
    return "pixels" if content == "rgb" and is_named_like_masks(name) else content


def common_content(name: str, examples: Mapping[Content | None, str], is_asked: bool) -> Content | None:
    """Choose one content for a field from the contents of its files, or stop if they do not go together.

    ``examples`` has the name of one file for each content. The content None stands for an array of numbers.
    """
    if examples.keys() <= {"rgb", "pixels", "hyperstack"}:
        widest: Content = "hyperstack" if "hyperstack" in examples else "pixels" if "pixels" in examples else "rgb"
        if "rgb" in examples and widest != "rgb" and not is_asked and not is_named_like_masks(name):
            raise SourceError(
                f"{examples['rgb']} is an ordinary picture, and {examples[widest]} has more than 8 bits, further bands "
                f"or several pages. Give --dtype {name}=rgb for 8 bits of colour from each first page, or --dtype "
                f"{name}={widest} for what each holds."
            )
        return content_for_field(name, widest)
    if len(examples) > 1 and (None in examples or not is_asked):
        (one, url), (other, other_url) = list(examples.items())[:2]
        raise SourceError(
            f"{name} is {_CONTENT_NAMES.get(one, 'an image')} in {url} and {_CONTENT_NAMES.get(other, 'an image')} "
            f"in {other_url}. Narrow the source to one kind, or give each a field with --field."
        )
    return next(iter(examples))


def can_join(given: Content | None, stored: Content | None) -> bool:
    """Whether rows of the ``given`` content may be appended to a field that is decoded as ``stored``."""
    if given is None or stored is None:
        return given == stored
    is_variant = given == "pixels" == base_decoding(stored)
    return given == stored or is_variant or "bytes" in (given, stored) or (given == "rgb" and stored != "audio")
