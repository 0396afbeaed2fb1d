"""Increments: versions that are stored as only what they add to an earlier version.

They keep many small appends cheap, since each whole version would list all the rules so far. Only appends make
increments. ``Versions.load`` joins them into whole documents, so the rest of the package does not see them.
"""

from __future__ import annotations

from zarrloader.manifest.model import Document, Members, has_many_appends

#: A version is stored whole again once the rows have grown by this factor.
_GROWTH = 1.25


def choose_base(chain: list[Document], rows: int) -> Document | None:
    """The version that the next one, which has ``rows`` rows, is stored on top of. None if it is to be stored whole.

    ``chain`` leads from the last whole version to the latest. As in a Fenwick tree, the n-th version after a whole one
    extends the version whose number is n without its lowest bit. So a chain has at most log2(n) links.
    """
    whole, latest = chain[0], chain[-1]
    if not has_many_appends(latest.rules) or rows >= _GROWTH * whole.data.rows:
        return None
    assert whole.version and latest.version
    distance = latest.version + 1 - whole.version
    wanted = whole.version + (distance & (distance - 1))
    return next(document for document in chain if document.version == wanted)


def joined(base: Document, increment: Document) -> Document:
    """The whole document that an increment makes together with its base."""
    splits = {}
    for name, entry in increment.splits.items():
        earlier = base.splits[name].members if name in base.splits else ""
        members = ",".join(filter(None, (earlier, entry.members)))
        splits[name] = Members(rows=entry.rows, members=members, sha256=entry.sha256)
    content = increment.plain() | {"rules": [*base.rules, *increment.rules], "splits": splits}
    del content["extends"]
    return Document.model_validate(content)
