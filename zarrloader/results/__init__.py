"""Gets results into and out of a repository.

``mapping`` stores what a function computes, and ``export`` writes files.
"""
