"""The files that NumPy and SciPy save."""
