"""A batch system of the run's own, and the processes that belong to a run."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parent.parent
MARK = "BENCHMARK_RUN"
"""The variable that holds a run's folder, in each process that the run starts."""

_INHERITED = ("SGE_", "SLURM_", "SBATCH_", "DRMAAPOOL_", "DRMAA_", "RIG_")


class Rig:
    """A private Grid Engine or Slurm, which may be stopped without harm to anyone.

    Attributes:
        environ: The environment in which commands reach this rig and no other.
    """

    def __init__(self, system: str, folder: Path, cpus: int = 64) -> None:
        self.system = system
        self.environ = {k: v for k, v in os.environ.items() if not k.startswith(_INHERITED)}
        self.environ.update(RIG_DIR=str(folder), RIG_CPUS=str(cpus))

    def __enter__(self) -> Rig:
        try:
            self.control("up")
            words = shlex.split(self.control("env"))
        except BaseException:
            self.__exit__()
            raise
        self.environ.update(word.split("=", 1) for word in words if word != "export")
        return self

    def __exit__(self, *exception: object) -> None:
        self.control("down")

    def control(self, verb: str) -> str:
        result = self._run(str(CHECKOUT / "rig" / "cluster"), verb, self.system)
        if result.returncode:
            raise RuntimeError(f"`rig/cluster {verb} {self.system}` failed: {result.stderr}")
        return result.stdout

    def answers(self) -> bool:
        if self.system == "slurm":
            return "UP" in self._run("scontrol", "ping").stdout
        return self._run("qconf", "-sh").returncode == 0

    def cancel(self, job_id: str) -> bool:
        return self._run("scancel" if self.system == "slurm" else "qdel", job_id).returncode == 0

    def queue(self) -> list[str]:
        """A line for each job that waits or runs, which starts with its id."""
        if self.system == "slurm":
            result, heading = self._run("squeue", "--noheader", "--all", "--array"), 0
        else:
            result, heading = self._run("qstat", "-u", "*"), 2
        result.check_returncode()
        return result.stdout.splitlines()[heading:]

    def _run(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            words, env=self.environ, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )


def marked(environ: dict[str, str], folder: Path) -> dict[str, str]:
    """The environment for a run's processes, in which its workers can import the benchmarks."""
    path = os.pathsep.join(filter(None, [str(CHECKOUT), environ.get("PYTHONPATH")]))
    records = str(folder / "state")
    return {**environ, MARK: str(folder), "PYTHONPATH": path, "XDG_STATE_HOME": records}


def processes_of(folder: Path) -> list[psutil.Process]:
    """The live processes that carry the mark of the run in this folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real == os.getuid() and process.environ().get(MARK) == str(folder):
                found.append(process)
    return found


def kill_all(folder: Path) -> None:
    for process in processes_of(folder):
        with contextlib.suppress(psutil.Error):
            process.kill()


def comes_true(condition: Callable[[], object], seconds: float, pause: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


@contextlib.contextmanager
def tidy_on_signal() -> Iterator[None]:
    """Let `timeout` and a closed terminal end the program as Ctrl-C does, with its clean-up."""
    numbers = (signal.SIGTERM, signal.SIGHUP)

    def leave(number: int, frame: object) -> None:
        # `timeout` signals twice, and the second must not interrupt the clean-up.
        for each in numbers:
            signal.signal(each, lambda *_: None)
        sys.exit(128 + number)

    before = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        if before[number] is not signal.SIG_IGN:
            signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
