"""Results kept in a file, so that a map that is run again does only what is missing."""

from drmaapool.checkpoint.entries import StoredFailure, UnknownItem
from drmaapool.checkpoint.store import Checkpoint, Store, open_store

__all__ = ["Checkpoint", "Store", "StoredFailure", "UnknownItem", "open_store"]
