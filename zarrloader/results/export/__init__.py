"""Fields of some rows as files of other formats, and as an AnnData."""
