"""Measurements and the chaos run. See docs/benchmarks.md."""
