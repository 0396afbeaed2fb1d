"""EDF, EDF+, BDF and BDF+ recordings, such as EEG.

A file is a header and then data records, each of which holds a few seconds of every signal. ``header`` parses the
header. ``records`` has edfio decode a few records at a time, ``signals`` makes arrays of them, and ``annotations``
reads the events.
"""
