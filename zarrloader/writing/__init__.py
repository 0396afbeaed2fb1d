"""Turns a stream of rows into the shards of a store, and commits them. Nothing here knows where the rows come from.

A caller describes its fields as ``FieldSpec``s (``specs.py``) and offers its rows as a ``RowStream`` (``stream.py``).
It then calls ``choose_geometry`` (``geometry.py``), ``write_shards`` (``shards.py``) and ``commit_rows``
(``commit.py``).
"""
