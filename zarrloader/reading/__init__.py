"""The stage of a loader that reads the rows of samples, ahead of the consumer and within a budget of memory.

A load is some consecutive samples of a pass that are read together, usually one window. A load's memory is divided into
pieces of a few megabytes, so that it can be reused bit by bit. A group is some consecutive batches that are collated
together. The consumer is the code that iterates the loader.

``reader.py`` is the way in. ``setup.py`` and ``budget.py`` size everything, ``loads.py`` plans and reads a load,
``scheduler.py`` decides what may run next, and ``prefetch.py`` runs that on threads.
"""
