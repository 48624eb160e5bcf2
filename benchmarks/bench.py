"""A private Slurm on which programs are run one at a time, and swept away afterwards."""

from __future__ import annotations

import contextlib
import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import Rig, comes_true, kill_all, marked


class Failed(Exception):
    """A program ended badly, or not in time."""


class Bench:
    def __init__(self, rig: Rig, folder: Path) -> None:
        self.folder = folder
        self._rig = rig
        self._launcher: tuple[str, ...] = ()
        self.environ = environ = marked(rig.environ, folder)
        # The packages' own folders may be read-only, and each start would compile them again.
        environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # parsl looks for its scripts on PATH.
        environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environ["PATH"]])

    def variant(self, launcher: tuple[str, ...] = (), first_on_path: Path | None = None) -> Bench:
        """The same bench, with a command that starts Python, or a folder to import from first."""
        other = copy.copy(self)
        other._launcher = launcher
        if first_on_path:
            path = os.pathsep.join([str(first_on_path), self.environ["PYTHONPATH"]])
            other.environ = {**self.environ, "PYTHONPATH": path}
        return other

    def compile(self, modules: list[str]) -> None:
        """Compile these modules and all that they import."""
        self.python("-c", f"import {', '.join(modules)}", timeout=300)

    def python(self, *arguments: str, timeout: float) -> str:
        """Run Python and return its output. However it ends, no job or process of it is left."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                status = subprocess.run(
                    [*self._launcher, sys.executable, *arguments],
                    cwd=self.folder,
                    env=self.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                ).returncode
                ending = status and f"exit status {status}"
            except subprocess.TimeoutExpired:
                ending = f"not done in {timeout:.0f} s"
            finally:
                self._sweep()
            output.seek(0)
            text = output.read()
        if ending:
            raise Failed(f"{ending}:\n{text[-2000:]}")
        return text

    def _sweep(self) -> None:
        kill_all(self.folder)
        for line in self._rig.queue():
            self._rig.cancel(line.split()[0])
        if not comes_true(lambda: not self._rig.queue(), 120):
            raise RuntimeError(f"Cancelled jobs stay in the queue: {self._rig.queue()}")


@contextlib.contextmanager
def open_bench(cpus: int = 64) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with Rig("slurm", folder / "rig", cpus) as rig:
            yield Bench(rig, folder)
