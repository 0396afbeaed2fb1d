"""Inventories that exist only in memory, for testing what is guessed from names and shapes."""

import re

import numpy as np

from zarrloader.ingestion.discover.inventory import Inventory, SourceFile
from zarrloader.ingestion.guess.guesser import guess_interpretation
from zarrloader.ingestion.request import make_request
from zarrloader.sources.dense import InMemory
from zarrloader.sources.dimensions import Dimension
from zarrloader.sources.file import Source
from zarrloader.sources.protocol import Contents, RaggedElements, Variable
from zarrloader.storage import open_storage
from zarrloader.text import natural_key

FORMATS = {"jpg": "image", "png": "image", "wav": "audio"}


def names(*templates):
    """Expands each <a,b> as a shell does {a,b}."""
    for template in templates:
        if found := re.search("<([^<>]*)>", template):
            yield from names(*(template.replace(found[0], choice) for choice in found[1].split(",")))
        else:
            yield template


def _array(shape, dtype="f4"):
    return InMemory(np.broadcast_to(np.zeros((), dtype), shape))


def _contents(name, held):
    ending = name.rpartition(".")[2]
    if ending in FORMATS:
        data = _array((), "u1")
        data.elements = RaggedElements((None,), 1000, "audio" if ending == "wav" else "rgb")
        return Contents(FORMATS[ending], [Variable(FORMATS[ending], data, "main")])
    if ending == "cls":
        return Contents("note", [Variable("note", _array((), "i8"))])
    if ending == "npy":
        return Contents(ending, [Variable("0", _array(held), field="x")])
    if ending == "nc":
        time, lat = Dimension("time", continues=True), Dimension("lat")
        grid = Variable(held, _array((6, 4)), axis=0, dimensions=(time, lat))
        return Contents(
            "netcdf", [grid, Variable("time", _array((6,)), axis=0, dimensions=(time,), is_coordinate=True)]
        )
    return Contents(ending, [Variable(key, _array(shape)) for keys, shape in held.items() for key in names(keys)])


def inventory(files):
    """From templates of names. Arrays need a dict, of a shape, of variables' shapes, or of a grid's name."""
    held = files if isinstance(files, dict) else dict.fromkeys(files)
    storage = open_storage("/data")
    found = {name: _contents(name, each) for template, each in held.items() for name in names(template)}
    in_order = sorted(found, key=natural_key)
    return Inventory("/data", tuple(SourceFile(Source(storage, n, n, 1000, ""), found[n]) for n in in_order))


def guessed(files, **options):
    return guess_interpretation(inventory(files), make_request("data", "repo", **options), None)
