"""The format of a repository's data, and the code that reads it and commits changes to it.

Start with ``schema.py`` (fields and arrays), ``catalogue.py`` (one committed state), ``store.py`` (reading fields) and
``transaction.py`` (changing them). docs/format.md specifies the format.
"""
