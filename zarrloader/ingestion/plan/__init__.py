"""The third stage of an ingest: turns an ``Interpretation`` into a ``Plan``, and reads the plan's rows. Nothing here
guesses.

- ``planner.make_plan`` is the way in. It settles the fields (``variables``, ``path_fields``, ``label_fields``) and
  lists the ``segments``, which say which file gives which rows.
- ``stream`` and ``portion`` read those rows for ``writing``.
- ``matches``, ``pairing``, ``groups`` and ``selection`` find what a ``--field`` names. The guess uses them too.
- ``coordinates``, ``times``, ``grids`` and ``describing`` deal with files that have named dimensions.
"""
