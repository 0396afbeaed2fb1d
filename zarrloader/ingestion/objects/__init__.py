"""Takes rows and fields from Python objects, such as arrays, data frames and generators of batches.

``write.py`` runs ``zl.write``, and ``added_fields.py`` runs ``add_fields``. Both see each of the user's batches as a
``GivenBatch`` (``containers.py``), which has a ``GivenColumn`` (``columns.py``) for each field.
"""
