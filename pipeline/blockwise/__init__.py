"""`quantize` one block at a time, for 4 bits and for large models."""
