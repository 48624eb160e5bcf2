"""Each kind of fault: how it is dealt, and how it is known to have hit."""

from __future__ import annotations

import contextlib
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

import drmaapool
from benchmarks.chaos.driver import Driver
from benchmarks.rig import Rig, processes_of

Proof = Callable[[], bool]
"""Comes true once the fault has hit."""

SHARES = {
    "runner killed": 0.50,
    "worker killed": 0.10,
    "job cancelled": 0.10,
    "helper killed": 0.17,
    "worker paused": 0.06,
    "worker frozen": 0.03,
    "controller restarted": 0.01,
    "driver killed": 0.03,
}


def schedule(count: int, chance: random.Random) -> list[str]:
    """At least ``count`` faults, with every kind among them, in a random order."""
    kinds = [kind for kind, share in SHARES.items() for _ in range(max(1, int(share * count)))]
    kinds += ["runner killed"] * (count - len(kinds))
    chance.shuffle(kinds)
    return kinds


def _status(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        if process.is_running():
            return process.status()
    return psutil.STATUS_DEAD


def _gone(process: psutil.Process) -> bool:
    return _status(process) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _runs(process: psutil.Process, module: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(module in word for word in process.cmdline())
    return False


def _thaw(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.resume()


class Faults:
    """Deals faults to one run's own processes and rig."""

    def __init__(self, rig: Rig, folder: Path, chance: random.Random) -> None:
        self._rig = rig
        self._folder = folder
        self._chance = chance
        self._background = ThreadPoolExecutor(1)
        self._restart: Future[bool] | None = None
        self._struck: set[psutil.Process] = set()

    def deal(self, kind: str, driver: Driver) -> tuple[str, Proof] | None:
        """Return the victim's name and the proof, or ``None`` if there is no victim just now."""
        method = getattr(self, "_" + kind.replace(" ", "_"))
        try:
            return method(driver)
        except psutil.NoSuchProcess:
            return None

    def close(self) -> None:
        self._background.shutdown()
        if self._restart:
            self._restart.result()

    def _runner_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in self._workers(driver):
            for runner in worker.children():
                # Its second thread starts when it is ready for items.
                if runner not in self._struck and runner.num_threads() > 1:
                    return f"{runner.pid} in job {job_id}", self._kill(runner)
        return None

    def _worker_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in self._workers(driver):
            return f"job {job_id}", self._kill(worker)
        return None

    def _job_cancelled(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in [] if self._restarting() else self._workers(driver):
            if self._rig.cancel(job_id):
                self._struck.add(worker)
                return f"job {job_id}", lambda worker=worker: _gone(worker)
        return None

    def _worker_paused(self, driver: Driver) -> tuple[str, Proof] | None:
        return self._stop(driver, seconds=self._chance.uniform(0.5, 3))

    def _worker_frozen(self, driver: Driver) -> tuple[str, Proof] | None:
        return self._stop(driver, seconds=None)

    def _helper_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        helper = self._helper(driver)
        return helper and (str(helper.pid), self._kill(helper))

    def _driver_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        # Without its helper, that would be the death of the whole machine, which leaves files.
        if not self._helper(driver) or not driver.connected_jobs():
            return None
        number = self._chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        driver.process.send_signal(number)
        driver.process.wait(60)
        if driver.process.returncode == 0:
            return None
        return f"{driver.folder.name}, by {number.name}", lambda: True

    def _controller_restarted(self, driver: Driver) -> tuple[str, Proof] | None:
        if self._restarting():
            return None
        restart = self._restart = self._background.submit(self._outage, self._chance.uniform(1, 5))
        return self._rig.system, lambda: restart.done() and restart.result()

    def _outage(self, seconds: float) -> bool:
        self._rig.control("stop-controller")
        time.sleep(seconds)
        was_down = not self._rig.answers()
        self._rig.control("start-controller")
        return was_down

    def _restarting(self) -> bool:
        return self._restart is not None and not self._restart.done()

    def _kill(self, process: psutil.Process) -> Proof:
        if _gone(process):
            raise psutil.NoSuchProcess(process.pid)
        process.kill()
        self._struck.add(process)
        return lambda: _gone(process)

    def _stop(self, driver: Driver, seconds: float | None) -> tuple[str, Proof] | None:
        for job_id, worker in self._workers(driver):
            worker.suspend()
            family = [worker, *worker.children()]
            for runner in family[1:]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    runner.suspend()
            if seconds is not None:
                threading.Timer(seconds, _thaw, [family]).start()
            return f"job {job_id}", lambda w=worker: _status(w) == psutil.STATUS_STOPPED
        return None

    def _helper(self, driver: Driver) -> psutil.Process | None:
        for child in psutil.Process(driver.process.pid).children():
            # It starts its threads when it has taken over the jobs.
            ready = _runs(child, "drmaapool.submit.helper") and child.num_threads() > 2
            if ready and child not in self._struck:
                return child
        return None

    def _workers(self, driver: Driver) -> list[tuple[str, psutil.Process]]:
        """The main process of each job that is at work for this driver, in a random order."""
        connected, found = driver.connected_jobs(), []
        for process in processes_of(self._folder) if connected else ():
            able = process not in self._struck and _status(process) != psutil.STATUS_STOPPED
            if able and _runs(process, "drmaapool.worker.agent"):
                with contextlib.suppress(psutil.Error):
                    job = drmaapool.job_info(process.environ())
                    # Between fork and exec, a new runner looks like its parent.
                    forked = _runs(process.parent() or process, "drmaapool.worker.agent")
                    if job and job.job_id in connected and not forked:
                        found.append((job.job_id, process))
        found.sort(key=lambda pair: pair[0])
        self._chance.shuffle(found)
        return found
