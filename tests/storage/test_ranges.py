"""Reads through obstore, and what happens when they fail."""

import datetime
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import zarrloader as zl
from tests.storage.test_buckets import URL, epoch, remote  # noqa: F401
from tests.support import run, small_ingest, write_parts
from tests.support.web_server import WebServer
from zarrloader.storage import open_storage, ranges, requests
from zarrloader.storage.base import ByteRange

pytestmark = pytest.mark.usefixtures("remote")


def through_fsspec(gcs):
    return len(gcs.downloads("/c/")) - len(gcs.xml_requests)


def test_an_epoch_goes_through_obstore(gcs, built):
    assert epoch(zl.open(URL)) == epoch(built[0])
    assert gcs.xml_requests and through_fsspec(gcs) == 0


def test_ranges_of_several_objects_on_each_kind_of_server(s3, tmp_path):
    data = np.random.default_rng(0).bytes(5000)
    (tmp_path / "a b%20#").write_bytes(data), (tmp_path / "c").write_bytes(data[::-1])
    web = WebServer(tmp_path)
    web.query = "signature=a%2Fb"
    wanted = [ByteRange("a b%20#", at, at + 100) for at in range(0, 4900, 200)] + [ByteRange("c", 7, 9)]
    expected = [data[start:stop] for _, start, stop in wanted[:-1]] + [data[::-1][7:9]]
    for url in ("gs://bucket/ranges", f"s3://bucket/{tmp_path.name}"):
        storage = open_storage(url)
        for path in tmp_path.iterdir():
            storage.write(path.name, path.read_bytes())
        assert list(map(bytes, storage.try_ranges(wanted))) == expected
        assert storage.try_ranges([ByteRange("missing", 0, 1), wanted[-1]])[0] is None
    (tmp_path / "d e").write_bytes(data)
    (found,) = open_storage(f"{web.url}/?{web.query}").try_ranges([ByteRange("d%20e", 3, 8)])
    assert bytes(found) == data[3:8]
    web.shutdown()


@pytest.mark.parametrize("fault", [429, 503, 403, 404, "wrong ranges", "cut"])
def test_failed_replies_change_nothing(gcs, built, fault):
    failing = iter([True, False, True, True, True, True, False] * 2)
    if isinstance(fault, int):
        gcs.refuse_xml = lambda name: fault if next(failing, False) else None
    gcs.wrong_ranges, gcs.faults = 0.1 * (fault == "wrong ranges"), 0.05 * (fault == "cut")
    assert epoch(zl.open(URL)) == epoch(built[0])


def test_a_stalled_reply_is_fetched_again(gcs, built, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE", 3)
    gcs.stalls = 4
    assert epoch(zl.open(URL)) == epoch(built[0])
    assert gcs.stalls == 0


def test_a_server_without_the_xml_paths_is_soon_left_alone(gcs, built, monkeypatch, capsys):
    monkeypatch.setattr(ranges, "_MOST_FAILURES", 2)
    gcs.refuse_xml = lambda name: 400
    repo = zl.open(URL)
    assert epoch(repo) == epoch(built[0])
    gcs.xml_requests.clear()
    epoch(repo)
    assert gcs.xml_requests == []
    assert capsys.readouterr().err.count("slower driver") == 1


def test_an_option_that_obstore_would_not_heed_leaves_reads_to_the_driver(gcs, built):
    options = {"session_kwargs": {"headers": {"X-Team": "vision"}}}
    assert epoch(zl.open(URL, storage_options=options)) == epoch(built[0])
    assert gcs.xml_requests == []


def test_the_drivers_token_is_used_and_renewed(gcs, monkeypatch):
    from google.auth import credentials

    class Counting(credentials.Credentials):
        def refresh(self, request):
            self.token = str(int(self.token or 0) + 1)
            self.expiry = datetime.datetime(2100, 1, 1)

    monkeypatch.setattr(ranges, "_RENEWAL_SECONDS", 0)
    token = Counting()
    storage = open_storage(URL, {"token": token, "requester_pays": "payer"})
    for _ in range(2):
        storage.try_ranges([ByteRange("zarr.json", 0, 1)])
        token.expiry = datetime.datetime(2000, 1, 1)
    sent = [(headers["Authorization"], headers["x-goog-user-project"]) for headers in gcs.xml_requests]
    assert sent == [("Bearer 1", "payer"), ("Bearer 2", "payer")]


def test_a_shard_that_an_append_replaces_under_a_loader(tmp_path):
    arrays = write_parts(tmp_path, 300, 2)
    repo = small_ingest(tmp_path / "part_0.npz", "gs://bucket/growing")
    repo.read(slice(None))  # so that it knows the indexes of the shorter shards
    small_ingest(tmp_path, "gs://bucket/growing", append=True)
    (batch,) = repo.loader(batch_size=len(repo), shuffle=False, manifest="default@1")
    np.testing.assert_array_equal(batch["x"], arrays["x"][: len(repo)])


def test_every_request_goes_through_a_proxy(gcs, built):
    """The bucket's own address is a closed port, and the server stands in for the proxy."""
    code = f"import zarrloader as zl; print(sum(len(batch['x']) for batch in zl.open({URL!r}).loader('train')))"
    settings = {"STORAGE_EMULATOR_HOST": "http://127.0.0.1:9", "no_proxy": "", "NO_PROXY": ""}
    settings |= {"http_proxy": gcs.url, "HTTP_PROXY": gcs.url}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, timeout=50)
    assert done.stdout == b"960\n"
    assert gcs.xml_requests and through_fsspec(gcs) == 0


@pytest.mark.parametrize("parent", ["repo.manifest()", "list(repo.loader('train'))"])
def test_a_forked_child_reads_whatever_its_parent_did(gcs, parent):
    code = (
        f"import os, zarrloader as zl\nrepo = zl.open({URL!r}); {parent}\n"
        "if os.fork() == 0: print(sum(len(b['x']) for b in repo.loader('train')), flush=True); os._exit(0)\n"
        "os.wait()"
    )
    done = run("-W", "ignore", "-c", code)
    assert (done.stdout, done.stderr) == ("960\n", "")
    assert (through_fsspec(gcs) == 0) == (parent == "repo.manifest()")


def test_ctrl_c_ends_a_stalled_read(gcs):
    gcs.stalls = 10_000
    code = f"import zarrloader as zl; list(zl.open({URL!r}).loader('train'))"
    process = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)
    while gcs.stalls == 10_000 and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=50)[1].endswith("KeyboardInterrupt\n")


def test_a_refusal_for_a_moment_gives_no_older_manifest(gcs):
    lapse = iter([True])

    def refuse(method, name):
        is_lapse = name.endswith("000002.json") and next(lapse, False)
        return 403 if is_lapse or name not in gcs.objects else None

    gcs.refuse = refuse
    assert zl.open(URL).manifest().version == 2


def test_credentials_that_lapse_give_no_older_manifest(gcs):
    repo, asked = zl.open(URL), []

    def refuse(method, name):
        asked.append(name)
        return 403 if name not in gcs.objects or any(each.endswith("000002.json") for each in asked) else None

    gcs.refuse = refuse
    with pytest.raises(zl.ZarrloaderError, match="was refused"):
        repo.manifest()


def test_the_cache_holds_chunks_across_the_edges_of_its_segments(gcs, tmp_path):
    values = np.random.default_rng(0).integers(0, 1000, (9000, 200))
    texts = [f"row {number}" for number in range(len(values))]
    root = Path(zl.write({"x": values, "text": texts}, tmp_path / "local").path)
    for path in filter(Path.is_file, root.rglob("*")):
        gcs.put(f"large/{path.relative_to(root)}", path.read_bytes())
    repo = zl.open("gs://bucket/large", cache_dir=tmp_path / "cache")
    repo.read(np.arange(0, len(values), 700))
    repo.read(slice(None))
    gcs.log.clear()
    again = zl.open("gs://bucket/large", cache_dir=tmp_path / "cache").read(slice(None))
    np.testing.assert_array_equal(again["x"], values)
    assert again["text"].tolist() == texts
    assert gcs.downloads("/c/") == []
    cached = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*-*-*"))
    assert cached <= sum(path.stat().st_size for path in root.rglob("c/**/*") if path.is_file())
