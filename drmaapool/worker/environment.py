"""What sets one worker's environment apart from its job's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from drmaapool.backends.values import JobInfo
from drmaapool.backends.variables import gpu_variables
from drmaapool.jobs.spec import OVERHEAD, THREAD_VARIABLES, JobSpec
from drmaapool.ranks.spec import RESOURCES_VARIABLE, RankResources
from drmaapool.worker.memory import address_space_limit


def fitted_to_node(spec: JobSpec, job: JobInfo) -> JobSpec:
    """The spec of a job on a whole node, with as many workers as that holds."""
    if not spec.whole_node:
        return spec
    # Most batch systems report the CPUs that were asked for, not those that are kept free.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    room = [max(job.cpus or 1, usable or 1) // (spec.cpus or 1)]
    if spec.memory:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room.append(((job.memory or address_space_limit() or installed) - OVERHEAD) // spec.memory)
    if spec.gpus:
        room.append((job.gpus or 0) // spec.gpus)
    return replace(spec, workers=max(1, min(room)), cpus=spec.cpus or 1)


def worker_cpus(spec: JobSpec, job: JobInfo) -> int:
    """One worker's CPUs: what was asked, else its share of what the site granted."""
    if spec.ranks:
        return spec.launcher_cpus or spec.cpus or 1
    return spec.cpus or max(1, (job.cpus or 1) // spec.workers)


def worker_variables(
    spec: JobSpec, job: JobInfo, index: int, environ: Mapping[str, str], threads: int
) -> dict[str, str]:
    """The variables to set for the job's worker number ``index``."""
    variables = {name: value for name, value in spec.odd_variables.items() if name not in environ}
    # The job script has unset these, so any that is set comes from `prologue` or `env`.
    limits = {name: str(threads) for name in THREAD_VARIABLES if name not in environ}
    variables.update(limits)
    devices = _devices(spec, job, index)
    if devices is not None:
        own = spec.launcher_gpus if spec.launcher_cpus else spec.gpus
        variables |= gpu_variables(devices[:own], environ)
    if spec.ranks:
        variables[RESOURCES_VARIABLE] = RankResources(
            folder=spec.folder,
            ranks=spec.ranks,
            nodes=spec.nodes,
            cpus=spec.cpus or 1,
            gpus=spec.gpus or 0,
            launcher_cpus=spec.launcher_cpus,
            layout=spec.layout,
            gpu_ids=devices and devices[spec.launcher_gpus :],
            threads=limits,
            interface=spec.interface,
            ports=spec.ports,
        ).text()
    return variables


def _devices(spec: JobSpec, job: JobInfo, index: int) -> list[str] | None:
    """A worker's GPUs, its launcher's and ranks' included; ``None`` if none are assigned."""
    count = (spec.gpus or 0) * (spec.ranks or 1) + spec.launcher_gpus
    granted, total = job.gpu_ids, spec.driver_gpus + count * spec.workers
    if granted is None and total > (spec.gpus or 0):
        # The site names no devices, and several processes must not all take the first.
        granted = tuple(map(str, range(total)))
    if not granted or not (count or spec.driver_gpus):
        return None
    devices = list(granted[spec.driver_gpus :])
    return devices[index * count : (index + 1) * count] or devices
