"""pyedflib writes the recordings, and reads them as they should come back."""

import gzip
import json
import random
import re
import shlex
import sys
import warnings
import zipfile
from contextlib import closing

import numpy as np
import pyedflib
import pytest
from typer.testing import CliRunner

import zarrloader as zl
from zarrloader.cli import app
from zarrloader.sources.dense import read_whole
from zarrloader.sources.edf import records
from zarrloader.sources.edf.header import with_each_channel
from zarrloader.sources.file import OpenSource, Source
from zarrloader.sources.registry import read_contents
from zarrloader.storage import open_storage

EEG = ("Fz", "Cz", "Pz")


def record(path, channels=EEG, seconds=4, rates=100, units="uV", annotations=(), limits=(-200, 300), plus=True):
    """Return each channel's values by its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_bdf, rng = path.suffix.lower() == ".bdf", np.random.default_rng(list(path.name.encode()))
    top = 2**23 if is_bdf else 2**15
    rates, units = (np.broadcast_to(each, len(channels)).tolist() for each in (rates, units))
    ranges = {"physical_min": limits[0], "physical_max": limits[1], "digital_min": -top, "digital_max": top - 1}
    with pyedflib.EdfWriter(str(path), len(channels), 2 * is_bdf + plus) as writer:
        writer.setPatientName("Lovelace")
        for number, (name, rate, unit) in enumerate(zip(channels, rates, units)):
            writer.setSignalHeader(number, {"label": name, "sample_frequency": rate, "dimension": unit, **ranges})
        if channels:
            writer.writeSamples([rng.integers(-top, top, seconds * rate, np.int32) for rate in rates], digital=True)
        for annotation in annotations:
            writer.writeAnnotation(*annotation)
    with pyedflib.EdfReader(str(path)) as reader:
        return {name: reader.readSignal(number) for number, name in enumerate(channels)}


def edit(path, old, new):
    assert old in (content := path.read_bytes()) and len(old) == len(new)
    path.write_bytes(content.replace(old, new))


def has_values(repo, row, written, channels=EEG, field="signal"):
    expected = np.stack([written[name] for name in channels], axis=1)
    np.testing.assert_allclose(repo[row][field], expected, 1e-7, 1e-9)


def channels_of(repo, field="signal"):
    return repo._store.axis_labels(repo.fields[field], "channel").tolist()


def refusal(*arguments, **options):
    with pytest.raises(zl.ZarrloaderError) as caught:
        zl.ingest(*arguments, **options)
    return str(caught.value)


def run_printed(message, containing):
    """The first such command, and in this process, which saves a second for each."""
    command = next(line for line in re.findall("zarrloader (ingest .*)", message) if containing in line)
    result = CliRunner().invoke(app, shlex.split(command))
    assert result.exit_code == 0, result.exception


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def to(tmp_path):
    return tmp_path / "repo"


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize(("ending", "dtype"), [("edf", "float32"), ("BDF", "float64")])
def test_a_recording_is_one_ragged_sample_in_physical_units(raw, to, ending, dtype, plus, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 2500)
    written = [record(raw / f"S00{number}.{ending}", seconds=7, plus=plus) for number in (1, 2)]
    repo = zl.ingest(raw, to)
    field = repo.fields["signal"]
    assert (field.shape, field.dtype, field.axes) == ((None, 3), dtype, ("time", "channel"))
    for row, values in enumerate(written):
        has_values(repo, row, values)
    assert (repo[1]["sample_rate"], repo[1]["subject"], repo[1]["id"]) == (100.0, "S002", "S002")
    assert repo.to_xarray().signal.attrs["units"] == "uV"
    batch = next(iter(repo.loader("all", 2, shuffle=False, features={"signal": {"channel": ["Pz"]}})))
    np.testing.assert_array_equal(batch["signal"][1], repo[1]["signal"][:, 2:])
    assert not any(b"Lovelace" in path.read_bytes() for path in to.rglob("*") if path.is_file())
    assert zl.ingest(raw, to).verify(sources=True) == []


def test_steps_that_float32_would_lose_make_the_field_float64(raw, to):
    written = record(raw / "a.edf", limits=(9000, 9001))
    np.testing.assert_allclose(zl.ingest(raw, to)[0]["signal"][:, 0], written["Fz"], 0, 1e-9)


def test_channels_are_joined_by_name_and_volts_are_converted_also_in_an_append(raw, to):
    record(raw / "S1.edf")
    second = record(raw / "S2.edf", ("Pz", "Fz", "Cz"), seconds=3)
    has_values(zl.ingest(raw, to), 1, second)
    third = record(raw / "S3.edf", ("Cz", "Pz", "Fz"), rates=50, units=("mV", "uV", "uV"))
    repo = zl.ingest(raw, to, append=True)
    has_values(repo, 2, third | {"Cz": third["Cz"] * 1000})
    assert repo[:]["sample_rate"].tolist() == [100, 100, 50]
    assert (channels_of(repo), repo[2]["subject"]) == (list(EEG), "S3")
    assert repo.verify(sources=True) == []


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"channels": ("Fz", "Pz")}, "lacks the channels 'Cz'"),
        ({"units": ("uV", "degC", "uV")}, "Cz is in 'degC'"),
        ({"rates": (100, 10, 100)}, "Fz, Pz at 100 Hz; Cz at 10 Hz"),
    ],
)
def test_recordings_that_do_not_fit_stop_with_commands_that_work(raw, to, odd, cause):
    record(raw / "S1.edf"), record(raw / "S2.edf")
    written = record(raw / "S3.edf", **odd)
    assert cause in (message := refusal(raw, to))
    run_printed(message, "signal=Fz,Pz")
    has_values(zl.open(to), 2, written, ("Fz", "Pz"))
    assert len(zl.ingest(raw, to, ignore="S3.edf", overwrite=True)) == 2 and "--ignore S3.edf" in message
    assert cause in refusal(raw / "S3.edf", to, append=True)


def test_an_append_drops_a_further_channel_only_when_told(raw, to):
    record(raw / "S1.edf")
    zl.ingest(raw, to)
    written = record(raw / "S2.edf", ("ECG", *EEG))
    run_printed(refusal(raw, to, append=True), "--field")
    has_values(zl.open(to), 1, written)


def test_sleep_edf_gives_a_field_for_each_rate(raw, to):
    channels = ("EEG Fpz-Cz", "EEG Pz-Oz", "Resp oro-nasal", "Temp rectal")
    for night in ("SC4001E", "SC4002E", "SC4011E"):
        written = record(raw / f"{night}0-PSG.edf", channels, rates=(100, 100, 1, 1), units=("uV", "uV", "", "DegC"))
        record(raw / f"{night}C-Hypnogram.edf", (), annotations=[(0, 30, "Sleep stage W")])
    message = refusal(raw, to)
    assert "Resp oro-nasal, Temp rectal at 1 Hz" in message and "no signals in SC4001EC-Hypnogram.edf" in message
    run_printed(message, "signal_1hz=")
    repo = zl.open(to)
    has_values(repo, 2, written, channels[:2])
    has_values(repo, 2, written, channels[2:], "signal_1hz")
    assert (repo[2]["sample_rate"], repo[2]["signal_1hz_sample_rate"], repo[2]["id"]) == (100, 1, "SC4011E0-PSG")
    assert channels_of(repo, "signal_1hz") == list(channels[2:])
    written = record(raw / "SC4012E0-PSG.edf", channels[::-1], rates=(1, 1, 100, 100), units=("DegC", "", "uV", "uV"))
    has_values(zl.ingest(raw, to, append=True), 3, written, channels[2:], "signal_1hz")


def test_paired_files_each_bring_their_rate_and_annotations(raw, to):
    for subject in "ab":
        record(raw / f"{subject}_eeg.edf")
        written = record(raw / f"{subject}_ecg.edf", ("I", "II"), rates=20, annotations=[(1, -1, "beat")])
    repo = zl.ingest(raw, to, fields={"eeg": "{subject}_eeg.edf", "ecg": "{subject}_ecg.edf::II"})
    has_values(repo, 1, written, ("II",), "ecg")
    assert (repo[1]["eeg_sample_rate"], repo[1]["ecg_sample_rate"], repo[1]["subject"]) == (100, 20, "b")
    assert "beat" in repo[1]["ecg_annotations"]


def test_repeated_and_dummy_channels_are_numbered(raw, to):
    record(raw / "chb01" / "chb01_01.edf", ("T8-P8", "-", "T8-P8", "-", "a,b"))
    assert channels_of(zl.ingest(raw, to)) == ["T8-P8", "-", "T8-P8#2", "-#2", "a;b"]


def test_biosemi_triggers_are_no_input(raw, to):
    written = record(raw / "a.bdf", (*EEG, "Status"), plus=False)
    repo = zl.ingest(raw, to)
    has_values(repo, 0, written)
    with pyedflib.EdfReader(str(raw / "a.bdf")) as reader:
        np.testing.assert_array_equal(repo[0]["status"][:, 0], reader.readSignal(3, digital=True))


@pytest.mark.parametrize("ending", ["edf", "bdf"])
def test_annotations_are_kept_whatever_their_text(raw, to, ending):
    record(raw / f"a.{ending}", annotations=[(2.5, 1, "two_lines"), (0.25, -1, "Ruhe ä"), (3, -1, "m_de")])
    edit(raw / f"a.{ending}", b"two_lines", b"two\nlines")
    edit(raw / f"a.{ending}", b"m_de", "müde".encode("latin-1"))
    found = [tuple(each.values()) for each in json.loads(zl.ingest(raw, to)[0]["annotations"])]
    assert found == [(0.25, None, "Ruhe ä"), (2.5, 1, "two\nlines"), (3, None, "müde")]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"4       1       ", b"-1      1,0     "),
        (b"-200    ", b"-200,0\0\0"),
        (b"uV ", "µV ".encode("latin-1")),
        (b"uV ", "µV".encode()),
        (b"EDF+C", b"EDF+D"),
    ],
)
def test_headers_as_people_write_them_give_the_same_values(raw, to, old, new):
    record(raw / "a.edf")
    written = record(raw / "b.edf")
    edit(raw / "b.edf", old, new)
    has_values(zl.ingest(raw, to), 1, written)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-10], "3 data records and part of another"),
        (lambda data: data[:-10].replace(b"4       1 ", b"-1      1 "), "part of another"),
        (lambda data: data.replace(b"4       1 ", b"3       1 "), "holds 4 data records, and its header counts 3"),
        (lambda data: data[:700], "truncated"),
        (lambda data: data.replace(b"EDF+C", b"EDF+D").replace(b"+3\x14", b"+9\x14"), "gaps of 6 s"),
        (lambda data: data.replace(b"+3\x14", b"?3\x14"), "does not begin with its time"),
        (lambda data: data.replace(b"-200    ", b"300     "), "no valid physical and digital range"),
        (lambda data: data.replace(b"100     ", b"99999999"), "limit of 256 MB"),
    ],
)
def test_a_recording_that_would_be_misread_is_refused(raw, to, change, cause):
    record(path := raw / "a.edf")
    path.write_bytes(change(path.read_bytes()))
    assert cause in (message := refusal(raw, to)) and "a.edf" in message


def test_recordings_in_a_bucket(raw, to, gcs):
    written = record(raw / "S1.bdf")
    gcs.put("recordings/S1.bdf", (raw / "S1.bdf").read_bytes())
    has_values(zl.ingest("gs://bucket/recordings", to), 0, written)


def test_compressed_and_archived_recordings(raw, to, tmp_path):
    written = [record(tmp_path / name) for name in ("S1.edf", "S2.bdf")]
    raw.mkdir()
    (raw / "S1.edf.gz").write_bytes(gzip.compress((tmp_path / "S1.edf").read_bytes()))
    with zipfile.ZipFile(tmp_path / "more.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "S2.bdf", "S2.bdf")
    repo = zl.ingest([raw, tmp_path / "more.zip"], to)
    rows = repo[:]["id"].tolist()
    has_values(repo, rows.index("S1"), written[0])
    has_values(repo, rows.index("S2"), written[1])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("sub-0{0}/ses-{1}/eeg/sub-0{0}_ses-{1}_eeg.edf", {"subject": "sub-02", "id": "sub-02_ses-2_eeg"}),
        ("S00{0}/S00{0}R0{1}.edf", {"subject": "S002", "id": "S002R02"}),
        ("SC40{0}{1}E0-PSG.edf", {"subject": "SC402", "id": "SC4022E0-PSG"}),
        ("rat0{0}/{1}.edf", {"subject": "rat02"}),
        ("class{1}/p{0}.edf", {"subject": "p2", "label": "class2"}),
        ("night_{0}_{1}.edf", {"id": "night_2_2"}),
    ],
)
def test_paths_give_subjects_and_ids(raw, to, path, fields):
    for numbers in ((1, 1), (1, 2), (2, 1), (2, 2)):
        record(raw / path.format(*numbers), seconds=1)
    row = zl.ingest(raw, to)[3]
    assert {name: row[name] for name in row.keys() & {"subject", "id", "label"}} == fields


def test_a_table_of_events_is_neither_samples_nor_labels(raw, to):
    record(raw / "S1.edf"), record(raw / "S2.edf")
    (raw / "events.csv").write_text("subject,onset,label\nS1,1,left\nS1,2,left\nS2,1,right\nS2,3,right\n")
    assert "zl.Patches(at=" in (message := refusal(raw, to)) and message.count("zarrloader ingest") == 1
    run_printed(message, "--ignore events.csv")
    assert len(repo := zl.open(to)) == 2 and "label" not in repo.fields


def test_the_extra_is_named(raw, to, monkeypatch):
    record(raw / "a.edf")
    monkeypatch.setitem(sys.modules, "edfio", None)
    assert "zarrloader[edf]" in refusal(raw, to)


def test_other_arrays_beside_recordings_are_paired_or_left_out(raw, to):
    for name in ("r1", "r2"):
        written = record(raw / f"{name}.edf")
        np.save(raw / f"{name}.npy", np.arange(5))
    assert "--field 'signal={id}.edf' --field 'y={id}.npy'" in refusal(raw, to)
    repo = zl.ingest(raw, to, fields={"signal": "{id}.edf", "y": "{id}.npy"})
    has_values(repo, 1, written)
    assert repo[1]["y"].tolist() == [0, 1, 2, 3, 4]


def test_inspect_lists_the_channels(raw):
    record(raw / "a.edf", rates=(100, 100, 1))
    shapes = {variable["name"]: variable["shape"] for variable in zl.inspect(raw)["variables"]}
    assert shapes == {"Fz": [400, 1], "Cz": [400, 1], "Pz": [4, 1], "annotations": []}


def test_any_bytes_in_a_header_or_annotation_give_values_or_our_error(raw):
    record(path := raw / "a.edf", ("Fz",), seconds=2, rates=2, annotations=[(1, 1, "x")])
    edit(path, b"EDF+C", b"EDF+D")
    original, rng, refusals = path.read_bytes(), random.Random(0), 0
    places = [place for place, byte in enumerate(original) if place > 180 and byte not in b" \0"]
    for _ in range(500):
        place, new = rng.choice(places), rng.choice([b"0", b"-", b"\xff", b"nan", b"1e99", b"9999", b"\0", b" "])
        path.write_bytes(original[:place] + new + original[place + len(new) :])
        source = Source(open_storage(raw), path.name, path.name, path.stat().st_size, "")
        try:
            with closing(OpenSource(source)) as file, file.reporting_damage(), warnings.catch_warnings(action="ignore"):
                for variable in with_each_channel(read_contents(source)):
                    read_whole(file, variable.data)
        except zl.ZarrloaderError:
            refusals += 1
    assert 50 < refusals < 450
