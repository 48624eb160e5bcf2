"""The doctor's checks of a site that is reached with ssh."""

from __future__ import annotations

import shutil
import socket
import time
from collections.abc import Mapping
from typing import Any

import drmaapool
from drmaapool.cli.doctor import display
from drmaapool.cli.doctor.report import DoctorReport
from drmaapool.cli.doctor.trial import STEPS, Step
from drmaapool.cli.places import Place
from drmaapool.config.options import Options
from drmaapool.config.settings import Setting
from drmaapool.errors import Error
from drmaapool.ssh import packages
from drmaapool.ssh.login import LoginError
from drmaapool.units import format_duration

_STEPS = ("ssh", "packages", "settings", *STEPS, "through ssh")
_SYNC = "Run `drmaapool sync`, or set `python` to an interpreter there that matches this one."


def examine(
    report: DoctorReport, place: Place, given: Mapping[str, Any], timeout: float
) -> DoctorReport:
    """Log in, compare the interpreters, have the site check itself, and try a pool from here."""
    report.add_driver("driver")
    report.data |= dict.fromkeys(("site", "differences"))
    if _compare(report, place):
        try:
            report = place.call(_check_site, report, _settings(place.options), timeout)
        except Error as error:
            fix = "Correct what is named above, here or in the site's own drmaapool.yaml."
            report.add_step(Step("settings", False, str(error), fix))
    place.close()
    if any(step["name"] == "result" and step["ok"] for step in report.data["steps"]):
        report.add_step(_try_pool(place.options, given, timeout))
    report.finish(_STEPS, f"at {place.options.ssh}")
    return report


def _compare(report: DoctorReport, place: Place) -> bool:
    """Return whether drmaapool can run at the site."""
    site = str(place.options.ssh)
    logged_in = Step("ssh", True, f"logged in to {site}")
    try:
        there = place.describe(everything=True)
    except Error as error:
        if error.logged_in if isinstance(error, LoginError) else shutil.which("ssh"):
            report.add_step(logged_in)
            report.add_step(Step("packages", False, str(error), _SYNC))
        else:
            report.add_step(Step("ssh", False, str(error), f"Get `ssh {site} true` to work."))
        return False
    here = packages.describe(everything=True)
    found = packages.differences(here, there, packages.must_agree(place.options.container))
    report.add("differences", [each._asdict() for each in found], display.differences)
    step = Step("packages", True, f"{there.executable} can read this Python's pickles")
    if problems := [str(each) for each in found if each.problem]:
        detail = "\n".join([f"In {there.executable}:", *problems]) + there.caveat
        step = Step("packages", False, detail, _SYNC)
    report.add_step(logged_in, show=False)
    report.add_step(step, show=False)
    return not any(each.problem for each in packages.differences(here, there, used=()))


def _settings(options: Options) -> dict[str, Setting]:
    """What a pool would tell the site, with where each value came from."""
    found = {name: Setting(value, "the driver") for name, value in options.at_site.items()}
    for name, value in options.for_site().items():
        found[name] = Setting(value, options.sources[name])
    unset = ("ssh", "sites", "cluster", "log_dir", "ship")
    return found | dict.fromkeys(unset, Setting(None, ""))


def _check_site(
    options: Options, report: DoctorReport, settings: dict[str, Setting], timeout: float
) -> DoctorReport:
    settings["python"] = Setting(options.python, options.sources["python"])
    report.add_driver("site")
    report.check(settings, timeout)
    return report


def _try_pool(options: Options, given: Mapping[str, Any], timeout: float) -> Step:
    fix = "The site works by itself, so look at the connection, and at the packages above."
    settings = {**given, "processes": options.fewest_per_job, "retries": 0, "progress": False}
    record = None
    try:
        with drmaapool.Pool(**settings) as pool:
            record, deadline = pool.report().run, time.monotonic() + timeout
            call = pool.apply_async(socket.gethostname)
            while not call.ready() and time.monotonic() < deadline:
                call.wait(0.5)
            if call.ready():
                return Step("through ssh", True, f"a call returned from {call.get()}")
            said = f"The time is up after {format_duration(timeout)}. {pool.status().summary}"
            return Step("through ssh", False, said, "If the cluster is only busy, raise --timeout.")
    except Error as error:
        return Step("through ssh", False, str(error), fix)
    finally:
        if record:  # Or it would be the user's latest run.
            shutil.rmtree(record.path, ignore_errors=True)
