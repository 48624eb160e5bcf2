"""One chaos run: deal the faults as the map goes on, then check what it delivered and left."""

from __future__ import annotations

import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.chaos.driver import BRAKE, CALM, FAULTY_PART, RUNNING, Driver, Result, answer
from benchmarks.chaos.faults import RETRIES, SHARES, SILENCE_SECONDS, Faults, Proof, schedule
from benchmarks.rig import Rig, comes_true, kill_all, marked, processes_of

_WORKERS = 6
_SECONDS_PER_FAULT = 0.25
_PROOF_SECONDS = 90
_STALL_SECONDS = 180
_CLEAN_UP_SECONDS = 90


@dataclass
class Outcome:
    """What a run did. It passed if ``problems`` is empty; if not, its ``folder`` is kept."""

    folder: Path
    hits: Counter[str] = field(default_factory=Counter)
    misses: int = 0
    delivered: int = 0
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)


def check_results(
    lives: list[tuple[bool, list[Result]]], items: int, unstored: Container[Result] = ()
) -> list[str]:
    """What is wrong with the results of each life of the driver, given whether it was ordered.

    The items of ``unstored`` results may run again.
    """
    problems = []
    first_call: dict[int, int] = {}
    for number, (ordered, results) in enumerate(lives):
        counts = Counter(item for item, _, _ in results)
        last = number == len(lives) - 1
        findings = {
            "wrong": [i for i, value, _ in results if value != answer(i) or i >= items],
            "delivered twice": [item for item, count in counts.items() if count > 1],
            "out of order": [r[0] for at, r in enumerate(results) if ordered and r[0] != at],
            "missing": [item for item in range(items if last else 0) if item not in counts],
            "run again though delivered before": [
                item for item, _, call in results if first_call.get(item, call) != call
            ],
        }
        first_call |= {result[0]: result[2] for result in results if result not in unstored}
        for what, found in findings.items():
            if found:
                problems.append(f"driver-{number}: {len(found)} results {what}: {found[:5]}")
    return problems


def run(system: str, items: int, faults: int, seed: int) -> Outcome:
    """Map ``items`` items on a new rig of this system, through at least ``faults`` faults."""
    began = time.monotonic()
    outcome = Outcome(Path(tempfile.mkdtemp(prefix="chaos-")).resolve())
    try:
        with Rig(system, outcome.folder / "rig") as rig:
            try:
                _Run(rig, outcome, items, faults, seed).go()
            finally:
                kill_all(outcome.folder)
                _keep_daemons_logs(outcome.folder)
    finally:
        if not outcome.problems:
            shutil.rmtree(outcome.folder, ignore_errors=True)
    outcome.seconds = time.monotonic() - began
    return outcome


def _keep_daemons_logs(folder: Path) -> None:
    """Copy them out of the rig, which is removed when it stops."""
    for path in (*folder.glob("rig/*/log/*"), *folder.glob("rig/*/spool/**/messages")):
        shutil.copy(path, folder / f"{path.parent.name}-{path.name}")


class _Run:
    def __init__(self, rig: Rig, outcome: Outcome, items: int, faults: int, seed: int) -> None:
        self._rig = rig
        self._outcome = outcome
        self._folder = outcome.folder
        (self._folder / RUNNING).mkdir()
        self._items = items
        self._seed = seed
        chance = random.Random(seed)
        self._plan = schedule(faults, chance)
        self._faults = Faults(rig, self._folder, chance)
        self._drivers: list[Driver] = []
        self._released = 0
        self._due: list[str] = []
        self._unproven: list[tuple[str, Proof, float]] = []

    def go(self) -> None:
        outcome = self._outcome
        try:
            self._map()
        finally:
            self._faults.close()
        self._take_proofs()
        lives = [(driver.settings["ordered"], driver.results()) for driver in self._drivers]
        outcome.delivered = len(lives[-1][1])
        unstored = set().union(*(driver.unstored() for driver in self._drivers))
        outcome.problems += check_results(lives, self._items, unstored)
        if short := Counter(self._plan) - outcome.hits:
            outcome.problems.append(f"The map ended before these faults hit: {dict(short)}")
        if not comes_true(lambda: not self._leftovers(), _CLEAN_UP_SECONDS, pause=0.5):
            outcome.problems += self._leftovers()

    def _map(self) -> None:
        driver = self._start_driver()
        done, stored, moved = 0, 0, time.monotonic()
        while (status := driver.process.poll()) is None:
            # The checkpoint's size too, since ordered results can all wait behind one item.
            mark = max(driver.count(), done), self._stored()
            if mark != (done, stored):
                (done, stored), moved = mark, time.monotonic()
            elif time.monotonic() - moved > _STALL_SECONDS:
                driver.dump_stacks()
                time.sleep(1)
                driver.process.kill()
                driver.process.wait()
                self._outcome.problems.append(f"No result came for {_STALL_SECONDS} s.")
                continue
            self._take_proofs()
            self._release(done)
            if self._deal(driver) == "driver killed":
                driver = self._start_driver()
            time.sleep(0.05)
        if status:
            self._outcome.problems.append(
                f"The driver ended with status {status}:\n{driver.output()[-3000:]}"
            )

    def _stored(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "checkpoint").stat().st_size
        return 0

    def _release(self, done: int) -> None:
        """Let the faults fall due that the map has reached, and hold it back if they lag."""
        reached = min(len(self._plan), int(done / (FAULTY_PART * self._items) * len(self._plan)))
        self._due += self._plan[self._released : reached]
        self._released = reached
        if self._outcome.hits.total() == len(self._plan):
            (self._folder / CALM).touch()
        if len(self._due) > max(2, len(self._plan) // 20):
            (self._folder / BRAKE).touch()
        else:
            (self._folder / BRAKE).unlink(missing_ok=True)

    def _deal(self, driver: Driver) -> str | None:
        for kind in dict.fromkeys(self._due):
            # The end of a driver ends its jobs, which would pass for the proof of other faults.
            if kind == "driver killed" and any(
                other != "controller restarted" for other, _, _ in self._unproven
            ):
                continue
            if dealt := self._faults.deal(kind, driver):
                self._due.remove(kind)
                self._unproven.append((kind, dealt[1], time.monotonic()))
                line = f"{time.strftime('%H:%M:%S')} at {driver.count():,}: {kind} ({dealt[0]})"
                print(line, file=sys.stderr)
                with open(self._folder / "faults.log", "a") as log:
                    print(line, file=log)
                return kind
        return None

    def _take_proofs(self) -> None:
        for entry in list(self._unproven):
            kind, proof, when = entry
            if proof():
                self._outcome.hits[kind] += 1
            elif time.monotonic() - when > _PROOF_SECONDS:
                self._outcome.misses += 1
                self._due.append(kind)
            else:
                continue
            self._unproven.remove(entry)

    def _start_driver(self) -> Driver:
        number = len(self._drivers)
        chance = random.Random(f"{self._seed}-{number}")
        options = {
            "processes": _WORKERS,
            "backend": self._rig.system,
            "via": chance.choice([None, "commands"]),
            "workers_per_job": chance.choice([1, 2, 2]),
            "retries": RETRIES,
            "shared_dir": str(self._folder / "shared"),
        }
        settings = {
            "items": self._items,
            "seconds": _SECONDS_PER_FAULT * _WORKERS * len(self._plan) / self._items,
            "ordered": chance.random() < 0.3,
            "options": options,
        }
        environ = marked(self._rig.environ, self._folder)
        environ["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = f"{SILENCE_SECONDS}s"
        self._drivers.append(Driver(self._folder, number, settings, environ))
        return self._drivers[-1]

    def _leftovers(self) -> list[str]:
        left = [f"A job is left: {line.strip()}" for line in self._rig.queue()]
        for process in processes_of(self._folder):
            with contextlib.suppress(psutil.Error):
                left.append(f"A process is left: {process.pid} {' '.join(process.cmdline())[:200]}")
        return left + [f"A folder is left: {path}" for path in self._folder.glob("shared/*")]


def table(outcomes: dict[str, Outcome]) -> str:
    """The counts as a Markdown table, with a column for each batch system."""
    columns = outcomes.values()
    rows = [["", *outcomes], ["---"] + ["---:"] * len(outcomes)]
    rows += [[kind, *(o.hits[kind] for o in columns)] for kind in SHARES]
    rows += [
        ["faults that hit", *(o.hits.total() for o in columns)],
        ["missed, and dealt again", *(o.misses for o in columns)],
        ["results", *(f"{o.delivered:,}" for o in columns)],
        ["seconds", *(round(o.seconds) for o in columns)],
        ["verdict", *("FAILED" if o.problems else "passed" for o in columns)],
    ]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
