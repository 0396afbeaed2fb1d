"""URLs as people give them: on the web, signed, on Azure, as file:// and chained."""

import datetime
import json
import os
import shutil

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import zarrloader as zl
from tests.support import everything, rows_of, run, same_bits, write_parts
from tests.support.web_server import WebServer
from zarrloader.storage import open_storage

SIGNATURE = "X-Goog-Credential=me%40x%2F2026&X-Goog-Signature=SECRET%2Bab/c.d%3D"


@pytest.fixture
def web(tmp_path):
    server = WebServer(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def stored_bytes(repo):
    storage = open_storage(repo.path)
    names = json.dumps([repo.categories("source_file"), repo.info()]).encode()
    return names + b"".join(map(storage.read, storage.list()))


@pytest.mark.parametrize("query", ["", SIGNATURE])
def test_a_repository_on_a_web_server(repo, built, web, query):
    for row in range(4):
        repo.manifest().exclude(rows=[row])
    web.query = query
    remote = zl.open(f"{web.url}/repo{'?' * bool(query)}{query}")
    assert (remote.path, remote.manifest().version, remote.verify()) == (f"{web.url}/repo", 6, [])
    same_bits(everything(remote, "counts"), built[1]["counts"])
    assert rows_of(remote.loader("train", return_rows=True)) == repo.manifest().order("train").tolist()
    assert list(remote.info()["manifests"]) == ["default"]
    with pytest.raises(zl.ZarrloaderError, match="for reading only"):
        remote.split({"a": 0.5, "b": 0.5}, replace=True)
    with pytest.raises(zl.ZarrloaderError, match="no zarrloader repository"):
        zl.open(f"{web.url}/other{'?' * bool(query)}{query}")


def test_a_server_that_ignores_ranges_is_named(repo, web):
    web.has_ranges = False
    with pytest.raises(zl.ZarrloaderError, match="ignores Range"):
        list(zl.open(f"{web.url}/repo").loader("train"))


def test_no_secret_of_a_source_reaches_the_store_or_a_message(web, tmp_path, capsys):
    np.save(tmp_path / "a b.npy", np.arange(12.0).reshape(4, 3))
    np.save(tmp_path / "c.npy", np.ones((4, 3)))
    (tmp_path / "labels.csv").write_text("file,label\nc.npy,dog\n")
    web.query = SIGNATURE
    url = web.url.replace("//", "//me:SECRET@")
    repo = zl.ingest([f"{url}/a%20b.npy?{SIGNATURE}", f"{url}/c.npy?{SIGNATURE}"], tmp_path / "repo")
    assert repo.categories("source_file") == ["a%20b.npy", "c.npy"] and everything(repo, "x").sum() == 78
    labelled = zl.ingest(f"{url}/c.npy?{SIGNATURE}", tmp_path / "labelled", labels=f"{url}/labels.csv?{SIGNATURE}")
    assert labelled.categories("label") == ["dog"]

    web.query = "signed=again"
    assert len(zl.ingest(f"{url}/c.npy?signed=again", repo.path, append=True)) == 8
    said = capsys.readouterr().err
    for source in (f"{url}/c.npy?{SIGNATURE}", f"{url}/none.npy?signed=again", "az://box/c.npy?sv=1&sig=SECRET"):
        said += run("-m", "zarrloader", "ingest", source, "--to", tmp_path / "no", status=1 + ("az:" in source)).stderr
    with pytest.raises(zl.ZarrloaderError, match="is a URL") as error:
        zl.ingest(tmp_path / "c.npy", tmp_path / "no", fields={"x": f"{url}/c.npy?{SIGNATURE}::x"})
    said += str(error.value)
    with pytest.raises(zl.ZarrloaderError, match="for reading only"):
        zl.ingest(tmp_path / "c.npy", f"{url}/new")
    assert "no file at" in said and "valid signature" in said and "sas_token" in said
    assert b"SECRET" not in stored_bytes(repo) + stored_bytes(labelled) + said.encode()


def test_a_changed_source_is_noticed_where_the_server_gives_no_version(web, tmp_path):
    web.has_versions = False
    np.save(tmp_path / "a.npy", np.zeros((4, 3)))
    repo = zl.ingest(f"{web.url}/a.npy", tmp_path / "repo")
    assert len(zl.ingest(f"{web.url}/a.npy", repo.path, append=True)) == 4 and repo.verify(sources=True) == []
    np.save(tmp_path / "a.npy", np.ones((4, 3)))
    with pytest.raises(zl.ZarrloaderError, match="has changed since"):
        zl.ingest(f"{web.url}/a.npy", repo.path, append=True)


def test_file_urls_are_decoded(tmp_path):
    arrays = write_parts(tmp_path / "my däta #1", 20, 2)
    repo = zl.ingest((tmp_path / "my däta #1").as_uri(), (tmp_path / "a repo").as_uri())
    assert repo.path == str(tmp_path / "a repo")
    same_bits(everything(zl.open((tmp_path / "a repo").as_uri().replace("//", "//localhost")), "x"), arrays["x"])
    shutil.move(repo.path, tmp_path / "100%25")
    assert len(zl.open(f"file://{tmp_path}/100%25")) == 20


@pytest.mark.parametrize("url", ["simplecache::gs://bucket/r", "zip://r::/a.zip", "zip::s3://b/a.zip", "filecache::/r"])
def test_chained_urls_are_refused_by_name(url, tmp_path):
    for attempt in (lambda: zl.open(url), lambda: zl.ingest(url, tmp_path / "repo")):
        with pytest.raises(zl.ZarrloaderError, match="Chained fsspec URLs"):
            attempt()


class LikeAzure(MemoryFileSystem):
    """With adlfs's URLs, and its words for an object's version."""

    protocol = "abfs"
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        container, at, rest = path.removeprefix("abfs://").partition("@")
        return "/" + (f"{container}/{rest.partition('/')[2]}" if at else container).strip("/")

    def _as_azure(self, info, quote):
        tag = f"{quote}{hash(self.store[info['name']].getvalue())}{quote}" if info["type"] == "file" else None
        own = {key: info[key] for key in ("name", "size", "type")}
        return own | {"etag": tag, "last_modified": datetime.datetime(2026, 1, 1)}

    def info(self, path, **options):
        return self._as_azure(super().info(path), '"')

    def find(self, path, **options):
        return {name: self._as_azure(info, "") for name, info in super().find(path, **options).items()}


def test_azure_urls_keep_their_container_and_notice_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fsspec, "get_filesystem_class", {"abfs": LikeAzure}.get)
    root = "abfs://box@account.dfs.core.windows.net/raw"
    for value in (0.0, 1.0):
        np.save(tmp_path / "a.npy", np.full((4, 3), value))
        LikeAzure().pipe_file("/box/raw/a.npy", (tmp_path / "a.npy").read_bytes())
        if not value:
            assert zl.ingest(root, tmp_path / "repo").info()["source_root"] == root
            assert len(zl.ingest(f"{root}/a.npy", tmp_path / "repo", append=True)) == 4
    with pytest.raises(zl.ZarrloaderError, match="box@account.*has changed since"):
        zl.ingest(root, tmp_path / "repo", append=True)


def test_gs_gets_the_class_without_a_grpc_channel_under_default_settings():
    """Only classes are looked at, so nothing connects."""
    settings = {name: value for name, value in os.environ.items() if name != "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"}
    code = (
        "import gcsfs; from zarrloader.storage.connection import driver_of;"
        "print([driver_of(name) is gcsfs.core.GCSFileSystem for name in ('gs', 'gcs')])"
    )
    assert run("-c", code, env=settings).stdout == "[True, True]\n"
