"""Where the first release had the type of a map's keywords. Programs may name it here."""

from drmaapool.pool.base import MapOptions

__all__ = ["MapOptions"]
