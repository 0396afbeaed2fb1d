"""MATLAB files: a parser for each version, all of which give the values of ``nodes``."""
