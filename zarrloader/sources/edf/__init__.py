"""EDF, EDF+, BDF and BDF+ recordings. edfio decodes their signals, a few data records at a time."""
