"""Which jobs should exist, and how they are submitted and followed. It imports no dask."""
