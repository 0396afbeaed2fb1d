"""What a write needs to know of the repository that is there: its sources, its erased rows and its types."""
