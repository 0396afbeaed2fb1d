"""Decides which rows of some files an ingest adds, so that no row is stored twice.

``planning.py`` leads. For an append, ``new_sources.py`` first skips the files that the store has under their names, and
``new_rows.py`` then skips the rows that it has by their values. The result is an ``Addition``.
"""
