"""The public ``Loader``, and the code that puts its stages together.

``options.py`` checks the user's arguments and builds a ``Chain`` of five stages: samples, order, batching, reader and
collation. A ``BatchStream`` runs the chain from a ``LoaderPosition`` for one rank, and ``Loader`` is its public face.
"""
