"""Tables: the one reader of delimited text and the one parser of cells, and Parquet, Arrow and JSON Lines.

pyarrow is slow to import. The modules ``formats``, ``table``, ``small``, ``grid`` and ``parsing`` import it only
when they need it, so other packages may import these at any time.
"""
