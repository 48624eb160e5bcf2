"""OpenPBS and PBS Professional."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from drmaapool.backends.answers import in_groups
from drmaapool.backends.pbs_family import (
    Attributes,
    PbsFamily,
    fill_chunks,
    is_torque_job,
    node_file_counts,
    query,
    size,
)
from drmaapool.backends.spelling import layout
from drmaapool.backends.values import JobInfo, JobRequest, JobStatus, Run
from drmaapool.backends.variables import (
    complete_job_info,
    positive,
    this_host,
)
from drmaapool.errors import ConfigError, SubmitError

# Up to this many plain jobs get a qdel each.
_FEW = 8


class Pbs(PbsFamily):
    """OpenPBS and PBS Professional, through ``qsub`` or PSNC's pbs-drmaa."""

    name = "pbs"
    # With job history off, which is the default, the library fails for every job.
    drmaa_status = False

    _title = "PBS"
    _kind = "pbs"
    _array_flag = "-J"
    _arrays_must_rerun = True
    _exit_causes = MappingProxyType(
        {
            -26: JobStatus("failed", "vmem limit exceeded (exit status -26)", ended_by="memory"),
            -27: JobStatus("failed", "memory limit exceeded (exit status -27)", ended_by="memory"),
            -29: JobStatus("failed", "walltime exceeded (exit status -29)", ended_by="walltime"),
        }
    )

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        info = self._common_info(environ)
        if info is None or is_torque_job(environ):
            return None
        # The file has a line for each MPI rank, and NCPUS is the threads of one. Neither can be
        # above the CPUs granted, while their product can.
        ranks = node_file_counts(environ)
        threads = positive(environ.get("NCPUS"))
        cpus = {host: max(count, threads or 1) for host, count in ranks.items()}
        host = this_host(ranks, environ)
        info = replace(
            info,
            host=host,
            hosts=tuple(ranks) or None,
            cpus=cpus.get(host or "", threads),
            cpus_per_host=tuple(cpus.values()) or None,
        )
        return complete_job_info(info, environ)

    def room_for_ranks(self, environ: Mapping[str, str], cpus: int) -> dict[str, int]:
        return node_file_counts(environ)

    def owns_library(self, drms_info: str, implementation: str) -> bool:
        return "pbs" in drms_info.lower() and "torque" not in drms_info.lower()

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, SubmitError) or not re.search(r"-l ?select", str(error)):
            return error
        return SubmitError(
            f"{error}\nIf the site wants `-l ncpus=` and `-l mem=` in place of `-l select=`, "
            "give backend_options={'resource_style': 'job-wide'}."
        )

    def _configuration(self, environ: Mapping[str, str]) -> str:
        return environ.get("PBS_CONF_FILE") or "/etc/pbs.conf"

    def _records(self, ids: Sequence[str], run: Run) -> dict[str, Attributes]:
        # -x cannot come first: where history is off, it hides even live jobs.
        records, finished = query(ids, run)
        return {**query(finished, run, "-x")[0], **records}

    def _qdel_groups(self, ids: Sequence[str], run: Run) -> Iterator[Sequence[str]]:
        # Given several ids, OpenPBS 23.06 silently skips array elements. Its server can
        # crash if the last id is an element that waits, a range, or a job that has ended.
        plain: list[str] = []
        arrays: dict[tuple[str, str], set[int]] = {}
        for job in ids:
            if element := re.fullmatch(r"(\d+)\[(\d+)\](.*)", job):
                arrays.setdefault((element[1], element[3]), set()).add(int(element[2]))
            else:
                plain.append(job)
        # Each qdel holds one of some 500 reserved ports for a minute, so group what is safe to.
        if len(plain) > _FEW:
            states = {job: status.state for job, status in self.status(plain, run).items()}
            waiting = [job for job, state in states.items() if state == "pending"]
            # The newest last, as the least likely to start and end before the server hears of it.
            yield from in_groups(sorted(waiting, key=lambda job: (len(job), job)))
            plain = [job for job, state in states.items() if state in ("running", "unknown")]
        ranges = [
            f"{number}[{span}]{server}"
            for (number, server), indices in arrays.items()
            for span in _spans(indices)
        ]
        # From the last, so that a job that waits does not start in the slot just freed.
        for name in reversed([*plain, *ranges]):
            yield [name]

    def _resources(self, request: JobRequest, native: dict[str, str]) -> dict[str, str]:
        chunks, per_chunk = layout(request)
        style = request.options.get("resource_style", "select")
        if style not in ("select", "job-wide"):
            raise ConfigError(f"resource_style={style!r} must be 'select' or 'job-wide'.")
        if style == "job-wide":
            chunks, per_chunk = 1, chunks * per_chunk
        memory = request.options.get("memory_resource", "mem")
        gpu = request.options.get("gpu_resource", "ngpus")
        amounts = {}
        if request.cpus or request.ranks or request.nodes or request.whole_node:
            amounts["ncpus"] = str((request.cpus or 1) * per_chunk)
        if chunks * per_chunk > 1 and style == "select":
            amounts |= {"mpiprocs": str(per_chunk), "ompthreads": str(request.cpus or 1)}
        if request.memory:
            amounts[memory] = size(request.memory * per_chunk)
        if request.gpus:
            amounts[gpu] = str(request.gpus * per_chunk)
        if request.disk and (disk := request.options.get("disk_resource")):
            amounts[disk] = size(request.disk)
        resources = dict(native)
        if style == "job-wide":
            return amounts | resources
        if "nodes" in native:
            # PBS refuses select= beside the old spelling, which has the CPUs as ppn.
            if ncpus := amounts.pop("ncpus", None):
                resources["nodes"] = fill_chunks(native["nodes"], {"ppn": ncpus})
            return {**amounts, **resources}
        if amounts:
            # It also refuses select= beside a job-wide amount of what a chunk holds.
            for name in dict.fromkeys(("ncpus", "mem", "vmem", gpu, *amounts)):
                if name in resources:
                    amounts[name] = resources.pop(name)
            resources["select"] = fill_chunks(native.get("select", str(chunks)), amounts)
        # PBS refuses place= without select=.
        place = ["scatter"] * ((request.nodes or 1) > 1) + ["exclhost"] * request.whole_node
        if place:
            resources.setdefault("place", ":".join(place))
        return resources


def _spans(indices: set[int]) -> list[str]:
    """Write ``{1, 2, 3, 7}`` as ``1-3`` and ``7``."""
    firsts = sorted(index for index in indices if index - 1 not in indices)
    lasts = sorted(index for index in indices if index + 1 not in indices)
    return [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
