"""HDF5 files, and the formats that are built on HDF5: NetCDF4, h5ad, loom, MATLAB 7.3, pandas and 10x.

``conventions`` tells these formats apart, ``tree`` finds the datasets, and ``describe`` chooses how to read each one.
Importing h5py is slow, so nothing here is imported before an HDF5 file is met.
"""
