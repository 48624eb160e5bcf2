"""Each kind of fault: how it is dealt, and how it is known to have hit."""

from __future__ import annotations

import contextlib
import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

import drmaapool
from benchmarks.chaos.driver import Driver, running_link
from benchmarks.rig import Rig, comes_true, processes_of

Proof = Callable[[], bool]
"""Comes true once the fault has hit."""

# Those that cost a job or the driver take many seconds to recover from, and so are the rarest.
SHARES = {
    "runner killed": 0.385,
    "connection reset": 0.25,
    "helper killed": 0.10,
    "quota filled": 0.08,
    "worker paused": 0.05,
    "worker killed": 0.04,
    "job cancelled": 0.04,
    "driver stopped": 0.03,
    "worker frozen": 0.01,
    "driver killed": 0.01,
    "controller restarted": 0.005,
}

SILENCE_SECONDS = 12
"""After how long the pool takes a silent job for dead."""

RETRIES = 2
"""The pool's option. A killed runner counts against its item, so no item meets more kills."""

# One stop of the driver in so many lasts longer than that.
_LONG_STOP_EVERY = 12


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


def _item_of(runner: psutil.Process, link: Path) -> str | None:
    """The item that a runner is in, once it has stopped."""
    if comes_true(lambda: _status(runner) == psutil.STATUS_STOPPED, 2, pause=0.002):
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(link)
    return None


def _thaw(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.resume()


def _limit_file_size(processes: list[psutil.Process], size: int | None) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            _, hard = process.rlimit(resource.RLIMIT_FSIZE)
            process.rlimit(resource.RLIMIT_FSIZE, (hard if size is None else size, hard))


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


class Faults:
    """Deals faults to one run's own processes and rig."""

    def __init__(self, rig: Rig, folder: Path, chance: random.Random) -> None:
        self._rig = rig
        self._folder = folder
        self._chance = chance
        self._background = ThreadPoolExecutor(3)
        # The latest fault of each kind that lasts a while. Its result is whether it hit.
        self._lasting: dict[str, Future[bool]] = {}
        self._stops = 0
        self._struck: set[psutil.Process] = set()
        self._kills: Counter[str] = Counter()
        self._pauses: dict[psutil.Process, threading.Timer] = {}

    def deal(self, kind: str, driver: Driver) -> tuple[str, Proof] | None:
        """Return the victim's name and the proof, or ``None`` if there is no victim just now."""
        method = getattr(self, "_" + kind.replace(" ", "_"))
        try:
            return method(driver)
        except psutil.NoSuchProcess:
            return None

    def close(self) -> None:
        self._background.shutdown()
        for fault in self._lasting.values():
            fault.result()

    def _runner_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in self._workers(driver):
            for runner in worker.children():
                link = self._folder / running_link(worker.pid, runner.pid)
                if runner in self._struck or not link.is_symlink():
                    continue
                runner.suspend()  # So that it cannot go on to another item.
                item = _item_of(runner, link)
                if item is not None and self._kills[item] < RETRIES:
                    self._kills[item] += 1
                    return f"{runner.pid} in job {job_id}, at item {item}", self._kill(runner)
                runner.resume()
        return None

    def _worker_killed(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in self._workers(driver):
            return f"job {job_id}", self._kill(worker)
        return None

    def _job_cancelled(self, driver: Driver) -> tuple[str, Proof] | None:
        for job_id, worker in [] if self._under_way("restart") else self._workers(driver):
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
        if not self._helper(driver) or not driver.connected_jobs or self._under_way("stop"):
            return None
        number = self._chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        driver.process.send_signal(number)
        driver.process.wait(60)
        if driver.process.returncode == 0:
            return None
        return f"{driver.folder.name}, by {number.name}", lambda: True

    def _connection_reset(self, driver: Driver) -> tuple[str, Proof] | None:
        if not driver.connected_jobs or self._under_way("stop"):
            return None
        victim = driver.reset_connection(self._chance.getrandbits(32))
        return (victim, lambda: True) if victim else None

    def _driver_stopped(self, driver: Driver) -> tuple[str, Proof] | None:
        if not driver.connected_jobs or self._under_way("stop"):
            return None
        process = psutil.Process(driver.process.pid)
        self._stops += 1
        long = self._stops % _LONG_STOP_EVERY == 2
        seconds = SILENCE_SECONDS + 3 if long else self._chance.uniform(0.3, 2)

        def stop() -> bool:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                time.sleep(seconds)
            stopped = _status(process) == psutil.STATUS_STOPPED
            _thaw([process])
            return stopped

        return f"for {seconds:.1f} s", self._begin("stop", stop)

    def _quota_filled(self, driver: Driver) -> tuple[str, Proof] | None:
        helper = driver.connected_jobs and not self._under_way("quota") and self._helper(driver)
        if not helper:
            return None
        process, seconds = psutil.Process(driver.process.pid), self._chance.uniform(0.3, 2)

        def fill() -> bool:
            began = time.monotonic_ns()
            _limit_file_size([process, helper], 0)
            time.sleep(seconds)
            hit = comes_true(lambda: driver.last_refusal > began, 30)
            # What they have started meanwhile has inherited the limit.
            _limit_file_size([helper, process], None)
            for _ in range(2):
                _limit_file_size(_descendants(process), None)
            driver.quota_full.append((began, time.monotonic_ns()))
            return hit

        return f"for {seconds:.1f} s", self._begin("quota", fill)

    def _controller_restarted(self, driver: Driver) -> tuple[str, Proof] | None:
        if self._under_way("restart"):
            return None
        seconds = self._chance.uniform(1, 5)
        return self._rig.system, self._begin("restart", lambda: self._outage(seconds))

    def _outage(self, seconds: float) -> bool:
        self._rig.control("stop-controller")
        time.sleep(seconds)
        was_down = not self._rig.answers()
        self._rig.control("start-controller")
        return was_down

    def _begin(self, name: str, fault: Callable[[], bool]) -> Proof:
        future = self._lasting[name] = self._background.submit(fault)
        return lambda: future.done() and future.result()

    def _under_way(self, name: str) -> bool:
        return name in self._lasting and not self._lasting[name].done()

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
                self._pauses[worker] = threading.Timer(seconds, _thaw, [family])
                self._pauses[worker].start()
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
        connected, found = driver.connected_jobs, []
        for process in processes_of(self._folder) if connected else ():
            # Until its pause is quite over, a runner that `_runner_killed` stops may be resumed.
            paused = process in self._pauses and self._pauses[process].is_alive()
            able = process not in self._struck and _status(process) != psutil.STATUS_STOPPED
            if able and not paused and _runs(process, "drmaapool.worker.agent"):
                with contextlib.suppress(psutil.Error):
                    job = drmaapool.job_info(process.environ())
                    # Between fork and exec, a new runner looks like its parent.
                    forked = _runs(process.parent() or process, "drmaapool.worker.agent")
                    if job and job.job_id in connected and not forked:
                        found.append((job.job_id, process))
        found.sort(key=lambda pair: pair[0])
        self._chance.shuffle(found)
        return found
