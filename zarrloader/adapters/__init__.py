"""Adapters, which hand a loader's batches to the training frameworks. No other package imports a framework.

Users reach them through a loader's ``to_...`` methods, and import only ``transformers.Trainer`` themselves.
``protocol.py`` says what an adapter may use of a loader.
"""
