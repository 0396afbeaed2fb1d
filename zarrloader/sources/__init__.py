"""Input formats. ``registry`` tells a file's format, and every format answers in the terms of ``protocol``.

Each family of formats has a folder. The modules beside them are what formats are built from.
"""
