import os
import shutil

import numpy as np
import pytest

import zarrloader as zl
from tests.support import run
from zarrloader.explore import report

HOSTILE = ["<script>alert(1)</script>", "[bold]", '"><img src=//127.0.0.1:9/x>', "\x1b[31mred"]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("hostile"), np.random.default_rng(0)
    x = rng.random((400, 30))
    x[:, 4], x[7, 9] = 1, np.nan
    arrays = {"image": rng.random((400, 8, 8, 3)), "counts": np.eye(400, 90, dtype="i4"), "[red]<b>": x}
    np.savez(folder / "<i>.npz", label=np.repeat(HOSTILE, 100), **arrays)
    repo = zl.ingest(folder / "<i>.npz", folder / "<u>[blue]")
    repo.split({HOSTILE[0]: 0.2, "train": 0.8}, message=HOSTILE[2])
    repo.report(folder / "report.html")
    return repo, folder / "report.html"


def test_the_report_names_what_is_wrong(hostile):
    page = hostile[1].read_text()
    for words in (
        "has NaN in 1 feature",
        "is constant in 1 feature",
        "Store order",
        "A true shuffle",
        "default@2",
        "nothing was sampled",
    ):
        assert words in page


def test_users_text_stays_text(hostile):
    repo, path = hostile
    for view in (repo, repo.manifest(), repo.loader(HOSTILE[0])):
        assert not any(tag in view._repr_html_() for tag in ("<script", "<img", "<u>")) and "&lt;" in view._repr_html_()
    assert "<script" not in path.read_text()
    shown = run("-m", "zarrloader", "manifest", "show", repo.path).stdout
    assert "[bold]" in shown and "<script>" in shown and "\\x1b[31mred" in shown and "\x1b" not in shown


def test_without_a_label_it_shows_how_files_mix_and_lists_short_vectors(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", x=np.zeros((50, 20)), y=np.full((50, 2), [0.25, number]))
    zl.ingest(tmp_path, tmp_path / "repo").report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "coloured by source_file" in page and ">0.25, 1<" in page


def test_a_large_store_is_sampled_and_the_report_says_so(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).random((40_000, 50)))
    monkeypatch.setattr(report, "_SAMPLED_BYTES", 1 << 20)
    zl.ingest(tmp_path / "a.npy", tmp_path / "repo").report(tmp_path / "r.html")
    assert "Sampled: runs of rows" in (page := (tmp_path / "r.html").read_text()) and ">2,560<" in page


@pytest.mark.frameworks
def test_it_loads_in_chromium_without_an_error_or_a_request(hostile):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[*flags, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda item: events.append(getattr(item, "url", item)))
        page.goto(hostile[1].as_uri())
        assert HOSTILE[0] in page.inner_text("body")
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == 9
        browser.close()
    assert [event for event in events if not str(event).startswith("data:")] == [hostile[1].as_uri()]
