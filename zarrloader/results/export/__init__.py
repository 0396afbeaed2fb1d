"""Exports the fields of some rows to files of other formats, or to an AnnData in memory. ``job.py`` has the steps."""
