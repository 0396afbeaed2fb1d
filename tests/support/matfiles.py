"""MATLAB files of every version, written by SciPy and hdf5storage."""

import hdf5storage
import numpy as np
import scipy.io

VERSIONS = ["v5", "v7", "v7.3"]


def save_mat(path, variables, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    if version == "v7.3":
        hdf5storage.savemat(str(path), variables, store_python_metadata=False, compress_size_threshold=512)
    else:
        scipy.io.savemat(path, variables, format="4" if version == "v4" else "5", do_compression=version == "v7")
    return path


def cell(items, shape):
    out = np.empty(len(items), object)
    for i, item in enumerate(items):
        out[i] = item
    return out.reshape(shape, order="F")
