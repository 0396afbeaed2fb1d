"""Joins label tables and lists of names (``--labels``) to files or samples, by name and never by row order.

A table's "key" is the column, or the columns, that say which file or sample a line is about. Nobody declares it, so it
is found by trying which columns match. The "items" are the files or samples that a key names.

- ``table`` reads a table, and ``samples`` describes what it could name.
- ``keys``, ``compound_keys`` and ``matching`` find the key, and ``header`` finds the names of the columns.
- ``one_table`` joins one table, and ``join`` merges several into ``JoinedLabels``.
- ``proposing`` finds label tables that the user did not name, for the audit.
"""
