"""Torque."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from drmaapool.backends.pbs_family import (
    PbsFamily,
    fill_chunks,
    is_torque_job,
    node_file_counts,
    size,
)
from drmaapool.backends.spelling import divide_up, layout
from drmaapool.backends.values import JobInfo, JobRequest, JobStatus
from drmaapool.backends.variables import (
    complete_job_info,
    file_lines,
    positive,
    this_host,
)
from drmaapool.errors import ConfigError, SubmitError


class Torque(PbsFamily):
    """Torque, through ``qsub`` or PSNC's pbs-drmaa."""

    name = "torque"

    _title = "Torque"
    _kind = "torque"
    _array_flag = "-t"
    _arrays_must_rerun = False
    _exclusive_flag = "-n"
    _exit_causes = MappingProxyType(
        {
            -10: JobStatus("failed", "memory limit exceeded (exit status -10)", ended_by="memory"),
            -11: JobStatus("failed", "walltime exceeded (exit status -11)", ended_by="walltime"),
        }
    )

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        info = self._common_info(environ)
        if info is None or not is_torque_job(environ):
            return None
        slots = node_file_counts(environ)
        host = this_host(slots, environ)
        alone = environ.get("PBS_NUM_NODES") == "1"
        info = replace(
            info,
            host=host,
            hosts=tuple(slots) or None,
            cpus=slots.get(host or "", positive(environ.get("PBS_NP")) if alone else None),
            cpus_per_host=tuple(slots.values()) or None,
            gpu_ids=_gpus_on(host, environ.get("PBS_GPUFILE")) or None,
            walltime=positive(environ.get("PBS_WALLTIME")),
        )
        return complete_job_info(info, environ)

    def owns_library(self, drms_info: str, implementation: str) -> bool:
        # PSNC's library calls its implementation "PBS Pro" whichever system it was built for.
        return "torque" in drms_info.lower()

    def _explained(self, error: Exception) -> Exception:
        # Only procs= lets Torque place ranks as it likes, and pbs_sched never starts such a job.
        if not isinstance(error, SubmitError) or "cannot locate feasible nodes" not in str(error):
            return error
        return SubmitError(
            f"{error}\nIf the job has `ranks`, give `nodes` too: without it, Torque is asked for "
            "as many nodes as ranks."
        )

    def _configuration(self, environ: Mapping[str, str]) -> str:
        return os.path.join(environ.get("PBS_SERVER_HOME") or "/var/spool/torque", "server_name")

    def _resources(self, request: JobRequest, native: dict[str, str]) -> dict[str, str]:
        if "select" in native:
            raise ConfigError(
                "native= holds PBS's `-l select=`. Torque accepts it and then grants one CPU. "
                "Use cpus=, or `-l nodes=1:ppn=N`."
            )
        nodes, per_node = layout(request)
        amounts = {}
        if request.cpus or per_node > 1:
            amounts["ppn"] = str((request.cpus or 1) * per_node)
        if request.gpus:
            amounts["gpus"] = str(request.gpus * per_node)
        resources = dict(native)
        if "procs" in native:
            if request.gpus:
                raise ConfigError("Torque cannot ask for gpus= together with `-l procs=`.")
        elif amounts or nodes > 1:
            resources["nodes"] = fill_chunks(native.get("nodes", str(nodes)), amounts)
        memory = request.options.get("memory_resource", "mem")
        if request.memory and native.keys().isdisjoint((memory, "mem", "pmem")):
            if memory in ("pmem", "pvmem"):  # These are granted once for each CPU.
                resources[memory] = size(divide_up(request.memory, request.cpus or 1))
            else:
                resources[memory] = size(request.memory * nodes * per_node)
        if request.disk and (disk := request.options.get("disk_resource")):
            resources.setdefault(disk, size(request.disk))
        return resources


def _gpus_on(host: str | None, path: str | None) -> tuple[str, ...]:
    """Read lines such as ``node1-gpu0``."""
    lines = filter(None, (re.fullmatch(r"(\S+)-gpu(\d+)", line) for line in file_lines(path)))
    short = (host or "").partition(".")[0]
    return tuple(dict.fromkeys(line[2] for line in lines if line[1].partition(".")[0] == short))
