"""The schema and the examples in manifests/ agree with the code."""

import json

import jsonschema
import pytest

from tests.support.example_manifests import FOLDER, SPLITS, ingest_small
from zarrloader.manifest.model import json_schema


def test_the_schema_is_current_and_catches_mistakes():
    schema = json.loads((FOLDER / "schema.json").read_text())
    assert schema == json.loads(json_schema()), "run `make schema`"
    content = json.loads((FOLDER / "cells.json").read_text())
    with pytest.raises(jsonschema.ValidationError, match="stratfy"):
        jsonschema.validate(content | {"rules": [{"stratfy": "label"}]}, schema)


@pytest.mark.parametrize("name", SPLITS)
def test_an_example_replays_on_a_fresh_ingest(name, tmp_path):
    """The files were written once, so every Python and NumPy that runs this must agree with that one."""
    content = json.loads((FOLDER / f"{name}.json").read_text()) | {"$schema": "schema.json"}
    jsonschema.validate(content, json.loads((FOLDER / "schema.json").read_text()))
    replayed = json.loads(ingest_small(name, tmp_path).commit(content).export())
    assert (replayed["splits"], replayed["epochs"]) == (content["splits"], content["epochs"])
