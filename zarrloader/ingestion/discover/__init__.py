"""List the sources and read their headers. The result is an ``Inventory``."""
