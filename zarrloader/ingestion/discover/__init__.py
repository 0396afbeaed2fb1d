"""The first stage of an ingest: finds the source files and reads their headers.

``listing.list_sources`` gives a ``Listing``, and ``headers.read_headers`` turns that into an ``Inventory``. The other
modules help those two, or look at the sources again later.
"""
