"""Checks that masks line up with their pictures when EXIF data turns the pictures. Ingest calls this for every row.

A mask is never turned. It was drawn either on the picture as viewers show it, or on the pixels as the file stores them.
In the second case the picture must not be turned either, which is the decoding "unturned".
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from zarrloader.arrays import Shape
from zarrloader.errors import ReadAgain, SourceError
from zarrloader.media import Content, images, is_named_like_masks
from zarrloader.media.images import Orientation
from zarrloader.media.pillow import QUARTER_TURNS
from zarrloader.rows import Encoded, Ragged, Rows

_UPRIGHT = 1


class _FieldWithContent(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def content(self) -> Content | None: ...


def masks_by_picture(fields: Sequence[_FieldWithContent]) -> dict[str, tuple[str, ...]]:
    """For each field of pictures, the names of the fields that may be its masks."""
    arrays = (
        each for each in fields if each.content is None and len(each.shape) > 1 and is_named_like_masks(each.name)
    )
    masks = tuple(each.name for each in (*arrays, *(each for each in fields if each.content == "pixels")))
    return {each.name: masks for each in fields if masks and each.content in images.PICTURES}


def require_aligned(
    name: str, decoding: str | None, is_asked: bool, pictures: Rows, masks: Mapping[str, Rows], place: str
) -> None:
    """Check the pictures of the field ``name`` against their masks. ``place`` says where the rows are from.

    Raises ``ReadAgain`` if the pictures must be decoded as "unturned". Raises ``SourceError`` if the files do not show
    which way is right, unless the user has chosen the decoding, which ``is_asked`` says.
    """
    shown = _of_files(pictures)
    for mask_name, rows in masks.items():
        holds_files = isinstance(rows, Encoded) or (isinstance(rows, Ragged) and rows.shapes.shape[1] == 1)
        for picture, mask in zip(shown, _of_files(rows) if holds_files else _of_arrays(rows, shown)):
            if picture and mask and not picture.tag == mask.tag == _UPRIGHT:
                _check(name, decoding == "unturned", is_asked, picture, mask_name, mask, place)


def _of_files(rows: Rows) -> list[Orientation | None]:
    """The orientation of each image file. It is None for a missing or damaged one, whose error is raised elsewhere."""

    def orientation(data: bytes) -> Orientation | None:
        try:
            return images.orientation_of(data) if data else None
        except ValueError:
            return None

    return [orientation(row.tobytes()) for row in rows.flat_rows()] if isinstance(rows, Ragged) else []


def _of_arrays(rows: Rows, pictures: list[Orientation | None]) -> Iterator[Orientation | None]:
    """The orientation of each mask that is an array, whose classes may be its first or its last axis.

    It is None for an array that does not have its picture's size, either way round.
    """
    shapes = rows.shapes.tolist() if isinstance(rows, Ragged) else [rows.sample_shape] * len(rows)
    for shape, picture in zip(shapes, pictures):
        planes = [plane for plane in (shape[:2], shape[-2:]) if picture and sorted(plane) == sorted(picture.size)]
        yield Orientation((planes[0][0], planes[0][1]), _UPRIGHT) if planes else None


def _check(
    name: str, is_unturned: bool, is_asked: bool, picture: Orientation, mask_name: str, mask: Orientation, place: str
) -> None:
    """Check one picture against one mask, of which at least one has an EXIF orientation."""
    is_transposed = mask.size == picture.size[::-1] != picture.size
    has_same_size = mask.size == picture.size
    turns_shape = (picture.tag in QUARTER_TURNS) != (mask.tag in QUARTER_TURNS) and picture.size != picture.size[::-1]
    if mask.tag not in (_UPRIGHT, picture.tag):
        if is_transposed or not (is_asked or (turns_shape and picture.tag == _UPRIGHT)):
            raise SourceError(
                f"In {place}, {mask_name} has the EXIF orientation {mask.tag}, and {name} has {picture.tag}. Masks are "
                "never turned, so save them upright, as with PIL.ImageOps.exif_transpose. If they lie on the pictures "
                f"as they are stored, give --dtype {name}=rgb."
            )
        return
    turned = f"In {place}, EXIF data turns {name}"
    if is_transposed and picture.tag in QUARTER_TURNS:
        if is_unturned:
            raise SourceError(
                f"{turned}, and {mask_name} was drawn on the turned picture. Give --dtype {name}=rgb if all were, and "
                "otherwise save the pictures and their masks upright."
            )
    elif is_unturned:
        return
    elif mask.tag == picture.tag or (has_same_size and turns_shape):
        raise ReadAgain(
            f"{turned}, but {mask_name} lies on its stored pixels. So all the pictures need --dtype {name}=unturned.",
            dtypes={name: "unturned"},
        )
    elif has_same_size and not is_asked:
        raise SourceError(
            f"{turned} without changing its size, and nothing tells which way {mask_name} lies. Give --dtype "
            f"{name}=rgb if the masks were drawn on the pictures as viewers show them, or --dtype {name}=unturned if "
            "they were drawn on the stored pixels, as PIL.Image.open gives them."
        )
