"""Turns files into a stream of rows, which ``writing`` stores. Start reading at ``job``, which runs the stages.

- ``discover`` lists the sources and reads their headers.
- ``guess`` decides what the options leave open, such as which variables are fields and which axis has the samples.
- ``plan`` settles each field's shape and type, and says which file gives which rows.
- ``audit`` stops the ingest if a file that would be left out could hold samples, labels or splits.

Throughout the package, ``base`` is the store that is being appended to, and None if a new store is being made.
"""
