"""Apply the options to EDF and BDF recordings, whose variables are made once all the files have been seen."""
