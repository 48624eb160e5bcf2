"""The first release's name for `drmaapool.run`, which its queued jobs still import."""
