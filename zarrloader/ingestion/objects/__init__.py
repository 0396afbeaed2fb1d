"""Rows and fields from objects that a program holds: arrays, data frames and batches of them."""
