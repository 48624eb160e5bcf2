"""One module for each batch system: text in, values out."""

from drmaapool.backends.base import Backend
from drmaapool.backends.detection import choose_backend, detect
from drmaapool.backends.environment import job_info, portable_environment
from drmaapool.backends.values import (
    ArrayTooLarge,
    Evidence,
    JobInfo,
    JobRequest,
    JobStatus,
    Node,
    Output,
    QueueFull,
    Run,
    Unavailable,
)

__all__ = [
    "ArrayTooLarge",
    "Backend",
    "Evidence",
    "JobInfo",
    "JobRequest",
    "JobStatus",
    "Node",
    "Output",
    "QueueFull",
    "Run",
    "Unavailable",
    "choose_backend",
    "detect",
    "job_info",
    "portable_environment",
]
