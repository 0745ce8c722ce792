"""Run any job: its graph, schedulers, checkpoints and progress."""
