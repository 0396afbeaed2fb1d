"""Rows that have been read, to the batches that the caller sees."""
