"""The files that NumPy and SciPy save: .npy, .npz, and sparse matrices in .npz."""
