"""Parquet, Arrow, CSV and JSON Lines. Only ``formats``, ``decoding`` and ``table`` can be imported without pyarrow."""
