"""A ``Reading`` to a ``Plan`` and its row stream. Nothing here guesses."""
