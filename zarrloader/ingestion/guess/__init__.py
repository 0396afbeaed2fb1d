"""Settle what the options leave open. The result is a ``Reading``, or an error that asks a question."""
