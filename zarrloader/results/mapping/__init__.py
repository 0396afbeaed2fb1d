"""Runs ``Repository.map``, which calls a function on batches and stores its results as fields.

``job.py`` has the steps. A map can be resumed, and the ranks of a job share its batches, through the files that each
call keeps in the repository's staging folder.
"""
