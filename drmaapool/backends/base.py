"""The base class of backends. A backend starts no process itself: it is handed a ``run``."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import ClassVar

from drmaapool.backends.values import (
    Evidence,
    JobInfo,
    JobRequest,
    JobStatus,
    Node,
    Output,
    Run,
    Unavailable,
)
from drmaapool.errors import ConfigError


class Backend:
    """One batch system. Subclass it to add a system, or subclass a built-in one to adapt it."""

    name: ClassVar[str]
    """What ``backend=`` calls it."""

    shell_job_id: ClassVar[str]
    """Text that bash expands, inside double quotes in a job, to the ``job_id`` of `job_info`."""

    shell_host: ClassVar[str] = "$HOSTNAME"
    """Likewise for the node's name, as ``exclude_hosts`` takes it."""

    shell_setup: ClassVar[str] = ""
    """A line that our jobs' scripts run first."""

    passes_environment: ClassVar[bool] = False
    """Whether a job starts with the environment of the process that submitted it."""

    can_exclude_hosts: ClassVar[bool] = False
    """Whether ``exclude_hosts`` reaches the batch system."""

    on_this_machine: bool = False
    """Whether jobs share the driver's machine, so that the driver listens on loopback only."""

    common_variables: ClassVar[frozenset[str]] = frozenset()
    """Job variables whose names other programs use too. Outside our jobs they are the user's."""

    path_variables: ClassVar[tuple[str, ...]] = ()
    """Job variables that name the files which `job_info` looks at. A container is given those."""

    drmaa_arrays: ClassVar[bool] = False
    """Whether DRMAA's bulk submission is safe here and makes a real job array."""

    drmaa_status: ClassVar[bool] = True
    """Whether DRMAA's job status can be believed where the commands are missing."""

    def detect(self, environ: Mapping[str, str], run: Run) -> Evidence:
        """Say whether this batch system is set up here. Probes must change nothing."""
        return Evidence(False)

    def answers(self, run: Run) -> bool:
        """Whether its controller answers. Asked only when several systems are set up."""
        return True

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        """Describe the job that ``environ`` belongs to, or return ``None`` if it is not ours."""
        raise NotImplementedError

    def checked_job_info(self, environ: Mapping[str, str], run: Run) -> JobInfo | None:
        """As `job_info`, but ask the batch system where the variables may be another job's."""
        return self.job_info(environ)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        """Rank our job against another system's, when ``environ`` holds the variables of both.

        Above 0 with a sign that this process runs in our job, below 0 if ours look inherited.
        """
        return 0

    def is_job_variable(self, name: str) -> bool:
        """Whether a variable describes one job, and so must not pass to another."""
        return False

    def spawn_command(self, request: JobRequest, index: int) -> list[str] | None:
        """The command that *is* a job, for a backend that has no queue; else ``None``."""
        return None

    def capacity(self) -> tuple[int, int] | None:
        """The CPUs and bytes of memory that all jobs share, or ``None`` on a cluster."""
        return None

    def can_request_disk(self, options: Mapping[str, str]) -> bool:
        """Whether ``disk`` reaches the batch system, given these ``backend_options``."""
        return False

    def job_name(self, name: str) -> str:
        """Make a name legal for this batch system."""
        return name

    def resolve(self, request: JobRequest, run: Run) -> JobRequest:
        """Fill ``request.options`` with what only the site knows, or raise `ConfigError`."""
        return request

    def submit_command(self, request: JobRequest) -> list[str]:
        """The command that submits a resolved request."""
        raise NotImplementedError

    def submitted_ids(self, request: JobRequest, output: Output) -> list[str]:
        """Read the submit command's answer: one id for each job.

        Raises `SubmitError` for a refusal, else `QueueFull`, `ArrayTooLarge` or `Unavailable`.
        """
        raise NotImplementedError

    def limit_can_clear(self, request: JobRequest, refusal: str, run: Run) -> bool:
        """Whether some job may count toward the limit that a `QueueFull` names, and so end."""
        return True

    def status(self, ids: Sequence[str], run: Run) -> dict[str, JobStatus]:
        """Ask about all ``ids`` at once, leaving out those that the batch system has forgotten.

        Raises `Unavailable` unless the answer can be trusted.
        """
        raise NotImplementedError

    def cancel(self, ids: Sequence[str], run: Run) -> None:
        """Cancel jobs. One that has ended is no error. Raises `Unavailable`."""
        raise NotImplementedError

    def find(self, request: JobRequest, run: Run) -> list[str]:
        """The live jobs that run ``request.script``: those of a submission with a lost answer."""
        return []

    def time_limit(self, job_id: str, run: Run) -> int | None:
        """A running job's limit in seconds, the site's default included; ``None`` if endless."""
        return None

    def queues(self, run: Run) -> list[str]:
        """The names of the site's queues."""
        return []

    # Inside a job.

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        """The words that, put before a command, run it once on a node of the job of ``environ``.

        The command must get all that the job has there. No words: it runs right here.
        """
        job = self.job_info(environ)
        if job and (node.host == job.host or job.hosts == (node.host,)):
            return []
        raise ConfigError(
            f"The backend {self.name} cannot start a process on {node.host}: "
            "it has no node_command()."
        )

    def gpus_per_host(self, environ: Mapping[str, str], run: Run) -> dict[str, int]:
        """The GPUs that the job of ``environ`` has on each node, where that can be asked."""
        return {}

    def room_for_ranks(self, environ: Mapping[str, str], cpus: int) -> dict[str, int]:
        """How many ranks of ``cpus`` CPUs each node of the job of ``environ`` has room for."""
        job = self.job_info(environ)
        if not (job and job.hosts and job.cpus_per_host):
            return {}
        return {host: n // cpus for host, n in zip(job.hosts, job.cpus_per_host, strict=True)}

    # The DRMAA route.

    def owns_library(self, drms_info: str, implementation: str) -> bool:
        """Whether a libdrmaa that describes itself so talks to this batch system."""
        return False

    def library_fault(self, attribute_names: Sequence[str]) -> str | None:
        """Why a libdrmaa with these job template attributes must not be used, if it must not."""
        if "drmaa_native_specification" not in attribute_names:
            return "it has no drmaa_native_specification, so it would drop every resource request"
        return None

    def library_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Variables to add to ``environ`` for a process that is to load this system's libdrmaa."""
        return {}

    def drmaa_contact(self) -> str:
        """The contact string with which to open a new session; empty for the library's own."""
        return ""

    def drmaa_job_id(self, raw: str, request: JobRequest) -> str:
        """Turn an id from libdrmaa into the ``job_id`` of `job_info`, or raise `Unavailable`."""
        if not raw.strip():
            raise Unavailable("libdrmaa returned no job id")
        return raw.strip()

    def library_paths(self, environ: Mapping[str, str]) -> list[str]:
        """Glob patterns for where this batch system keeps its libdrmaa."""
        return []

    def native_specification(self, request: JobRequest) -> str | None:
        """A resolved request as libdrmaa's native options; ``None`` if they cannot express it."""
        return None

    def drmaa_refusal(self, message: str) -> Exception:
        """Turn libdrmaa's message for a failed submission into an error of `submitted_ids`."""
        raise NotImplementedError


def psnc_library_paths(system: str, command: str, environ: Mapping[str, str]) -> list[str]:
    """Glob patterns for PSNC's libdrmaa: the usual folders, and those beside ``command``."""
    packaged = f"/usr/lib/{system}-drmaa/lib"
    folders = [packaged, "/usr/local/lib", "/usr/lib64", f"/opt/{system}*/lib"]
    if path := shutil.which(command, path=environ.get("PATH")):
        folders.append(os.path.dirname(os.path.dirname(os.path.realpath(path))) + "/lib*")
    return [f"{folder}/libdrmaa.so*" for folder in folders]
