"""The module that job scripts written by the first release's ``drmaapool run`` start."""

from drmaapool.run.supervisor import main

__all__ = ["main"]
