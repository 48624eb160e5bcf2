"""One suite, run on every backend and route."""
