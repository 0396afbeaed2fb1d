"""Row numbers to batches: prefetch, window buffers, gather and state."""
