"""Warns, when a loader is made, if masks would not line up with their images in a batch.

That happens if EXIF data turns a picture but not its mask, or if ``image_size`` resizes only the picture.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import product

import numpy as np

from zarrloader.errors import ZarrloaderWarning
from zarrloader.store.schema import Field
from zarrloader.store.sizes import image_planes
from zarrloader.store.store import Store


def warn_of_misplaced_masks(store: Store, fields: Sequence[Field], is_resized: bool) -> None:
    images = [field for field in fields if field.kind == "image"]
    for image, other in product(images, fields):
        if image.decoding != "pixels" and other.decoding == "pixels":
            _warn_if_turned(store, image, other)
        elif is_resized and other.kind == "number" and len(other.shape) > 1:
            _warn_if_left_as_it_is(store, image, other)


def _warn_if_turned(store: Store, image: Field, mask: Field) -> None:
    for (start, own), (_, masks) in zip(image_planes(store, image), image_planes(store, mask)):
        turned = np.flatnonzero((own == masks[:, ::-1]).all(axis=1) & (own != masks).any(axis=1))
        if len(turned):
            height, width = own[turned[0]]
            _warn(
                f"In row {start + turned[0]:,}, {image.name} is {height} x {width} and {mask.name} is {width} x "
                f"{height}, most likely because EXIF data turns the picture and not its mask. If the masks were "
                f"drawn on the stored pixels, ingest with --dtype {image.name}=unturned."
            )
            return


def _warn_if_left_as_it_is(store: Store, image: Field, array: Field) -> None:
    _, planes = next(image_planes(store, image))
    shape = store.slice(array, 0, 1).sample_shape
    if tuple(planes[0]) in (shape[:2], shape[-2:]):
        _warn(
            f"image_size resizes {image.name} but not {array.name}, which is an array of the same height and width. "
            "Resize both in a sample_transform."
        )


def _warn(message: str) -> None:
    warnings.warn(message, ZarrloaderWarning, stacklevel=7)
