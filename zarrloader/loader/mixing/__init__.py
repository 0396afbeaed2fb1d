"""Several loaders as one: each gives its rows in its own order, and they are dealt into common batches."""
