"""The readers of input files. ``ingestion`` calls them to learn what a file holds, and later to read its values.

Start with ``protocol``, which defines what every format returns, and ``registry``, which chooses the format for a file.
Each family of formats has a folder. The other modules are small formats, and the parts that formats share.
"""
