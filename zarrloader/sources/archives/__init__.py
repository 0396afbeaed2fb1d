"""Lists the files inside zip and tar archives, and prepares them and compressed files for reading.

``ingestion.discover`` calls this package. Members are read in place, and are never unpacked under their own names.
"""
