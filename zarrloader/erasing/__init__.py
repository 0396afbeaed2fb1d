"""Erasing rows for good."""
