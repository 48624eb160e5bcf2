"""The doctor's round: survey the site, try a job, and report as it goes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import socket
import sys
from collections.abc import Mapping
from typing import Any

import drmaapool
from drmaapool.backends import choose_backend
from drmaapool.cli.doctor import display, survey
from drmaapool.cli.doctor.trial import STEPS, Step, Trial
from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import Error
from drmaapool.options import load_options

_ALL_STEPS = ("settings", *STEPS)


class Examination:
    """Fills `report`, and prints each part as it is known unless ``quiet``."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self.report: dict[str, Any] = {"format": 1, "ok": False, "steps": []}
        self.report |= dict.fromkeys(("driver", "batch_systems", "settings", "backend", "route"))

    def run(self, given: Mapping[str, Any], timeout: float) -> None:
        try:
            fleet = self._survey(given)
        except Error as error:
            fix = "Correct the setting that is named above. `drmaapool doctor --help` lists them."
            self._add_step(Step("settings", False, str(error), fix))
        else:
            with contextlib.closing(fleet):
                self._add("route", survey.route(fleet))
                self._add_step(Step("settings", True, "they can be honoured"))
                with contextlib.closing(Trial(fleet, given, timeout, self._wait).steps()) as steps:
                    for step in steps:
                        self._add_step(step)
        for name in _ALL_STEPS[len(self.report["steps"]) :]:
            self._add_step(Step(name, None))
        self.report["ok"] = all(step["ok"] for step in self.report["steps"])
        self._say("\nPools work here." if self.report["ok"] else "\nPools do not work here yet.")

    def _survey(self, given: Mapping[str, Any]) -> Fleet:
        driver = {"drmaapool": drmaapool.__version__, "host": socket.gethostname()}
        driver |= {"python": platform.python_version(), "executable": sys.executable}
        self._add("driver", driver)
        self._add("batch_systems", survey.batch_systems())
        options = load_options(given, for_pool=True)
        self._add("settings", survey.settings(options))
        backend = choose_backend(options.backend, os.environ)
        self._add("backend", survey.site(options, backend))
        return Fleet(dataclasses.replace(options, backend=backend), "pool")

    def _add(self, name: str, found: Any) -> None:
        self.report[name] = found
        self._say(display.section(name, found))

    def _add_step(self, step: Step) -> None:
        if not self.report["steps"]:
            self._say("Checks")
        self.report["steps"].append(step._asdict())
        self._say(display.step(*step))

    def _wait(self, reason: str) -> None:
        text = f"         the job waits: {reason}"
        print(text, file=sys.stderr if self._quiet else sys.stdout, flush=True)

    def _say(self, text: str) -> None:
        if not self._quiet:
            print(text, flush=True)
