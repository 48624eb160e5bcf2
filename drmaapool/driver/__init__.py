"""A driver that is itself a job: what ``drmaapool run`` submits, and how it is followed."""
