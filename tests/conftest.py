import functools
import gc
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

import zarrloader as zl
from tests.support import PROJECT, everything, loopback, small_ingest, write_parts
from tests.support.fake_gcs import FakeGcs
from tests.support.mounts import refuse_links_and_locks

loopback.confine()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
os.fsync = os.fstat  # flushing only slows a test down; storage/test_durability.py puts it back and checks it

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the frameworks. The garbage collector would go over their million objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A repository that tests only read, and its arrays: 1,200 rows, several shards, several windows."""
    folder = tmp_path_factory.mktemp("built")
    arrays = write_parts(folder / "raw", sparse=True)
    repo = small_ingest(folder / "raw", folder / "repo")
    repo.split({"train": 0.8, "test": 0.2}, stratify="label", window="40KB", lanes=4)
    return repo, arrays


@pytest.fixture
def repo(built, tmp_path):
    """A copy of that repository to change."""
    return zl.open(shutil.copytree(built[0].path, tmp_path / "repo"))


@pytest.fixture
def gcs(monkeypatch):
    server = FakeGcs()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    yield server
    server.stop()


@contextmanager
def _outside_server(program, *arguments):
    path = PROJECT / ".venv-servers" / "bin" / program
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is installed by `make test`")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [path, *(argument.format(port=port) for argument in arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def moto_url():
    with _outside_server("moto_server", "-H", "127.0.0.1", "-p", "{port}") as url:
        urllib.request.urlopen(urllib.request.Request(f"{url}/bucket", method="PUT")).close()
        yield url


@pytest.fixture(scope="session")
def botocore_loader():
    """Each client would parse botocore's descriptions of the services again, which takes longer than its requests."""
    from botocore.loaders import create_loader

    return functools.cache(create_loader)


@pytest.fixture
def s3(moto_url, botocore_loader, monkeypatch):
    monkeypatch.setattr("botocore.session.create_loader", botocore_loader)
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)


@pytest.fixture
def emulator(monkeypatch):
    arguments = "start", "-H", "127.0.0.1", "--port", "{port}", "--in-memory", "--default-bucket", "bucket"
    with _outside_server("gcp-storage-emulator", *arguments) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        yield


@pytest.fixture(params=["local", "mount", "gcs", "s3"])
def place(request, tmp_path, monkeypatch):
    """An empty folder or bucket prefix, of each kind of storage in turn."""
    if request.param == "mount":
        refuse_links_and_locks(monkeypatch.setattr)
    if request.param in ("local", "mount"):
        return str(tmp_path / "place")
    request.getfixturevalue(request.param)
    return f"{'gs' if request.param == 'gcs' else 's3'}://bucket/{tmp_path.parent.name}/{tmp_path.name}"


@pytest.fixture
def load(tmp_path_factory):
    """Ingest, and give every field's values."""
    folder, numbers = tmp_path_factory.mktemp("repos"), itertools.count()

    def ingest(sources, **options):
        ingest.repo = zl.ingest(sources, folder / str(next(numbers)), **options)
        return everything(ingest.repo)

    return ingest


@pytest.fixture
def refused(tmp_path_factory):
    """Expect an ingest to fail with all these words, and to leave nothing behind."""

    def check(sources, *words, **options):
        target = tmp_path_factory.mktemp("refused") / "repo"
        with pytest.raises(zl.ZarrloaderError) as error:
            zl.ingest(sources, target, **options)
        assert all(word in str(error.value) for word in words), error.value
        assert not target.exists()

    return check
