"""Zarr stores of version 2 and 3, through zarr-python. Only ``folder`` can be imported without it."""
