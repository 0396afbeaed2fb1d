"""Pictures have the pixels that Pillow gives, whichever library decodes and resizes them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from zarrloader.media import images, pillow
from zarrloader.media.errors import NotRead

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 131, 3), np.uint8))


def saved(mode="RGB", kind="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    NOISE.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PLAIN = {
    "4:2:0": saved(),
    "4:2:2": saved(subsampling=1),
    "4:4:4": saved(subsampling=0),
    "progressive": saved(progressive=True),
    "stored as RGB": saved(keep_rgb=True),
    "with a colour profile": saved(icc_profile=b"any" * 100),
    "with a preview": saved(kind="MPO", save_all=True, append_images=[NOISE.resize((9, 9))]),
    "upright": saved(orientation=1),
    "grey": saved("L"),
}
OTHERS = {
    "CMYK": saved("CMYK"),
    "PNG": saved("RGBA", "PNG"),
    "with stray bytes": saved().replace(b"\xff\xda", b"stray\xff\xda", 1),
    "ended early": saved()[:-500] + b"\xff\xd9",
    **{f"orientation {tag}": saved(orientation=tag) for tag in range(2, 9)},
}


def by_pillow(data, decoding, size):
    image = Image.open(io.BytesIO(data))
    if size:
        image.draft(None, (2 * max(size),) * 2)
    if decoding != "unturned":
        image = ImageOps.exif_transpose(image)
    image = image.convert("L" if decoding == "grey" else "RGB")
    # Across first, because versions of Pillow differ in which way they resize a tall picture first.
    for step in [(size[1], image.height), size[::-1]] if size else []:
        image = image.resize(step, Image.Resampling.BILINEAR)
    return np.array(image)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_a_picture_has_pillows_pixels(name):
    data = (PLAIN | OTHERS)[name]
    for decoding in images.PICTURES:
        # The last three are decoded at a half, a quarter and an eighth of their size.
        for size in (None, (75, 131), (90, 200), (40, 33), (18, 16), (7, 9), (4, 3)):
            pixels = images.decode(data, decoding, size)
            np.testing.assert_array_equal(pixels, by_pillow(data, decoding, size), f"{decoding} {size}", strict=True)
            assert pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_jpeg_is_decoded_without_pillow(name, monkeypatch):
    monkeypatch.delattr(pillow, "_as_seen")
    assert images.decode(PLAIN[name], "rgb", (8, 8)).shape == (8, 8, 3)


def test_a_jpeg_has_the_same_pixels_without_simplejpeg(monkeypatch):
    expected = images.decode(PLAIN["4:2:0"], "rgb", (8, 8))
    monkeypatch.setattr(pillow, "_HAS_SIMPLEJPEG", False)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    np.testing.assert_array_equal(images.decode(PLAIN["4:2:0"], "rgb", (8, 8)), expected, strict=True)


@pytest.mark.parametrize("name", ["4:2:0", "progressive"])
def test_a_jpeg_that_is_cut_short_is_refused(name):
    with pytest.raises(ValueError, match="damaged.*truncated"):
        images.decode(PLAIN[name][:-500], "rgb", (8, 8))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_jpeg_of_too_many_pixels_is_refused_before_it_is_decoded():
    huge = saved().replace((75).to_bytes(2) + (131).to_bytes(2), (10_000).to_bytes(2) * 2, 1)
    with pytest.raises(NotRead, match="limit of 89,000,000 pixels"):
        images.decode(huge, "rgb", (8, 8))
