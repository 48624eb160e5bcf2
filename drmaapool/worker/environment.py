"""What sets one worker's environment apart from its job's."""

from __future__ import annotations

from collections.abc import Mapping

from drmaapool.backends.values import JobInfo
from drmaapool.worker.ranks.plan import TEAM_VARIABLE, Team
from drmaapool.worker.spec import JobSpec

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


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
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices[:own])
    if spec.ranks:
        variables[TEAM_VARIABLE] = Team(
            folder=spec.folder,
            ranks=spec.ranks,
            nodes=spec.nodes,
            cpus=spec.cpus or 1,
            gpus=spec.gpus or 0,
            launcher_cpus=spec.launcher_cpus,
            layout=spec.layout,
            gpu_ids=devices and devices[spec.launcher_gpus :],
            threads=limits,
        ).text()
    return variables


def _devices(spec: JobSpec, job: JobInfo, index: int) -> list[str] | None:
    """A worker's GPUs, its launcher's and ranks' included; ``None`` if none are assigned."""
    count = (spec.gpus or 0) * (spec.ranks or 1) + spec.launcher_gpus
    if not job.gpu_ids or not (count or spec.driver_gpus):
        return None
    devices = list(job.gpu_ids[spec.driver_gpus :])
    return devices[index * count : (index + 1) * count] or devices
