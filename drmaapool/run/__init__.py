"""``drmaapool run``: submitting a script as a job, supervising it there, and following its log."""
