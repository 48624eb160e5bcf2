"""``Pool``, ``Executor`` and the engine that turns their items into batches."""
