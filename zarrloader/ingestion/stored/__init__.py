"""What a write needs to know about the repository that exists already: its sources, its erased rows and its types.

Both an ingest of files and ``zl.write`` use this package.
"""
