"""Images and sounds, from folders, archives, tables and HDF5."""

import io
import shutil
import struct
import tarfile
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pytest
import zarr
from PIL import Image, ImageOps
from pyarrow import parquet

import zarrloader as zl
from tests.support import everything
from tests.support.trees import save_tree
from tests.support.uneven import as_pillow_sees, encoded, picture, recorded, same_samples, save_files, wave

PICTURES = [picture(number) for number in range(6)]
PNGS = [encoded(each) for each in PICTURES]
WAVES = [wave(number) for number in range(6)]


def save_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_class_folders_of_mixed_formats_stay_byte_for_byte(tmp_path, load):
    files = {
        "train/cat/0.JPG": encoded(PICTURES[0], "JPEG"),
        "train/cat/1.png": encoded(picture(1, (4,))),
        "train/dog/0.jpg": encoded(picture(2, ())),  # a grey PNG under another name
        "train/dog/1.webp": encoded(PICTURES[3], "WEBP"),
        "val/cat/0.jpeg": encoded(Image.fromarray(PICTURES[4]).convert("CMYK"), "JPEG"),
        "val/dog/0.bmp": encoded(PICTURES[5], "BMP"),
    }
    save_files(tmp_path / "data", files | {"README.txt": "", "train/cat/Thumbs.db": ""})
    for source in (tmp_path / "data", shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")):
        found = load(source)
        same_samples(found["image"], [as_pillow_sees(data) for data in files.values()])
        assert found["label"].tolist() == ["cat", "cat", "dog", "dog", "cat", "dog"]
        assert load.repo.manifest().splits == {"train": 4, "val": 2} and load.repo.verify(sources=True) == []
        assert zarr.open_group(load.repo.path, mode="r")["image/values"][:].tobytes() == b"".join(files.values())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_photo(tmp_path, load, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(PICTURES[1], "JPEG", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    same_samples(load(save_files(tmp_path, {"a.jpg": data}))["image"], [expected])
    assert next(iter(load.repo.loader()))["image_shape"].tolist() == [list(expected.shape)]


def test_masks_keep_their_classes(tmp_path, load):
    masks = [picture(number, ()) % 5 for number in range(6)]
    for number, mask in enumerate(masks):
        paletted = Image.fromarray(mask)
        paletted.putpalette(range(90, 120))
        files = {f"images/{number}.jpg": encoded(PICTURES[number], "JPEG"), f"masks/{number}.png": encoded(paletted)}
        save_files(tmp_path / "a", files)
        save_files(tmp_path / "b", {f"images/{number}.png": PNGS[number], "labels/.keep": ""})
        save_tree(tmp_path / "b", {f"labels/{number}.npy": mask})
    same_samples(load(tmp_path / "a")["masks"], masks)
    resized = next(iter(load.repo.loader(image_size=(20, 9))))
    assert resized["images"].shape == (6, 20, 9, 3) and set(resized["masks"].flat) == set(range(5))
    found = load(tmp_path / "b")
    same_samples(found["images"], PICTURES), same_samples(found["labels"], masks)


def test_deep_images_among_photos_need_a_choice(tmp_path, load, refused):
    deep = picture(1, (), "u2")
    save_files(tmp_path, {"0.png": encoded(picture(0, ())), "1.png": encoded(deep)})
    refused(tmp_path, "0.png", "1.png", "--dtype image=rgb")
    same_samples(load(tmp_path, dtype={"image": "pixels"})["image"], [picture(0, ()), deep])
    same_samples(load(tmp_path, dtype={"image": "grey"})["image"][1:], [(deep >> 8).astype("u1")])
    assert load(tmp_path, dtype={"image": "bytes"})["image"][1] == encoded(deep)
    load(tmp_path / "0.png")
    with pytest.raises(zl.ZarrloaderError, match="--dtype image=rgb"):
        zl.ingest(tmp_path, load.repo.path, append=True)


def test_pictures_beside_other_data_only_illustrate_it(tmp_path, load, refused):
    previews = {f"{number}.png": data for number, data in enumerate(PNGS)}
    save_tree(save_files(tmp_path / "a", previews), {f"{number}.npy": np.ones((2, 3)) for number in range(6)})
    refused(tmp_path / "a", "with the stems of the samples: 0.png")
    assert load(tmp_path / "a", ignore="*.png")["x"].shape == (12, 3)
    assert load(save_files(tmp_path / "b", {"plot.png": PNGS[0], "t.csv": "a,b\n1,2\n"}))["a"].tolist() == [1]
    refused(save_tree(save_files(tmp_path / "c", previews), {"labels.npy": np.arange(6)}), "--labels")


def test_a_table_labels_images_and_captions_come_along(tmp_path, load, refused):
    save_files(tmp_path, {f"{number}.png": data for number, data in enumerate(PNGS)})
    save_files(tmp_path, {"metadata.csv": "file_name,kind\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(6))})
    refused(tmp_path, f"--labels {tmp_path}/metadata.csv")
    save_files(tmp_path, {f"{number}.txt": f"caption, {number} é\r\n" for number in range(6)})
    found = load(tmp_path, labels=tmp_path / "metadata.csv")
    assert found["kind"].tolist() == [0, 1] * 3 and found["txt"].tolist() == [f"caption, {n} é" for n in range(6)]
    assert load.repo.verify(sources=True) == []


def test_patterns_pair_notes_and_plain_bytes_and_append(tmp_path):
    def add(numbers):
        for n in numbers:
            files = {
                f"wavs/{n}.flac": recorded(WAVES[n], "FLAC"),
                f"text/{n}.txt": f"said {n}",
                f"clips/{n}.mp4": bytes(n),
            }
            save_files(tmp_path / "data", files)
        return tmp_path / "data"

    fields = {"audio": "wavs/{id}.flac", "said": "text/{id}.txt", "clip": "clips/{id}.mp4"}
    zl.ingest(add(range(4)), tmp_path / "r", fields=fields, dtype={"clip": "bytes"})
    repo = zl.ingest(add([4, 5]), tmp_path / "r", append=True)
    found = everything(repo)
    same_samples(found["audio"], WAVES)
    assert (found["said"][5], found["clip"].tolist()) == ("said 5", [bytes(n) for n in range(6)])
    assert found["sample_rate"].tolist() == [16000] * 6 and repo.verify(sources=True) == []


@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_webdataset_shards_keep_their_order(tmp_path, load, refused, ending):
    def shard(name, numbers, without=""):
        files = {}
        for n in numbers:
            files |= {f"k{n}.cls": b"%d" % n, f"k{n}.png": PNGS[n], f"k{n}.seg.png": encoded(picture(n, ()))}
            files[f"k{n}.json"] = b'{"n": %d}' % n
        return save_tar(tmp_path / f"{name}.{ending}", {key: data for key, data in files.items() if key != without})

    shard("train-0", [2, 0]), shard("val-0", [3, 1])
    found = load(tmp_path)
    assert found["cls"].tolist() == [2, 0, 3, 1] and found["json"][0] == '{"n": 2}' and "label" not in found
    (
        same_samples(found["png"], [PICTURES[n] for n in (2, 0, 3, 1)]),
        same_samples(found["seg_png"][:1], [picture(2, ())]),
    )
    shard("train-1", [5, 4])
    grown = zl.ingest(tmp_path, load.repo.path, append=True)
    assert grown.manifest().splits == {"train": 4, "val": 2} and grown.verify(sources=True) == []
    refused(shard("other", range(6), without="k4.cls"), "k4", "no partner")


def test_a_tar_of_jpegs_and_pngs_with_classes(tmp_path, load):
    files = {"a.jpg": encoded(PICTURES[0], "JPEG"), "a.cls": b"7\n", "b.png": PNGS[1], "b.cls": b"8"}
    found = load(save_tar(tmp_path / "a.tar", files))
    assert found["cls"].tolist() == [7, 8] and [each.shape for each in found["image"]] == [(10, 12, 3), (11, 13, 3)]


def test_columns_of_hugging_face_and_of_hdf5(tmp_path, load):
    def files(blobs):
        return [{"bytes": blob, "path": f"{number}.x"} for number, blob in enumerate(blobs)]

    columns = {"image": [*files(PNGS[:5]), None], "audio": files(map(recorded, WAVES)), "key": [b"\xff\0"] * 6}
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    found = load(tmp_path / "a.parquet")
    same_samples(found["image"][:5], PICTURES[:5]), same_samples(found["audio"], WAVES)
    assert (found["image"][5], found["key"][0], found["sample_rate"][0]) == (None, b"\xff\0", 16000)
    assert load.repo.verify(sources=True) == []
    same_samples(everything(zl.write({"image": PNGS}, tmp_path / "written"), "image"), PICTURES)

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fixed"], file["y"] = np.array(PNGS), np.arange(6)
        file["padded"] = np.array(PNGS).view("u1").reshape(6, -1)
    found = load(tmp_path / "a.h5", dtype={"padded": "rgb"})
    same_samples(found["fixed"], PICTURES), same_samples(found["padded"], PICTURES)
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.update({f"{number}": np.void(data) for number, data in enumerate(PNGS)})
    same_samples(load(tmp_path / "b.h5", fields={"image": "{id}"})["image"], PICTURES)


def bomb():
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0)
    return PNGS[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + PNGS[0][33:]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("9.jpg", encoded(np.tile(PICTURES[0], (9, 9, 1)), "JPEG")[:-900], "damaged"),
        ("9.png", PNGS[0][:-60], "damaged"),
        ("9.png", b"", "empty"),
        ("9.jpg", b"<html>Not found</html>", "web page"),
        ("9.png", bomb(), "89,000,000 pixels"),
        ("9.wav", recorded(WAVES[0])[:-100], "cut short"),
        ("9.flac", recorded(wave(300), "FLAC")[:-2000], "9.flac"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_named_or_skipped(tmp_path, load, refused, name, data, words):
    is_sound = name.endswith(("wav", "flac"))
    good = {f"{n}.wav": recorded(WAVES[n]) for n in range(3)} if is_sound else {f"{n}.png": PNGS[n] for n in range(3)}
    save_files(tmp_path, good | {name: data})
    refused(tmp_path, name, words)
    assert len(load(tmp_path, on_error="skip")["source_row"]) == 3


def test_a_damaged_row_of_a_column_is_named(tmp_path, refused):
    blobs = [*PNGS, PNGS[0][:-60]]
    parquet.write_table(pa.table({"image": blobs}), tmp_path / "a.parquet")
    refused(tmp_path / "a.parquet", "row 6 of image", "--dtype image=bytes")
    with pytest.raises(zl.ZarrloaderError, match="entry 6 of image"):
        zl.write({"image": blobs}, tmp_path / "r")
    assert everything(zl.write({"image": blobs}, tmp_path / "r", dtype={"image": "bytes"}), "image").tolist() == blobs


@pytest.mark.parametrize(
    "data", [PNGS[0], encoded(PICTURES[0], "JPEG"), encoded(PICTURES[0], "TIFF"), recorded(WAVES[0])], ids=range(4)
)
@pytest.mark.filterwarnings("ignore")
def test_what_passes_an_ingest_can_be_read(tmp_path, data):
    rng, outcomes = np.random.default_rng(0), set()
    for number in range(40):
        damaged = np.frombuffer(data, "u1").copy()
        damaged[rng.integers(4, 200, 2)] = rng.integers(256, size=2)
        try:
            repo = zl.ingest(save_files(tmp_path, {"a.png": damaged.tobytes()}) / "a.png", tmp_path / str(number))
        except zl.ZarrloaderError:
            outcomes.add("refused")
        else:
            assert len(everything(repo)["source_row"]) == 1
    assert outcomes == {"refused"}


def test_sounds_of_other_rates_and_channels(tmp_path, load, capsys):
    stereo = wave(1, channels=2)
    found = load(save_files(tmp_path, {"a.wav": recorded(WAVES[0]), "b.wav": recorded(stereo, rate=8000)}))
    same_samples(found["audio"], [WAVES[0], stereo])
    assert found["sample_rate"].tolist() == [16000, 8000] and "8,000 Hz in b.wav" in capsys.readouterr().err
    batch = next(iter(load.repo.loader(shuffle=False, max_length=220)))
    assert batch["audio"].shape == (2, 220, 2) and batch["audio_length"].tolist() == [200, 220]


def test_statistics_xarray_and_the_report_show_them_decoded(tmp_path):
    repo = zl.write({"image": PNGS, "audio": list(map(recorded, WAVES))}, tmp_path / "r")
    pixels = np.concatenate([each.reshape(-1, 3) for each in PICTURES])
    np.testing.assert_allclose(repo.stats("image").std, pixels.std(axis=0))
    same_samples(repo.to_xarray()["audio"].values, WAVES)
    repo.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "10 x 12 x 3" in page and "200 x 1" in page


def test_masks_that_would_not_lie_on_their_images_are_named(tmp_path):
    arrays = zl.write({"image": PNGS[:1], "mask": picture(0, ())[None]}, tmp_path / "b")
    arrays.loader()
    with pytest.warns(zl.ZarrloaderWarning, match="but not mask"):
        arrays.loader(image_size=(4, 4))


def test_a_fields_name_makes_a_mask_only_of_masks(tmp_path):
    expected = {"target_image": "rgb", "image_with_label": "rgb", "target": "pixels", "label_image": "pixels"}
    fields = zl.write(dict.fromkeys(expected, PNGS), tmp_path / "r").fields
    assert {name: fields[name].decoding for name in expected} == expected


def test_an_mp3_without_tags_is_a_sound_and_mono_is_heard_on_both_channels(tmp_path):
    data = {"mp3": [recorded(wave(99), "MP3")] * 2, "raw": [b"\xff\xfb" + bytes(9)] * 2}
    repo = zl.write(data | {"wav": [recorded(wave(0)), recorded(wave(0, 2))]}, tmp_path / "r")
    assert (repo.fields["mp3"].kind, repo.fields["raw"].kind) == ("audio", "bytes")
    (batch,) = repo.loader(shuffle=False)
    same_samples(batch["wav"], [wave(0).repeat(2, axis=1), wave(0, 2)])


def test_classes_and_masks_that_only_some_splits_have(tmp_path, load):
    files = {f"train/{label}/{n}.png": PNGS[n] for n, label in enumerate(["cat", "dog"])} | {"test/2.png": PNGS[2]}
    assert load(save_files(tmp_path / "a", files))["label"].tolist() == [None, "cat", "dog"]
    more = save_files(tmp_path / "a", {"test/3.png": PNGS[3]})
    repo = zl.ingest(more, load.repo.path, append=True)
    assert everything(repo, "label").tolist() == [None, "cat", "dog", None]
    assert repo.verify(sources=True) == []

    files = {f"{folder}/{n}.png": PNGS[n] for folder in ("train/images", "train/masks", "test/images") for n in (0, 1)}
    assert [mask is None for mask in load(save_files(tmp_path / "b", files))["masks"]] == [True, True, False, False]
    assert load.repo.verify(sources=True) == []
    assert len(next(iter(load.repo.loader("test", 2)))["images"]) == 2
