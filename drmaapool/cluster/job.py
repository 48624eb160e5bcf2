"""Where the first release had `Job`. Programs and stored results may name it here."""

from drmaapool.jobs.job import Job

__all__ = ["Job"]
