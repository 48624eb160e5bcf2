"""The real `jobs` and `dispatch` packages on a virtual clock, against a made-up cluster."""
