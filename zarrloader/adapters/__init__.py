"""Batches for the training frameworks. Only these modules import one.

Users reach them through a loader's ``to_...`` methods. The one name that they import is ``transformers.Trainer``.
"""
