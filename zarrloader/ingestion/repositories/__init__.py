"""Repositories as the sources of an ingest, which joins them or writes one anew in another order."""
