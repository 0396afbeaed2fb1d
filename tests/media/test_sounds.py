"""A sound comes whole or is refused."""

import io
import struct

import numpy as np
import pytest
import soundfile

import zarrloader as zl
from tests.support.uneven import save_files
from zarrloader.media import sounds
from zarrloader.media.errors import NotRead

#: Noise takes many bits and a tone few, so the first frame of an MP3 gives too short an estimate.
SOUND = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000), np.sin(np.arange(56000) / 20) / 10])
FORMATS = {
    "WAV": {},
    "RF64": {},
    "AIFF": {},
    "FLAC": {},
    "OGG": {},
    "OPUS": {"format": "OGG", "subtype": "OPUS"},
    "MP3": {},
}
TAG = b"ID3\3\0\0\0\0\0\x20" + b"\xff\xfb\x90\0" * 8


def encoded(kind, rate=48000, channels=1, **options):
    file = io.BytesIO()
    soundfile.write(
        file, np.tile(SOUND[:, None], channels), rate, **{"format": kind, **FORMATS.get(kind, {})}, **options
    )
    return file.getvalue()


def by_soundfile(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def whole(data):
    return sounds.decode(data, sounds.check(data)[0])


def without_xing(data):
    return data[data.index(data[:2], 40) :]


@pytest.mark.parametrize("kind", FORMATS)
def test_joined_files_come_whole_or_are_refused(kind):
    data = encoded(kind)
    np.testing.assert_array_equal(whole(data), by_soundfile(data))
    if kind in ("WAV", "RF64", "AIFF"):
        with pytest.raises(NotRead):
            sounds.check(data * 2)
        return
    np.testing.assert_allclose(whole(data * 3), np.tile(by_soundfile(data), (3, 1)), atol=1e-6)
    with pytest.raises(NotRead, match="different rates"):
        sounds.check(data + encoded(kind, 16000))


@pytest.mark.parametrize("kind", [*FORMATS, "NIST", "AU"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.99])
def test_cut_files_are_refused(kind, share):
    data = encoded(kind)
    with pytest.raises(ValueError, match="cut short|damaged|cannot open"):
        sounds.check(data[: int(len(data) * share)])


def test_an_ogg_that_lacks_whole_pages_is_refused():
    data = encoded("OPUS")
    pages = data.split(b"OggS")
    for kept in (pages[:-1], pages[:-2] + pages[-1:]):
        with pytest.raises(ValueError, match="cut short|damaged|cannot open"):
            sounds.check(b"OggS".join(kept))


@pytest.mark.parametrize(("rate", "channels"), [(44100, 1), (48000, 2), (22050, 2), (8000, 1)])
def test_an_mp3_without_a_xing_frame_comes_whole(rate, channels):
    data = encoded("MP3", rate, channels)
    bare = without_xing(data)
    found, start = whole(TAG + bare + b"TAG" + bytes(125)), by_soundfile(bare)
    assert len(start) < len(SOUND) <= len(found)
    np.testing.assert_allclose(found[: len(start)], start, atol=1e-6)
    # LAME and the decoder together delay the sound by so many frames, which only the Xing frame tells.
    np.testing.assert_allclose(found[1105 : 1105 + len(SOUND)], by_soundfile(data), atol=1e-6)
    with pytest.raises(ValueError, match="cut short"):
        sounds.check(bare[:-5])


def test_mp3s_with_tags_between_them_come_whole():
    data = encoded("MP3")
    bare = without_xing(data)
    assert len(whole(TAG + data + b"TAG" + bytes(125) + TAG + data)) == 2 * len(SOUND)
    assert len(whole(data + TAG + bare)) == len(SOUND) + len(whole(bare))
    assert len(whole(bare + TAG + data)) >= 2 * len(SOUND)


def test_a_constant_bitrate_needs_no_xing_frame():
    bare = without_xing(encoded("MP3", bitrate_mode="CONSTANT", compression_level=0.5))
    np.testing.assert_allclose(whole(bare), by_soundfile(bare), atol=1e-6)


def test_a_wav_whose_header_was_not_finished():
    data = encoded("WAV")

    def with_size(size):
        return (
            data[:4] + struct.pack("<I", min(size + 36, 2**32 - 1)) + data[8:40] + struct.pack("<I", size) + data[44:]
        )

    for healthy in (with_size(0), with_size(2**32 - 1), data + b"LIST\0\x20\0\0" + b"x" * 8192, data + b"stray"):
        np.testing.assert_array_equal(whole(healthy), by_soundfile(data))
    with pytest.raises(NotRead, match="only a part"):
        sounds.check(with_size(2000))


def test_a_store_gives_joined_sounds_whole(tmp_path):
    data = encoded("OGG")
    repo = zl.ingest(save_files(tmp_path / "d", {"a.ogg": data * 2}), tmp_path / "r")
    expected = np.tile(by_soundfile(data), (2, 1))
    np.testing.assert_array_equal(repo[0]["audio"], expected)
    for most in (100, 70000):
        np.testing.assert_array_equal(next(iter(repo.loader(max_length=most)))["audio"][0], expected[:most])
