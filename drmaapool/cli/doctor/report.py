"""The doctor's report: it surveys the site, tries a job, and prints each finding as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import drmaapool
from drmaapool.backends import choose_backend
from drmaapool.cli.doctor import display, survey
from drmaapool.cli.doctor.trial import STEPS, Step, TrialJob
from drmaapool.config.options import load_options
from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.manager import JobManager


class DoctorReport:
    """Gathers the findings in `data`, and prints each as it is known unless ``quiet``."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._shown = 0
        self.data: dict[str, Any] = {"format": 1, "ok": False, "steps": []}
        self.data |= dict.fromkeys(("driver", "batch_systems", "settings", "backend", "route"))

    def fill(self, given: Mapping[str, Any], timeout: float) -> None:
        """All of the report on this machine."""
        self.add_driver("driver")
        self.check(given, timeout)
        self.finish(("settings", *STEPS), "here")

    def check(self, given: Mapping[str, Any], timeout: float) -> None:
        """Survey this machine, and try a job from it."""
        try:
            manager = self._survey(given)
        except Error as error:
            fix = "Correct the setting that is named above. `drmaapool doctor --help` lists them."
            self.add_step(Step("settings", False, str(error), fix))
        else:
            with contextlib.closing(manager):
                self.add("route", survey.route(manager), display.route)
                self.add_step(Step("settings", True, "they can be honoured"))
                TrialJob(manager, given, timeout, self._say_why_waiting).run(self.add_step)

    def finish(self, steps: Sequence[str], where: str) -> None:
        """Add those of the ``steps`` that were not reached, and the verdict."""
        for name in steps[len(self.data["steps"]) :]:
            self.add_step(Step(name, None))
        self.data["ok"] = all(step["ok"] for step in self.data["steps"])
        self._say(
            f"\nPools work {where}." if self.data["ok"] else f"\nPools do not work {where} yet."
        )

    def add_driver(self, name: str) -> None:
        """Add this process's host and versions."""
        driver = {"drmaapool": drmaapool.__version__, "host": socket.gethostname()}
        driver |= {"python": platform.python_version(), "executable": sys.executable}
        self.add(name, driver, display.driver)

    def _survey(self, given: Mapping[str, Any]) -> JobManager:
        self.add("batch_systems", survey.batch_systems(), display.batch_systems)
        options = load_options(given, for_pool=True)
        if options.cluster is not None:
            raise ConfigError(
                f"`cluster` is set ({options.sources['cluster']}), so pools submit no jobs, and "
                "there is none to try. Leave it out, or name a batch system with --backend."
            )
        self.add("settings", survey.settings(options), display.settings)
        backend = choose_backend(options.backend, os.environ)
        self.add("backend", survey.site(options, backend), display.backend)
        return JobManager(dataclasses.replace(options, backend=backend), "pool")

    def add(self, name: str, found: Any, lines: Callable[[Any], list[str]]) -> None:
        self.data[name] = found
        self._say("\n".join(lines(found)) + "\n")

    def add_step(self, step: Step, *, show: bool = True) -> None:
        """Without ``show`` it is printed with the next, since other sections are still to come."""
        self.data["steps"].append(step._asdict())
        if not show:
            return
        if not self._shown:
            self._say("Checks")
        for each in self.data["steps"][self._shown :]:
            self._say(display.step(**each))
        self._shown = len(self.data["steps"])

    def _say_why_waiting(self, reason: str) -> None:
        text = f"         the job waits: {reason}"
        print(text, file=sys.stderr if self._quiet else sys.stdout, flush=True)

    def _say(self, text: str) -> None:
        if not self._quiet:
            print(text, flush=True)
