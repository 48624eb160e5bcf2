"""Each way to reach a batch system, and what that system itself says about a job."""

import contextlib
import os
import re
import shutil
import signal
from dataclasses import dataclass

import psutil
import pytest

from tests.systems import command, require

_UNITS = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3, "t": 1024**4}
# Found now, so that a test can still use them after it has hidden them from the pool.
_QSTAT, _QDEL = (shutil.which(name) or name for name in ("qstat", "qdel"))


def _field(pattern, text):
    match = re.search(pattern, text, re.MULTILINE)
    return match and match[1]


def _bytes(text):
    number, unit = re.fullmatch(r"([\d.]+)([kmgt]?)b?", text.lower()).groups()
    return int(float(number) * _UNITS[unit])


def _seconds(text):
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    return int(days or 0) * 86400 + sum(part * 60**i for i, part in enumerate(reversed(parts)))


def _record(text, *, cpus, memory, gpus, walltime, **words):
    memory, walltime = _field(memory, text), _field(walltime, text)
    return {
        "cpus": int(_field(cpus, text) or 1),
        "memory": memory and _bytes(memory),
        "gpus": int(_field(gpus, text) or 0),
        "walltime": walltime and _seconds(walltime),
        **{name: _field(pattern, text) for name, pattern in words.items()},
    }


@dataclass(frozen=True)
class Route:
    """``options`` select it. ``queue`` is its default queue; ``short_queue`` allows a minute."""

    backend: str
    via: str | None = None
    remote = False

    @property
    def name(self):
        return f"{self.backend}-{self.via}" if self.via else self.backend

    @property
    def options(self):
        return {"backend": self.backend, "via": self.via}

    def require(self):
        chosen = os.environ.get("DRMAAPOOL_TEST_ROUTES")
        if chosen and self.name not in chosen.split(","):
            pytest.skip("left out by DRMAAPOOL_TEST_ROUTES")
        require(self.backend)
        if self.via == "drmaa" and self.backend != "sge":
            require(self.name)
        return self

    def live(self, ids):
        """Those of the jobs that the batch system still has, waiting or running."""
        return [job_id for job_id in ids if self.is_live(job_id)]


class Local(Route):
    queue = short_queue = hold = None

    def _processes(self, job_id):
        for process in psutil.process_iter(["environ", "status"]):
            ours = (process.info["environ"] or {}).get("DRMAAPOOL_JOB_ID") == job_id
            if ours and process.info["status"] != psutil.STATUS_ZOMBIE:
                yield process

    def is_live(self, job_id):
        return any(self._processes(job_id))

    def cancel(self, job_id):
        """As with qdel and scancel, the job may have ended meanwhile."""
        for process in self._processes(job_id):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpgid(process.pid), signal.SIGTERM)
                return


class GridEngine(Route):
    queue, short_queue, hold = "all.q", "short.q", "-h"

    def is_live(self, job_id):
        number, _, task = job_id.partition(".")
        listing = command(_QSTAT, "-g", "d", "-u", "*").stdout
        rows = [line.split() for line in listing.splitlines()]
        return any(row[0] == number and (not task or row[-1] == task) for row in rows if row)

    def cancel(self, job_id):
        command(_QDEL, job_id)

    def recorded(self, job_id):
        record = _record(
            command(_QSTAT, "-j", job_id.partition(".")[0]).stdout,
            cpus=r"^parallel environment:.*range: (\d+)",
            memory=r"h_vmem=([\w.]+)",
            gpus=r"\bgpu=(\d+)",
            walltime=r"h_rt=([\d:]+)",
            queue=r"^hard_queue_list:\s+(\S+)",
            account=r"^account:\s+(\S+)",
            name=r"^job_name:\s+(\S+)",
        )
        for per_slot in ("memory", "gpus"):
            record[per_slot] = record[per_slot] and record[per_slot] * record["cpus"]
        return record


class GridEngineWithoutCommands(GridEngine):
    """For the behaviour suite, whose ``route`` fixture breaks qsub, qstat and qdel on it."""

    name = "sge-drmaa-alone"


class Slurm(Route):
    queue, short_queue, hold = "main", "short", "--hold"

    def is_live(self, job_id):
        return job_id in command("squeue", "-h", "-r", "-o", "%i").stdout.split()

    def cancel(self, job_id):
        command("scancel", job_id)

    def recorded(self, job_id):
        return _record(
            command("scontrol", "show", "job", job_id).stdout,
            cpus=r"NumCPUs=(\d+)",
            memory=r"MinMemoryNode=([\w.]+)",
            gpus=r"TresPerNode=\S*gpu[:=](\d+)",
            walltime=r"TimeLimit=([\d:-]+)",
            queue=r"Partition=(\S+)",
            account=r"Account=(\S+)",
            name=r"JobName=(\S+)",
        )


class Pbs(Route):
    short_queue, hold = "short", "-h"

    @property
    def queue(self):
        return "batch" if self.backend == "torque" else "workq"

    def _full(self, job_id):
        return command("qstat", "-f", "-t", job_id).stdout.replace("\n\t", "")

    def is_live(self, job_id):
        return _field(r"job_state = (\w)", self._full(job_id)) in ("Q", "H", "W", "R")

    def cancel(self, job_id):
        command("qdel", job_id)

    def recorded(self, job_id):
        return _record(
            self._full(job_id),
            cpus=r"Resource_List\.(?:ncpus = |nodes = \d+:ppn=)(\d+)",
            memory=r"Resource_List\.mem = (\w+)",
            gpus=r"Resource_List\.(?:ngpus = |nodes = .*gpus=)(\d+)",
            walltime=r"Resource_List\.walltime = ([\d:]+)",
            queue=r"^\s*queue = (\S+)",
            account=r"Account_Name = (\S+)",
            name=r"Job_Name = (\S+)",
        )


LOCAL = Local("local")
SGE = GridEngine("sge", "drmaa")
SLURM = Slurm("slurm", "commands")
TORQUE = Pbs("torque", "commands")
PBS = Pbs("pbs", "commands")
BATCH_ROUTES = [
    SGE,
    GridEngine("sge", "commands"),
    SLURM,
    Slurm("slurm", "drmaa"),
    TORQUE,
    Pbs("torque", "drmaa"),
    PBS,
    Pbs("pbs", "drmaa"),
]
ROUTES = [LOCAL, *BATCH_ROUTES]


def on(*routes):
    """Run a test that takes the ``route`` fixture on these routes only."""
    return pytest.mark.parametrize("route", routes, ids=lambda route: route.name, indirect=True)
