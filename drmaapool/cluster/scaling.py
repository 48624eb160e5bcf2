"""Keeping a plain cluster at the size that is wanted, through lulls and walltimes."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

from drmaapool.cluster import retiring
from drmaapool.cluster.adapting import Adaptive
from drmaapool.cluster.amounts import job_of
from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.hub import Hub
from drmaapool.cluster.ledger import Ledger
from drmaapool.cluster.retiring import Team
from drmaapool.cluster.starts import ROUNDS
from drmaapool.cluster.waiting import Herald, Scatters
from drmaapool.errors import WorkerStartError
from drmaapool.units import format_duration

_TICK = 0.5
# How long running tasks may hold up a user's own order to shrink.
_GRACE = 10.0


@dataclass
class Goal:
    """What the user has asked for. It changes under the fleet's lock.

    Attributes:
        jobs: The size to keep; while adapting, the size just now.
        unwanted: Jobs that the user has named to go.
    """

    jobs: int = 0
    adaptive: Adaptive | None = None
    unwanted: set[str] = field(default_factory=set)


class Scaler:
    """Tells the ledger what is wanted, and retires running jobs. It runs on dask's loop."""

    def __init__(self, goal: Goal, fleet: Fleet, hub: Hub, scheduler: Scheduler) -> None:
        self._goal = goal
        self._fleet = fleet
        self._hub = hub
        self._scheduler = scheduler
        self._herald = Herald(fleet, scheduler)
        self._scatters = Scatters(fleet, scheduler)
        self._wake = asyncio.Event()
        self._leaving: dict[str, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._stopped = False
        self._too_short: set[int] = set()
        self._spawn(self._run())

    def wake(self) -> None:
        """Act on a new goal now. Call it on the loop."""
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Future[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._fleet.journal.warning(f"Retiring a job failed: {task.exception()!r}")

    async def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            try:
                with self._fleet.reading() as ledger:
                    self._step(ledger, time.monotonic())
                self._herald.tell(time.monotonic())
            except Exception as error:
                self._fleet.journal.warning(f"Scaling failed, and is tried again: {error!r}")
                await asyncio.sleep(5)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK)

    def _step(self, ledger: Ledger, now: float) -> None:
        want, keep, most = self._aim(ledger, now)
        teams = []
        for team in self._teams(ledger):
            entry = team.entry
            if entry.phase not in ("queued", "connected"):
                # A node that fell silent never closes its workers' connections.
                self._spawn(retiring.remove(self._scheduler, team, blame=entry.phase != "released"))
            elif most == 0:
                self._drop(team, "the cluster was scaled to zero")
            elif entry.phase == "connected" and entry.time_left(now) <= 0:
                self._drop(team, "its walltime is over", cut_short=True)
                self._judge_walltime(team)
            elif entry.phase == "connected" and entry.id not in self._leaving:
                teams.append(team)
        self._leaving = {job: task for job, task in self._leaving.items() if job in ledger.open}
        for team in teams:
            if team.entry.id in self._goal.unwanted:
                self._retire(team, "no longer needed", _GRACE)
        self._goal.unwanted &= {job for job in ledger.open if job not in self._leaving}
        self._relieve([team for team in teams if team.entry.id not in self._leaving], want, now)
        self._shrink([team for team in teams if not team.entry.expiring], keep, most)

    def _aim(self, ledger: Ledger, now: float) -> tuple[int, int, float]:
        """How many jobs are wanted, are kept if they exist, and are allowed."""
        goal, shape = self._goal, self._fleet.shape
        if goal.adaptive and goal.adaptive.periodic_callback:
            want, keep = goal.adaptive._decide(
                self._scheduler, goal.jobs, now, data_waits=self._scatters.waiting > 0
            )
            most = goal.adaptive._bounds()[1]
            goal.jobs = max(want, min(keep, len(ledger.active(shape))))
        else:
            most = want = keep = goal.jobs
        demand = ledger.demands[shape]
        if (demand.want, demand.keep) != (want, keep):
            with self._fleet.changing():
                if demand.error and not demand.want:
                    ledger.forgive(shape)
                ledger.want(shape, want, keep)
        return want, keep, most

    def _teams(self, ledger: Ledger) -> list[Team]:
        teams = {job: Team(e) for job, e in ledger.open.items() if e.phase == "connected"}
        for worker in self._scheduler.workers.values():
            entry = ledger.jobs.get(job_of(worker.name, ledger.jobs))
            if entry is not None:
                teams.setdefault(entry.id, Team(entry)).workers.append(worker)
        return list(teams.values())

    def _relieve(self, teams: list[Team], want: int, now: float) -> None:
        """Replace the jobs that near their walltime. Each works on until it has a successor."""
        mortal = [team for team in teams if team.entry.time_left(now) < math.inf]
        for team in mortal:
            if not team.entry.expiring and team.entry.time_left(now) < team.notice:
                with self._fleet.changing():
                    team.entry.expiring = True
        old = [team for team in mortal if team.entry.expiring]
        old.sort(key=lambda team: team.entry.time_left(now))
        latest = max((team.entry.time_left(now) for team in teams), default=0.0)
        for rank, team in enumerate(old):
            last_call = team.entry.time_left(now) < team.moving_time
            if rank < len(teams) - want or (last_call and latest > 2 * team.moving_time):
                self._retire(team, "its walltime is nearly over", math.inf)

    def _shrink(self, teams: list[Team], keep: int, most: float) -> None:
        """The ledger has cancelled queued jobs first. Of the others, the cheapest to lose go."""
        teams.sort(key=lambda team: (team.busy, team.nbytes, team.entry.submitted))
        for rank, team in enumerate(teams[: max(0, len(teams) - keep)]):
            if rank < len(teams) - most:
                self._retire(team, "no longer needed", _GRACE)
            elif not team.busy:
                self._retire(team, "it was idle", math.inf)

    def _judge_walltime(self, team: Team) -> None:
        """Stop replacing jobs whose time is up as soon as they connect."""
        entry = team.entry
        self._too_short = self._too_short | {entry.submission} if team.life < 1 else set()
        if len(self._too_short) >= ROUNDS:
            self._too_short = set()
            with self._fleet.changing() as ledger:
                ledger.demands[entry.shape].error = WorkerStartError(
                    f"Jobs keep reaching their walltime of {format_duration(entry.limit or 0)} "
                    f"as their workers connect; the last was {entry.id}. Raise `walltime`."
                )

    def _retire(self, team: Team, reason: str, patience: float) -> None:
        async def retire() -> None:
            await retiring.drain(self._scheduler, team, patience)
            del self._leaving[team.entry.id]
            self._drop(team, reason, cut_short=patience == math.inf)

        with self._fleet.changing():
            team.entry.expiring, team.entry.reason = True, "handing over its work"
        self._leaving[team.entry.id] = self._spawn(retire())

    def _drop(self, team: Team, reason: str, *, cut_short: bool = False) -> None:
        job, journal = team.entry.id, self._fleet.journal
        if draining := self._leaving.pop(job, None):
            draining.cancel()
        # Such a task may fit in no job. Blaming it makes that an error in the end, not a loop.
        long = [task.key for task, age in team.running.items() if cut_short and age > team.life / 2]
        if long:
            journal.warning(
                f"Task {long[0]!r} had not finished by the end of job {job}, whose walltime is "
                f"{format_duration(team.entry.limit or 0)}, and starts again. Raise `walltime`."
            )
        if cut_short and (lost := team.unique_results()):
            journal.warning(
                f"Job {job} reached its walltime before another could take over {lost} of its "
                "results. dask computes them again, but data that was scattered is lost."
            )
        self._hub.dismiss(job, reason)
        self._spawn(retiring.remove(self._scheduler, team, blame=bool(long)))
