"""Manifests, which say which rows are in which split, and in what order they are read.

A manifest is a series of immutable versions. Each version is a JSON document (``model.py``) with a list of rules, and
the splits that applying those rules gave (``assignment.py``). Every change makes a ``Draft`` of the next version and
commits it (``commit.py``). When rows are appended, the rules are repeated for the new rows, so old rows stay where they
are. Users hold a ``Manifest``, and loaders a ``SplitView``.
"""
