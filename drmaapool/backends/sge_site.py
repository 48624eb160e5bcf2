"""What a Grid Engine site calls its parallel environments and resources, read from ``qconf``."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from drmaapool.backends.answers import unavailable
from drmaapool.backends.shell import TIMED_OUT
from drmaapool.backends.values import Run

OUTAGE = (
    r"commlib error|unable to (contact|send message to) qmaster|failed receiving gdi|going down"
)

_MEMORY_NAMES = (
    *("h_vmem", "m_mem_free", "mem_free", "virtual_free", "h_rss", "h_data", "s_vmem"),
    *("mem", "memory", "mem_req", "ram", "ram_free", "tmem", "rmem", "mfree"),
)
_GPU_NAMES = ("gpu", "gpus", "ngpus", "gpu_card", "num_gpu", "nvidia_gpu", "cuda")
_ONE_NODE_NAMES = ("smp", "threaded", "threads", "openmp", "omp", "sharedmem", "shared", "shm")


def choose_gpu_resource(resources: Iterable[str]) -> str | None:
    """The one that counts GPUs, if its name shows that."""
    names = list(resources)
    usual = [name for name in _GPU_NAMES if name in names]
    others = [name for name in names if "gpu" in name.lower() and "mem" not in name.lower()]
    if usual:
        return usual[0]
    return others[0] if len(others) == 1 else None


@dataclass(frozen=True)
class Resource:
    """One line of ``qconf -sc``."""

    name: str
    shortcut: str
    type: str
    relation: str
    requestable: str
    consumable: str

    @property
    def per_slot(self) -> bool:
        """Whether Grid Engine multiplies a request by the job's slots."""
        if self.consumable == "NO":
            return self.name.startswith(("h_", "s_"))  # Limits are multiplied; load values are not.
        return self.consumable == "YES"


class Site:
    """A cache of ``qconf``'s answers. They are empty where it is missing or forbidden.

    A stored ``drmaapool run`` holds a pickle of its backend, which may name this class.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], str] = {}
        self._obstacles: dict[str, str] = {}

    def resources(self, run: Run) -> list[Resource]:
        rows = (line.split() for line in self._ask(run, "-sc").splitlines())
        return [
            Resource(*row[:6])
            for row in rows
            if len(row) >= 6 and not row[0].startswith("#") and row[4] != "NO"
        ]

    def resource(self, run: Run, name: str) -> Resource | None:
        return next((r for r in self.resources(run) if name in (r.name, r.shortcut)), None)

    def memory_resource(self, run: Run) -> str:
        """A memory resource that is forced, else one that is consumable, else ``h_vmem``."""
        known = {resource.name: resource for resource in self.resources(run)}
        usual = [known[name] for name in _MEMORY_NAMES if name in known]
        forced = [r for r in usual if r.requestable == "FORCED"]
        counted = [r for r in usual if r.consumable != "NO"]
        return (forced or counted)[0].name if forced or counted else "h_vmem"

    def gpu_resource(self, run: Run) -> str | None:
        return choose_gpu_resource(
            r.name
            for r in self.resources(run)
            if r.consumable != "NO" and r.type in ("INT", "DOUBLE", "RSMAP")
        )

    def exclusive_resource(self, run: Run) -> str | None:
        """The resource that keeps other jobs off a job's hosts."""
        return next((r.name for r in self.resources(run) if r.relation == "EXCL"), None)

    def parallel_environment(self, run: Run, queue: str | None, wanted: str) -> str | None:
        """A parallel environment of ``queue`` that has the ``wanted`` allocation rule."""
        names = self._ask(run, "-spl").split()
        if len(names) > 1:
            queues = re.sub("@[^,]*", "", queue or ",".join(self.queues(run)))
            lists = re.findall(r"^pe_list\s+(.*)", self._ask(run, "-sq", queues), re.M)
            if lists:
                offered = set(re.split(r"[\s,=\[\]]+", " ".join(lists)))
                names = [name for name in names if name in offered]
        usual = [name for name in _ONE_NODE_NAMES if name in names]
        for name in dict.fromkeys(usual + names):
            if self.settings_of(run, name).get("allocation_rule") == wanted:
                return name
        return None

    def settings_of(self, run: Run, parallel_environment: str) -> dict[str, str]:
        return dict(
            re.findall(r"^(\w+)\s+(\S+)", self._ask(run, "-sp", parallel_environment), re.M)
        )

    def queues(self, run: Run) -> list[str]:
        return self._ask(run, "-sql").split()

    def queue_limits(self, run: Run, instance: str) -> list[str]:
        return re.findall(r"^[hs]_rt\s+([^\s,]+)", self._ask(run, "-sq", instance), re.M)

    def obstacle(self, run: Run, job_number: str) -> str:
        """Why a waiting job could not run even on an empty cluster, if that is so."""
        if job_number not in self._obstacles:
            said = run(["qalter", "-w", "v", job_number]).text  # This alters nothing.
            if "verification:" not in said:
                return ""
            # The check knows no load values. It calls them unknown, or says only that the
            # parallel environment offers no slots, so neither shows anything.
            never = "offers only" in said and "no suitable queues" in said
            never = never and "unknown resource" not in said
            self._obstacles[job_number] = "; ".join(said.splitlines()[-4:]) if never else ""
        return self._obstacles[job_number]

    def _ask(self, run: Run, *question: str) -> str:
        if question not in self._answers:
            output = run(["qconf", *question])
            if output.status == TIMED_OUT or (output.status and re.search(OUTAGE, output.text)):
                raise unavailable("qconf", output)
            if output.status:
                return ""
            self._answers[question] = output.stdout.replace("\\\n", " ")
        return self._answers[question]
