"""Input formats, one module each, behind the protocol in ``protocol.py``."""
