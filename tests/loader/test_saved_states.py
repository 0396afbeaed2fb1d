"""States of formats 1 and 2 bring their own shuffle, and their own limit, balance, sequence and where.

``fixtures/states-2`` is never written again. ``expected.json`` has each loader's state after one batch of epoch 1, and
the rows of the three passes that followed it then. In a mix, a row has 1000 times its source's number added.
"""

import json
import pickle

import pytest

import zarrloader as zl
from tests.loader.saved_states import FIXTURE, LOADERS, MIXES, loader_for

EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
#: What the calls that are refused today need.
NEEDED = {"files": {"series": False}, "irregular": {"gaps": True}}


def one_pass(batches):
    return [row for batch in batches for row in (batch["_row"] + 1000 * batch.get("_source", 0)).tolist()]


def resumed(name, state):
    loader = loader_for(name, **NEEDED.get(name, {}))
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("name", [*LOADERS, *MIXES])
def test_a_run_goes_on_through_later_epochs_saves_and_pickles(name):
    first, second, third = EXPECTED[name]["passes"]
    loader = resumed(name, EXPECTED[name]["state"])
    assert one_pass(loader) == first
    head = one_pass([next(iter(loader))])
    loader = resumed(name, loader.state_dict())
    assert head + one_pass(loader) == second
    assert one_pass(pickle.loads(pickle.dumps(loader))) == third


@pytest.mark.parametrize("name", [name for name in [*LOADERS, *MIXES] if name not in NEEDED])
def test_a_new_run_has_other_rows_and_its_state_brings_those_back(name):
    new = loader_for(name)
    new.set_epoch(2)
    loader = resumed(name, EXPECTED[name]["state"])
    one_pass(loader)
    loader.load_state_dict(new.state_dict())
    assert one_pass(loader) == one_pass(new) != EXPECTED[name]["passes"][1]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("predict", {"shuffle": False}, "shuffle=True"), ("groups", {"series": "station"}, "series=station")],
)
def test_an_argument_that_contradicts_the_state_is_refused(name, options, words):
    with pytest.raises(zl.ZarrloaderError, match=words):
        loader_for(name, **options).load_state_dict(EXPECTED[name]["state"])
