"""What a display reads from a pool or a cluster, and what its controls do to it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.job import Job
from drmaapool.options import Options
from drmaapool.pool.engine import Engine
from drmaapool.pool.front import Front
from drmaapool.pool.report import Report
from drmaapool.pool.work import Tally

if TYPE_CHECKING:
    from drmaapool.cluster.cluster import Cluster
    from drmaapool.pool.cluster import PoolCluster

_LOGS = 3
_LOG_BYTES = 8000
_LOG_LINES = 40
# A shared file system may show a job's last lines this long after they were written.
_LOG_SETTLES = 90.0
_PAST_MAPS = 3


@dataclass(frozen=True)
class MapView:
    """One piece of work. ``left`` is an estimate in seconds, once its pace has been seen."""

    tally: Tally
    live: bool
    left: float | None = None


@dataclass(frozen=True)
class View:
    """A pool or cluster at one moment.

    Attributes:
        workers: How many have connected.
        bounds: The fewest and the most workers that are wanted.
        maps: Recent and current work.
        problems: What stands in the way of new jobs.
        logs: The jobs that failed last, each with the end of its log.
    """

    kind: str
    backend: str
    options: Options
    phase: Literal["open", "closing", "closed"]
    workers: int
    bounds: tuple[int, float]
    jobs: list[Job]
    maps: list[MapView]
    report: Report | None
    problems: list[str]
    logs: list[tuple[Job, str]]


class Subject:
    """A pool, an executor or a cluster, as a display sees it.

    Of a pool it holds only the engine, so a pool that the user drops still closes.
    """

    @staticmethod
    def exists(shown: Any) -> bool:
        """Whether there is anything to look at: not before an asynchronous cluster is awaited."""
        return isinstance(shown, Front) or bool(shown._has_fleet)

    def __init__(self, shown: Any) -> None:
        self._kind = type(shown).__name__
        self._cluster: Any = None
        self._engine: Engine | None = None
        if isinstance(shown, Front):
            self._engine = shown._engine
        elif isinstance(shown._listener, Engine):
            self._engine, self._kind = shown._listener, "Pool"
        else:
            self._cluster = shown
        self.fleet: Fleet = self._engine.fleet if self._engine else shown._fleet
        self._tallies: list[Tally] = []
        self._first_seen: dict[Tally, tuple[float, int]] = {}
        self._logs: dict[str, str] = {}

    @property
    def closed(self) -> bool:
        return self.fleet.closed

    def cluster(self) -> Cluster | PoolCluster:
        """The dask cluster. A pool starts its scheduler for this, so `look` does without."""
        return self._engine.cluster() if self._engine else self._cluster

    def dashboard_link(self) -> str:
        """Empty while no scheduler runs. Asking opens the dashboard to this host's users."""
        cluster = self._engine._cluster if self._engine else self._cluster
        return "" if cluster is None or self.closed else str(cluster.dashboard_link)

    def look(self) -> View:
        """Read what is known already. The batch system is not asked."""
        fleet, engine = self.fleet, self._engine
        closed = self.closed  # First, so that a view of something closed is its last state.
        with fleet.reading() as ledger:
            workers = sum(e.workers for e in ledger.open.values() if e.phase == "connected")
            problems = [str(d.error or d.obstacle) for d in ledger.demands.values() if d.want]
            demand = ledger.demands.get(fleet.shape)
        jobs = fleet.jobs()
        return View(
            kind=self._kind,
            backend=fleet.backend.name,
            options=fleet.options,
            phase="closed" if closed else "closing" if engine and not engine.accepting else "open",
            workers=workers,
            bounds=self._bounds(demand.want if demand else 0),
            jobs=jobs,
            maps=self._maps(),
            report=engine.recorder.report([]) if engine else None,
            problems=[] if closed else list(filter(None, dict.fromkeys([*problems, fleet.outage]))),
            logs=self._failed_logs(jobs),
        )

    def _bounds(self, jobs_wanted: int) -> tuple[int, float]:
        if self._engine:
            return self._engine.staffing.floor, self._engine.staffing.ceiling
        adaptive = self._cluster._adapter
        if adaptive is not None and adaptive.periodic_callback:
            return adaptive.minimum, adaptive.maximum
        wanted = jobs_wanted * self.fleet.options.workers_per_job
        return wanted, wanted

    def _maps(self) -> list[MapView]:
        live = self._engine.progress.tallies if self._engine else []
        past = [tally for tally in self._tallies if tally not in live][-_PAST_MAPS:]
        self._tallies = [*past, *live]
        # The pace counts from the first result, since the wait in the queue says nothing of it.
        now = time.monotonic()
        self._first_seen = {
            tally: self._first_seen.get(tally, (now, tally.done))
            for tally in live
            if tally.done > tally.restored
        }
        return [MapView(tally, tally in live, self._left(tally, now)) for tally in self._tallies]

    def _left(self, tally: Tally, now: float) -> float | None:
        then, done_then = self._first_seen.get(tally, (now, 0))
        if tally.total is None or then == now or tally.done == done_then:
            return None
        return (now - then) * (tally.total - tally.done) / (tally.done - done_then)

    def _failed_logs(self, jobs: list[Job]) -> list[tuple[Job, str]]:
        failed = sorted((job for job in jobs if job.state == "failed"), key=lambda j: j.ended or 0)
        logs = [(job, self._log(job)) for job in reversed(failed[-_LOGS:])]
        self._logs = {job.id: text for job, text in logs}
        return logs

    def _log(self, job: Job) -> str:
        if job.id in self._logs and time.time() - (job.ended or 0) > _LOG_SETTLES:
            return self._logs[job.id]
        lines = self.fleet.journal.read(job.id, _LOG_BYTES).rstrip().splitlines()
        return "\n".join(lines[-_LOG_LINES:])
