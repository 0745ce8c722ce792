"""What per-run records say about tensors, samples and the amount of data."""
