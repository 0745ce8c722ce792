"""What one worker does, as plain functions and values. Nothing here imports Dask."""
