"""Jobs as processes on this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping

from drmaapool.backends.base import Backend
from drmaapool.backends.registry import INLINE
from drmaapool.backends.values import JobInfo, JobRequest
from drmaapool.backends.variables import complete_job_info, natural, positive


class Local(Backend):
    """No queue: whoever starts a job sets ``DRMAAPOOL_JOB_ID`` and ``DRMAAPOOL_ARRAY_INDEX``."""

    name = "local"
    shell_job_id = "$DRMAAPOOL_JOB_ID"
    passes_environment = True
    on_this_machine = True

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        job_id = environ.get("DRMAAPOOL_JOB_ID")
        if not job_id:
            return None
        host = os.uname().nodename
        cpus = positive(environ.get("DRMAAPOOL_JOB_CPUS"))
        info = JobInfo(
            backend=INLINE if job_id == INLINE else self.name,
            job_id=job_id,
            array_index=natural(environ.get("DRMAAPOOL_ARRAY_INDEX")),
            name=environ.get("DRMAAPOOL_JOB_NAME") or None,
            host=host,
            hosts=(host,),
            cpus=cpus,
            cpus_per_host=(cpus,) if cpus else None,
            memory=positive(environ.get("DRMAAPOOL_JOB_MEMORY")),
            walltime=positive(environ.get("DRMAAPOOL_JOB_WALLTIME")),
            submit_dir=environ.get("DRMAAPOOL_JOB_SUBMIT_DIR") or None,
            scratch=environ.get("TMPDIR") or None,
            main_address="127.0.0.1",
        )
        return complete_job_info(info, environ)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        # A local job starts with no other job's variables, so any that are here came later.
        return -2

    def is_job_variable(self, name: str) -> bool:
        return name.startswith("DRMAAPOOL_JOB_") or name == "DRMAAPOOL_ARRAY_INDEX"

    def spawn_command(self, request: JobRequest, index: int) -> list[str]:
        ranks = request.ranks or 1
        facts = {
            "NAME": request.name,
            "CPUS": (request.cpus or 1) * ranks,
            "MEMORY": (request.memory or 0) * ranks,
            "WALLTIME": request.walltime,
        }
        settings = [f"DRMAAPOOL_JOB_{key}={value}" for key, value in facts.items() if value]
        # env would take a script path that holds "=" for one more variable.
        start = 'export DRMAAPOOL_JOB_SUBMIT_DIR="$PWD"; exec "$0"'
        return ["/usr/bin/env", *settings, "/bin/sh", "-c", start, request.script]

    def capacity(self) -> tuple[int, int]:
        # dask knows the affinity mask and both versions of cgroups.
        from dask.system import cpu_count
        from distributed.system import memory_limit

        return int(cpu_count()), int(memory_limit())
