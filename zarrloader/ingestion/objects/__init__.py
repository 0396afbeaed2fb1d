"""Takes rows and fields from Python objects, such as arrays, data frames and generators of batches.

``write.py`` runs ``zl.write``, and ``added_fields.py`` runs ``add_fields``. Both turn the user's objects into
``GivenBatch``es (``containers.py``) of ``GivenColumn``s (``columns.py``).
"""
