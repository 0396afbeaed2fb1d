"""The way from the bytes of a compressed file or an archive to the bytes of one file in it."""
