"""Reads the bytes of a file that lies inside an archive or a compressed file, without unpacking it to a disk.

``layers`` describes where such a file lies, and ``streams`` reads any range of it. ``Source.open`` calls them.
"""
