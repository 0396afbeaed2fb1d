"""Ids of samples to their rows: plans, memory, the scheduler and its threads."""
