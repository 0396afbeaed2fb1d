"""``Repository.map``: a function runs over batches, and its results become fields."""
