"""Ingest of EDF and BDF recordings, such as EEG. Each file is one sample of time x channels.

A recording's header lists channels and no variables. ``shaping`` makes the variables once all the headers are known,
because the files must agree on their channels. ``channels`` checks that they do.
"""
