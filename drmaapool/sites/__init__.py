"""Where a pool's workers come from: jobs of its own, or a dask cluster of the user's."""
