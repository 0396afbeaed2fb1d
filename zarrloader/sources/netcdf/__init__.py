"""Classic NetCDF, and the CF conventions, which NetCDF4 files and xarray's Zarr stores follow too.

``classic`` parses a header, and ``conventions`` finds the dimensions, coordinates and sample axes. Ingest then uses
``decoding`` to apply scales and fill values, and ``alignment`` and ``meaning`` to make sure that files fit together.
"""
