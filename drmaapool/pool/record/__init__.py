"""The record that a pool leaves of its run: where it is, what it holds, writing and reading it."""
