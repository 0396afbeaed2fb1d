"""The loader: its options, its chain of stages, its position and its ranks."""
