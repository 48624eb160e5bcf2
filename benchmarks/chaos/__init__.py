"""A seeded run of faults against one long map. See docs/benchmarks.md."""
