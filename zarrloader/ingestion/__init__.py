"""Files to a row stream, in stages: discover, guess and plan. ``job`` runs them, and hands the rows to ``writing``."""
