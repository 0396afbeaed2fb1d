"""The on-disk format: codecs, shards, arrays and the catalogue. See docs/format.md."""
