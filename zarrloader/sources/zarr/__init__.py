"""Zarr stores of versions 2 and 3 as sources, read through zarr-python.

``header`` is the way in. zarr-python is slow to import, so listing a store uses only ``folder``, which does not need
it.
"""
