"""Erases rows for good, for ``Repository.erase`` and ``zarrloader erase``. ``job.py`` has the steps."""
