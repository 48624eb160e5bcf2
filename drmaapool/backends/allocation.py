"""The nodes of the job that the driver runs in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from drmaapool.backends.base import Backend
from drmaapool.backends.environment import current_job
from drmaapool.backends.shell import run_command
from drmaapool.backends.values import JobInfo, Node, Run, Unavailable
from drmaapool.backends.variables import is_launcher_variable, visible_gpus
from drmaapool.errors import ConfigError, SubmitError

STEP_VARIABLE = "DRMAAPOOL_JOB_STEP"


def step_id(host: str, number: int | str) -> str:
    return f"{host}-{number}"


def step_host(step: str) -> str:
    return step.rpartition("-")[0]


class Allocation(Backend):
    """Submits nothing. Each of a pool's jobs is a step that the outer job's own launcher starts.

    Attributes:
        outer: The batch system that granted the job.
        job: The job, as the driver sees it.
        nodes: What the job has on each node.
        environ: The driver's variables, by which a launcher knows its job.
    """

    name = "allocation"
    shell_job_id = f"${STEP_VARIABLE}"
    shell_host = f"${{{STEP_VARIABLE}%-*}}"
    can_exclude_hosts = True

    def __init__(self, environ: Mapping[str, str] | None = None) -> None:
        environ = os.environ if environ is None else environ
        found = current_job(environ)
        if found is None:
            raise ConfigError(
                'backend="allocation" uses the nodes of the job that it runs in, and this process '
                "is in no job. Submit the script, with `drmaapool run --nodes N script.py` for "
                "one, or leave `backend` out to have the pool submit jobs."
            )
        self.outer, self.job = found
        if self.job.launched_externally:
            raise ConfigError(
                f'backend="allocation" needs one driver, and this is rank {self.job.rank} of '
                f"{self.job.world_size} that a launcher started: each would fill all of the job's "
                "nodes. Start the script once, as `python script.py`, without srun or mpirun."
            )
        self.nodes = _nodes(self.job, self.outer.gpus_per_host(environ, run_command))
        self.environ = {k: v for k, v in environ.items() if not is_launcher_variable(k)}
        self.on_this_machine = self.job.hosts == (self.job.host,)
        # Now, because the host file that some launchers go by is on the main node only.
        try:
            self._launchers = {
                node.host: self.outer.node_command(node, self.environ, run_command)
                for node in self.nodes
            }
        except Unavailable as error:
            raise SubmitError(
                f"The batch system does not answer: {error}", cause="unavailable"
            ) from None

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        step = environ.get(STEP_VARIABLE)
        if not step:
            return None
        node = next(node for node in self.nodes if node.host == step_host(step))
        here = self.outer.job_info(environ)
        gpu_ids = here.gpu_ids if here else visible_gpus(environ)
        if gpu_ids is None and node.host == self.job.host:
            gpu_ids = self.job.gpu_ids  # A launcher passes on only some of the job's variables.
        return replace(
            self.job,
            job_id=step,
            host=node.host,
            cpus=node.cpus,
            memory=node.memory,
            gpu_ids=gpu_ids,
        )

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        return self._launchers[node.host]


def _nodes(job: JobInfo, gpus: Mapping[str, int]) -> tuple[Node, ...]:
    if not job.hosts:
        raise ConfigError(
            f'backend="allocation" cannot tell which nodes the {job.backend} job {job.job_id} has. '
            "Start the script from the job's own script, and leave the job's variables set."
        )
    counts = job.cpus_per_host or (job.cpus or 1,) * len(job.hosts)
    # Only this node's memory is known. It may have been granted by the node or by the CPU.
    own = job.cpus or max(counts)
    return tuple(
        Node(
            host, cpus, job.memory and job.memory * min(cpus, own) // own, gpus.get(host, job.gpus)
        )
        for host, cpus in zip(job.hosts, counts, strict=True)
    )
