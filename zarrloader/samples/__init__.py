"""The first stage of a loader: which samples a split has, and which rows each sample is made of.

``base.Samples`` is the plain kind, in which a sample is one row. ``sequences.py``, ``offsets.py`` and ``patches.py``
have the other kinds, and the remaining modules serve those three.
"""
