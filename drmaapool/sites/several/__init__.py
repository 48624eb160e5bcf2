"""The option ``sites``: one site that stands for several, so that a pool keeps one queue."""
