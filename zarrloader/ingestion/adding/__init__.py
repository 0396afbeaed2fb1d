"""Decide which rows of some files an ingest adds."""
