"""Makes sure that an ingest accounts for every file: it stops if one that is left out could hold samples, labels or
splits.

``stopping`` is the way in. It asks ``rules`` about each file that is passed over, and ``rules`` looks into files
through ``preview``.
"""
