"""The public names with which another package adds an input format. docs/guides/plugins.md shows how."""

from zarrloader.sources.dense import Stored
from zarrloader.sources.file import OpenSource
from zarrloader.sources.protocol import Access, Contents, Data, Format, Variable

__all__ = ["Access", "Contents", "Data", "Format", "OpenSource", "Stored", "Variable"]
