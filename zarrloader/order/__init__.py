"""Row numbers from seeds: pure functions, no I/O. A named algorithm here never changes its output."""
