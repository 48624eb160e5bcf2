"""The user's own modules: which code the driver has, and how other processes get the same."""
