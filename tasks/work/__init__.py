"""The bodies of tasks: what a worker does with one chunk."""
