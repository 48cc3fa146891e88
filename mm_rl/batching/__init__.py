"""Mini-batches, their balance over the ranks, and packing."""
