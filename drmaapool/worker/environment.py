"""What sets one worker's environment apart from its job's."""

from __future__ import annotations

from collections.abc import Mapping

from drmaapool.backends.values import JobInfo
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
    return spec.cpus or max(1, (job.cpus or 1) // spec.workers)


def worker_variables(
    spec: JobSpec, job: JobInfo, index: int, environ: Mapping[str, str], threads: int
) -> dict[str, str]:
    """The variables to set for the job's worker number ``index``."""
    variables = {name: value for name, value in spec.odd_variables.items() if name not in environ}
    # The job script has unset these, so any that is set comes from `prologue` or `env`.
    variables.update({name: str(threads) for name in THREAD_VARIABLES if name not in environ})
    if spec.gpus and not spec.ranks and job.gpu_ids:
        own = job.gpu_ids[index * spec.gpus : (index + 1) * spec.gpus]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(own or job.gpu_ids)
    return variables
