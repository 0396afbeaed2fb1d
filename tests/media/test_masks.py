"""A mask keeps its numbers and lies on its picture, and no image loses bits unasked."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps
from pyarrow import parquet

import zarrloader as zl
from tests.support import everything, same_bits
from tests.support.trees import save_tree
from tests.support.uneven import encoded, picture, save_files
from zarrloader.media import content_of_image, images

CLASSES = (np.arange(35).reshape(5, 7) % 4).astype("u1")
DEEP = CLASSES.astype("u2") * 1001
COLOURS = np.dstack([DEEP, DEEP + 1, DEEP + 2])


def png(numbers, bits, palette=b""):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = np.packbits(np.unpackbits(numbers[..., None], axis=2)[..., -bits:].reshape(len(numbers), -1), axis=1)
    header = struct.pack(">IIBB3x", 7, 5, bits, 3 if palette else 0)
    body = chunk(b"IDAT", zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes()))
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + (palette and chunk(b"PLTE", palette))
        + body
        + chunk(b"IEND", b"")
    )


def as_text(numbers, between=" "):
    return between.join(map(str, numbers.flat)).encode()


STORED = {
    "PNG of 1 bit": (png(CLASSES % 2, 1), CLASSES % 2),
    "PNG of 2 bits": (png(CLASSES, 2), CLASSES),
    "PNG of 4 bits": (png(CLASSES * 5, 4), CLASSES * 5),
    "palette of 2 bits": (png(CLASSES, 2, bytes(range(100, 112))), CLASSES),
    "PNG of 16-bit colour": (bytes(imagecodecs.png_encode(COLOURS)), COLOURS),
    "JPEG 2000 of 12 bits": (bytes(imagecodecs.jpeg2k_encode(DEEP, bitspersample=12, reversible=True)), DEEP),
    "JPEG 2000 of 16-bit colour": (bytes(imagecodecs.jpeg2k_encode(COLOURS, reversible=True)), COLOURS),
    "PBM": (b"P4 7 5\n" + np.packbits(CLASSES % 2, axis=1).tobytes(), CLASSES % 2),
    "PBM as text": (b"P1\n7 5\n" + as_text(CLASSES % 2, ""), CLASSES % 2),
    "PGM": (b"P5\n# 9 9\n7 5\n3\n" + CLASSES.tobytes(), CLASSES),
    "PGM of 12 bits": (b"P5 7 5 4095\n" + DEEP.astype(">u2").tobytes(), DEEP),
    "PGM as text": (b"P2 7 5 4000\n" + as_text(DEEP), DEEP),
    "PPM of 16 bits": (b"P6 7 5 65535\n" + COLOURS.astype(">u2").tobytes(), COLOURS),
}


@pytest.mark.parametrize("kind", STORED)
def test_pixels_are_the_stored_numbers(kind):
    data, expected = STORED[kind]
    same_bits(images.decode(data, "pixels"), expected)
    assert content_of_image(data) == ("pixels" if expected.dtype == "u2" else "rgb")
    with pytest.raises(ValueError, match="damaged"):
        images.decode(data[:-30] if len(data) > 60 else data[:-3], "pixels")


@pytest.mark.parametrize(
    "late",
    [encoded(DEEP), encoded(picture(0), "GIF", append_images=[Image.new("RGB", (12, 10))], save_all=True)],
    ids=["deep", "pages"],
)
def test_a_late_image_is_not_cut_to_8_bits(tmp_path, refused, load, late):
    blobs = [encoded(CLASSES)] * 9 + [late]
    parquet.write_table(pa.table({"image": blobs}), tmp_path / "a.parquet")
    refused(tmp_path / "a.parquet", "row 9 of image", "--dtype image=pixels")
    same_bits(load(tmp_path / "a.parquet", dtype={"image": "pixels"})["image"][9], images.decode(late, "pixels"))
    assert load(tmp_path / "a.parquet", dtype={"image": "rgb"})["image"][9].dtype == "u1"
    for data in ({"image": blobs}, iter([{"image": blobs[:9]}, {"image": blobs}])):
        with pytest.raises(zl.ZarrloaderError, match='dtype={"image": "pixels"}'):
            zl.write(data, tmp_path / "r")
    assert len(zl.write({"image": blobs}, tmp_path / "r", dtype={"image": "rgb"})) == 10


#: No turn or reflection leaves it as it is.
MASK = np.pad(np.ones((8, 8), "u1"), [(0, 8), (0, 16)])


def tagged(array, orientation, format="PNG"):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(array, format, **({"exif": exif} if orientation > 1 else {}))


def photo(orientation, format="JPEG"):
    return tagged(np.dstack([MASK * 255] * 3), orientation, format)


def as_shown(orientation):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged(MASK, orientation)))))


def assert_aligned(repo):
    found = everything(repo)
    for image, mask in zip(found["images"], found["masks"]):
        assert np.array_equal(image[..., 0] > 127, mask)


def save_pairs(folder, pairs, first=0):
    for number, (image, mask) in enumerate(pairs, first):
        save_files(folder, {f"images/{number}.jpg": image, f"masks/{number}.png": mask})
    return folder


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_with_its_pictures_tag_lies_on_it(tmp_path, orientation, format):
    mask = tagged(MASK, orientation, "TIFF" if format == "TIFF" else "PNG")
    assert_aligned(zl.write({"images": [photo(orientation, format)], "masks": [mask]}, tmp_path / "r"))


@pytest.mark.parametrize(("mask", "variant"), [(MASK, "unturned"), (as_shown(6), None)], ids=["stored", "shown"])
def test_a_quarter_turn_tells_where_masks_were_drawn(tmp_path, mask, variant):
    pairs = [(photo(1), encoded(MASK))] * 3 + [(photo(6), encoded(mask))]
    repo = zl.ingest(save_pairs(tmp_path / "d", pairs), tmp_path / "r")
    assert_aligned(repo)
    assert repo.fields["images"].variant == variant and repo.verify(sources=True) == []
    assert zl.ingest(tmp_path / "d", tmp_path / "r").info() == repo.info()
    other_way = encoded(as_shown(8) if variant else MASK)
    with pytest.raises(zl.ZarrloaderError, match="4.jpg, EXIF data turns images"):
        zl.ingest(save_pairs(tmp_path / "d", [(photo(8), other_way)], 4), tmp_path / "r", append=True)


def test_a_late_row_of_a_table_tells_too(tmp_path, capsys):
    pictures = [photo(1)] * 400
    pictures[130] = photo(8)
    parquet.write_table(pa.table({"images": pictures, "masks": [encoded(MASK)] * 400}), tmp_path / "a.parquet")
    assert_aligned(zl.ingest(tmp_path / "a.parquet", tmp_path / "r"))
    assert "starts again" in capsys.readouterr().err


def test_masks_that_are_arrays_lie_on_their_pictures(tmp_path):
    save_files(tmp_path / "d", {f"images/{n}.jpg": photo(6) for n in range(3)})
    save_tree(tmp_path / "d", {f"masks/{n}.npy": MASK for n in range(3)})
    assert_aligned(zl.ingest(tmp_path / "d", tmp_path / "a"))
    assert_aligned(zl.write({"images": [photo(6)], "masks": MASK[None]}, tmp_path / "b"))


@pytest.mark.parametrize(("mask", "decoding"), [(MASK, "unturned"), (as_shown(3), "rgb")], ids=["stored", "shown"])
def test_a_half_turn_needs_a_choice(tmp_path, refused, mask, decoding):
    save_pairs(tmp_path / "d", [(photo(3), encoded(mask))] * 2)
    refused(tmp_path / "d", "0.jpg", "--dtype images=rgb", "--dtype images=unturned")
    assert_aligned(zl.ingest(tmp_path / "d", tmp_path / "a", dtype={"images": decoding}))
    data = {"images": [photo(3)], "masks": [encoded(mask)]}
    with pytest.raises(zl.ZarrloaderError, match='dtype={"images": "unturned"}'):
        zl.write(data, tmp_path / "b")
    assert_aligned(zl.write(data, tmp_path / "b", dtype={"images": decoding}))


def test_added_masks_must_lie_on_the_stored_pictures(tmp_path):
    repo = zl.write({"images": [photo(3), photo(6)]}, tmp_path / "r")
    with pytest.raises(zl.ZarrloaderError, match="Ingest them again"):
        repo.add_fields({"masks": [encoded(as_shown(3)), encoded(MASK)]})
    assert_aligned(repo.add_fields({"masks": [encoded(as_shown(3)), encoded(as_shown(6))]}))


def test_the_loader_names_a_mask_that_is_a_quarter_turn_from_its_picture(tmp_path):
    repo = zl.write({"images": [photo(1)], "masks": [encoded(as_shown(6))]}, tmp_path / "r")
    with pytest.warns(zl.ZarrloaderWarning, match="row 0, images is 16 x 24 and masks is 24 x 16"):
        repo.loader()


def test_a_mask_with_a_tag_of_its_own_is_refused(tmp_path):
    with pytest.raises(zl.ZarrloaderError, match="masks has the EXIF orientation 3, and images has 1"):
        zl.write({"images": [photo(1)], "masks": [tagged(MASK, 3)]}, tmp_path / "r")
