"""Ingests whose sources are repositories. Such an ingest joins several, or rewrites one in another order.

``joining.py`` makes the plan. The other modules each join one aspect: fields, axes, lists of sources, splits and rows.
"""
