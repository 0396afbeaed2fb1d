"""HDF5, and the dialects that are built on it.

Loading h5py is slow and most files do not need it, so nothing here is imported before an HDF5 file is met.
"""
