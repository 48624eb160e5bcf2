"""The values that pass between a backend and the rest of drmaapool."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

State = Literal["pending", "running", "done", "failed", "cancelled", "unknown"]


@dataclass(frozen=True)
class JobInfo:
    """What a job's environment says about the job. A fact that it does not give is ``None``.

    Attributes:
        backend: The batch system's name.
        job_id: What the batch system's cancel command takes for exactly this job or element.
        array_index: This element's index in its job array.
        name: The job's name.
        queue: Its queue or partition.
        host: This node, as the batch system names it.
        hosts: The job's nodes, each once, the main one first.
        cpus: The CPUs granted on this node.
        cpus_per_host: The CPUs granted on each of ``hosts``.
        memory: The bytes granted on this node.
        gpus: The GPUs granted on this node.
        gpu_ids: Their indices or UUIDs, as ``CUDA_VISIBLE_DEVICES`` takes them.
        walltime: The time limit in seconds.
        submit_dir: The folder that the job was submitted from.
        scratch: The job's temporary folder on this node.
        rank: This process's rank among those that a launcher started.
        world_size: How many processes the launcher started.
        main_address: The host of rank 0.
        main_port: A port on that host which all ranks agree on.
        launched_externally: Whether this process is one of several that a launcher started.
    """

    backend: str
    job_id: str
    array_index: int | None = None
    name: str | None = None
    queue: str | None = None
    host: str | None = None
    hosts: tuple[str, ...] | None = None
    cpus: int | None = None
    cpus_per_host: tuple[int, ...] | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    walltime: int | None = None
    submit_dir: str | None = None
    scratch: str | None = None
    rank: int | None = None
    world_size: int | None = None
    main_address: str | None = None
    main_port: int | None = None
    launched_externally: bool = False


@dataclass(frozen=True)
class Node:
    """What a job has on one node. An amount that is not known is ``None``."""

    host: str
    cpus: int
    memory: int | None = None
    gpus: int | None = None


class Share(NamedTuple):
    """The part of an allocation that one of a pool's jobs takes.

    Attributes:
        hosts: Its nodes. It runs on the first.
        workers: How many workers it has.
        ranks: How many ranks go on each of ``hosts``, if there are several.
    """

    hosts: tuple[str, ...]
    workers: int
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class JobRequest:
    """One submission: ``count`` equal jobs that each run ``script``.

    Attributes:
        name: The jobs' name.
        script: The absolute path of an executable bash script that takes no arguments and
            redirects its own output. No two submissions share a path.
        count: How many jobs. More than one go in as an array.
        cpus: CPUs of one job, all on one node; with ``ranks``, of one rank.
        memory: Bytes, counted as ``cpus`` is.
        gpus: GPUs, counted as ``cpus`` is.
        disk: Bytes of node-local scratch space.
        walltime: Seconds.
        queue: The queue or partition.
        account: Who pays.
        ranks: How many ranks the job has room for, if it spans ranks.
        nodes: How many nodes those ranks are spread over, evenly.
        exclude_hosts: Nodes to stay off, where the batch system can say so.
        native: The user's own submit options, as words. They replace those that clash.
        options: The user's ``backend_options``.
        shares: Inside an allocation, the places that the jobs may take.
        whole_node: Whether each job is to have a node to itself. The amounts are then the least
            that will do, and a ``memory`` of 0 asks for all that the node has.
        address_space: Bytes that the job reserves and does not use. They are added to ``memory``
            only where that limits address space.
    """

    name: str
    script: str
    count: int = 1
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    disk: int | None = None
    walltime: int | None = None
    queue: str | None = None
    account: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    exclude_hosts: tuple[str, ...] = ()
    native: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    shares: tuple[Share, ...] = ()
    whole_node: bool = False
    address_space: int = 0


@dataclass(frozen=True)
class JobStatus:
    """What the batch system says of one job.

    Attributes:
        state: Its state. One that we have never seen is ``"unknown"``.
        reason: Why it waits or how it ended, in the batch system's words.
        hopeless: Whether it is pending and can never start.
        ended_by: What ended it, where the batch system says.
    """

    state: State
    reason: str = ""
    hopeless: bool = False
    ended_by: Literal["walltime", "memory", "cancel", "node"] | None = None


@dataclass(frozen=True)
class Output:
    """What a command returned."""

    status: int
    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        """All that the command said, for quoting in a message."""
        return "\n".join(part for part in (self.stderr.strip(), self.stdout.strip()) if part)


Run = Callable[[Sequence[str]], Output]
"""Runs one command. A missing command gives status 127, and one that hangs 124."""


class Unavailable(Exception):
    """The batch system did not answer, or its answer made no sense. Ask again later."""


class QueueFull(Exception):
    """The user's job limit is reached. Fewer jobs, or the same ones later, may be accepted."""


class ArrayTooLarge(Exception):
    """The array is above the site's size limit."""


@dataclass(frozen=True)
class Evidence:
    """What this machine shows of one batch system.

    Attributes:
        found: Whether the system is set up here. It may be down all the same.
        facts: What was seen, for or against, each a phrase for the user.
    """

    found: bool
    facts: tuple[str, ...] = ()
