"""MATLAB's .mat files.

``version4``, ``version5`` and ``hdf5.matlab`` (for version 7.3) parse a file into the values of ``nodes``. ``objects``
then loads any tables, strings and dates, and ``flatten`` turns cells and structs into variables.
"""
