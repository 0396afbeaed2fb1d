import html
import os
import re
import shlex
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


def text_of(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def findings_in(page):
    """Each problem's advice and command."""
    pattern = r'warn">\s*<strong>(.*?)</strong>\s*<p>(.*?)</p>\s*(?:<code>(.*?)</code>)?'
    return {text_of(problem): (text_of(advice), text_of(code)) for problem, advice, code in re.findall(pattern, page)}


def page_of(repo, folder):
    repo.report(folder / "report.html")
    return (folder / "report.html").read_text()


def scores_in(page):
    """Every figure that is called a mixing score, in sentences and in the last column of the table of splits."""
    table = page.partition("<h2>Splits</h2>")[2].partition("</table>")[0]
    in_table = re.findall(r">([\d.]+)</td>\s*</tr>", table) if "mixing score" in table else []
    return in_table + re.findall(r"mixing score (?:is )?(\d+\.\d+)", text_of(page))


def test_the_report_names_what_is_wrong(hostile):
    page = hostile[1].read_text()
    has_nan, is_constant = findings_in(page)
    assert has_nan.endswith("has NaN in 1 of 30 features (index 9), among the 400 rows examined.")
    assert "is constant in 1 of 30 features (index 4)" in is_constant
    for words in ("Store order", "A true shuffle", "default@2", "Every row was examined"):
        assert words in page


def test_every_finding_has_advice_and_none_is_dropped(tmp_path):
    image = np.random.default_rng(0).random((40, 4, 4))
    image[0, 1, 2] = np.inf
    constants = {f"c{number}": np.ones(40) for number in range(12)}
    np.savez(tmp_path / "a.npz", image=image, label=["cat"] * 39 + ["dog"], weight=[np.nan, *range(39)], **constants)
    (tmp_path / "b.npz").write_bytes(b"PK\3\4 and no more")
    repo = zl.ingest(tmp_path, tmp_path / "repo", on_error="skip")
    repo.manifest().move(rows="0-9", to="test")
    page = page_of(repo, tmp_path)
    findings = findings_in(page)
    assert len(findings) == 16 and "<summary>4 more</summary>" in page
    for problem, advice in {
        "b.npz was skipped at ingest": "--append",
        "test has no rows whose label is dog": "--stratify label. That needs a row for each split",
        "image has infinite values in 1 of 16 features (index [1, 2])": "numpy.clip",
        "weight has NaN, among": "numpy.nan_to_num",
        "c11 is constant, among": "standardise",
    }.items():
        (found,) = [found for found in findings if found.startswith(problem)]
        assert advice in findings[found][0]
    assert re.search(r"Row 0, label cat\. Values from [\d.]+ to [\d.]+\. Red marks NaN or infinity\.", page)


def test_a_small_split_has_the_one_score_that_split_prints(tmp_path):
    repo = zl.write({"x": np.arange(1200.0), "label": np.arange(1200) // 300}, tmp_path / "repo")
    score = repo.split({"train": 0.8, "test": 0.2}).summary()["splits"]["train"]["mixing"]
    page = page_of(repo, tmp_path)
    assert scores_in(page) == [f"{score:.2f}"] * 2
    assert "This split is small enough to get a true shuffle" in page and ">not shuffled<" in page


def test_poor_mixing_has_one_score_and_a_command_that_cures_it(tmp_path):
    x = np.random.default_rng(0).random((20_000, 100), "f4")
    repo = zl.write({"x": x, "label": np.arange(20_000) // 500}, tmp_path / "my data.zarr")
    score = repo.split(window="1MB").summary()["splits"]["all"]["mixing"]
    page = page_of(repo, tmp_path)
    assert scores_in(page) == [f"{score:.2f}"] * 3 and "Batches mix worse" in page and "\\n" not in page

    ((_, command),) = findings_in(page).values()
    _, _, source, _, copy, option = shlex.split(command)
    assert (source, option) == (repo.path, "--shuffle")
    shuffled = zl.ingest(source, copy, shuffle=True)
    shuffled.split(window="1MB")
    page = page_of(shuffled, tmp_path)
    assert not findings_in(page) and "about as well as in a true shuffle" in page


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
    assert scores_in(page) == ["1.00"] and "Row 0. Every value is 0." in page


def test_a_large_store_is_sampled_and_the_report_says_so(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).random((40_000, 50)))
    monkeypatch.setattr(report, "_SAMPLED_BYTES", 1 << 20)
    zl.ingest(tmp_path / "a.npy", tmp_path / "repo").report(tmp_path / "r.html")
    assert "Only a sample was examined" in (page := (tmp_path / "r.html").read_text()) and ">2,560<" in page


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
