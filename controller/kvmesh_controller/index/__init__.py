"""Which nodes hold which chunks, in arrays. No I/O."""
