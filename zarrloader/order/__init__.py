"""The algorithms that turn a seed into an order of row numbers. They are pure functions and do no I/O.

A block is a range of consecutive rows that is read as one. A window is some blocks whose rows are shuffled together in
memory. An epoch is a series of windows, and a position is an index into the epoch. Manifests and saved states record
the name of an algorithm, such as ``spread-2``, so the output of a named algorithm must never change.
"""
