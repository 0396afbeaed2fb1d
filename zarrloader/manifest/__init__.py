"""Versioned splits and orders: the model, the rules, and the versions in a repository."""
