"""Whatever a function of the user's raises reaches the user."""

import numpy as np
import pytest

import zarrloader as zl

FUNCTIONS = ["transform", "sample_transform", "augment"]


def failing_at(row, error):
    def function(values, rng=None):
        if row in np.atleast_1d(values["x"]):
            raise error
        return values

    return function


def messages_of(error):
    """Its own, and those of the errors that caused it."""
    return "" if error is None else f"{error!r} {error} {messages_of(error.__cause__)}"


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return zl.write({"x": np.arange(20)}, tmp_path_factory.mktemp("numbers") / "r")


@pytest.mark.parametrize("error", [StopIteration, GeneratorExit, IndexError, SystemExit])
@pytest.mark.parametrize("option", FUNCTIONS)
@pytest.mark.parametrize("mixed", [False, True])
def test_an_error_comes_in_place_of_its_batch(numbers, mixed, option, error):
    loader = numbers.loader(batch_size=5, shuffle=False, **{option: failing_at(12, error("mine"))})
    batches = []
    with pytest.raises(BaseException) as raised:  # noqa: B017
        batches.extend(batch["x"].tolist() for batch in (zl.mix({"only": loader}) if mixed else loader))
    assert f"{error.__name__}('mine')" in messages_of(raised.value)
    assert batches == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_stop_iteration_comes_out_of_a_worker_process(numbers):
    loader = numbers.loader(batch_size=5, processes=1, sample_transform=lambda sample, rng: next(iter([])))
    with loader, pytest.raises(RuntimeError, match="sample_transform raised StopIteration"):
        list(loader)
