"""``pool.map`` on any batch system, through DRMAA and dask."""

__version__ = "0.1.0"
