"""What `quantize` does between checking its arguments and publishing. `flow.py` is the start."""
