"""The text layout: one array of strings."""

from zarrloader.rows import Text
from zarrloader.store.layouts.dense import DenseLayout


class TextLayout(DenseLayout):
    container = Text
