"""Results kept in a file, so that a map that is run again does only what is missing."""

from drmaapool.pool.checkpoint.store import Checkpoint, Store, open_store

__all__ = ["Checkpoint", "Store", "open_store"]
