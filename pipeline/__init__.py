"""Plans, Dask graphs, schedulers, publishing and the command line."""
