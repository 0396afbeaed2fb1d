import h5py
import numpy as np


def save_tree(root, files):
    """Each array as .npy, and each dict of arrays as .npz or HDF5, by its path."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            with h5py.File(path, "w") as file:
                file.update(content)
    return root
