"""Each recipe of the manual, on files made from its sketch."""

import re

import numpy as np
import pandas as pd
import pytest

import zarrloader as zl
from tests.support import PROJECT
from tests.support.trees import save_tree

PAGE = (PROJECT / "docs/guides/recipes.md").read_text()
USUAL_COMMAND = re.findall(r"```sh\n(.*?)\n```", PAGE)[0]
RECIPES = re.findall(
    r"^## (.*?)\n\n```text\n(.*?)```\n\n(?:```sh\n(.*?)\n```\n\n)?Gives ([\d,]+) rows of (.*?)\.\s", PAGE, re.M | re.S
)


def parse_shape(text):
    return tuple(map(int, re.findall(r"\d+", text)))


def test_every_recipe_is_tried():
    assert len(RECIPES) == PAGE.count("\n## ")


@pytest.mark.parametrize(("sketch", "command", "rows", "fields"), [r[1:] for r in RECIPES], ids=[r[0] for r in RECIPES])
def test_it_gives_what_the_page_says(tmp_path, ingest, sketch, command, rows, fields):
    rng, files = np.random.default_rng(0), {}
    for path, variable, shape, dtype in re.findall(r"^([^\s:]+)(?:::(\S+))? +(.*) ([\w\[\]]+)$", sketch, re.M):
        values = rng.integers(1, 100, parse_shape(shape)).astype(dtype)
        files[path] = files.get(path, {}) | {variable: values} if variable else values
    for path in [path for path in files if path.endswith(".csv")]:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        pd.DataFrame(files.pop(path)).to_csv(tmp_path / path, index=False)
    save_tree(tmp_path, files)
    assert ingest(command or USUAL_COMMAND)[0] == 0, ingest.said
    repo = zl.open("data.zarr")
    expected = {name: parse_shape(shape) for name, shape in re.findall(r"`(\w+)`(?: \((.*?)\))?", fields)}
    assert {name: field.shape for name, field in repo.fields.items() if not name.startswith("source_")} == expected
    assert f"{len(repo):,}" == rows and repo.verify(sources=True) == []
