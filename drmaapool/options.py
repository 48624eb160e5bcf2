"""Where the first release had the types of the options. Programs may name them here."""

from drmaapool.config.options import ClusterOptions, PoolOptions

__all__ = ["ClusterOptions", "PoolOptions"]
