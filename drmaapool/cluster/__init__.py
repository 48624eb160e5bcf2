"""The jobs of a pool or cluster, and the dask scheduler that they join."""
