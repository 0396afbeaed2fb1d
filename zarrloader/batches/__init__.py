"""The last stage of a loader: it turns rows that have been read into the batches that the caller sees.

``spec.py`` describes the batches. ``source.py`` picks each sample's rows and converts their values, ``collation.py``
cuts them into batches, and ``maker.py`` pads the batches and calls the user's functions.
"""
