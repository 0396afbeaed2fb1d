"""Ingest of tables as data, such as CSV and Parquet files. The reading itself is in ``zarrloader.tables``.

A table's header lists columns and no variables. ``shaping`` makes the variables once all the headers are known, because
a column needs one type in all the files. Modules that need pyarrow are imported only when there is a table.
"""
