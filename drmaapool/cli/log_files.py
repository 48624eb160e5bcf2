"""Finds the logs of a pool or a ``drmaapool run``, whether or not it has ended."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import time
from collections import defaultdict
from typing import NamedTuple

from drmaapool.cli.targets import find_targets, live_names, match, only
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.folder import NAME_PATTERN
from drmaapool.jobs.logs import SITE_LOGS
from drmaapool.pool.record.runs import recent_runs
from drmaapool.submit.record import LOG_ROOT

_NAME = re.compile(f"(run-)?{NAME_PATTERN}")
# The batch system is asked at most this often, in seconds, whether a run still has a job.
_ASK_EVERY = 15.0
# By how many seconds the clock of a file server may differ.
_CLOCK_ERROR = 2.0


class _Place(NamedTuple):
    """A run's log, or a pool's log folder. Pools with one ``log_dir`` differ by their times."""

    path: str
    start: float = -math.inf
    end: float = math.inf


class LogFiles:
    """The logs of the pool or run that ``wanted`` names; by default the live one, or the latest."""

    def __init__(self, wanted: str | None, options: Options) -> None:
        self._shared_dir = options.shared_dir
        self._places: defaultdict[str, dict[str, _Place]] = defaultdict(dict)
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        self._in_runs: set[str] = set()
        self._asked_at = -math.inf
        self._find_ended(options)
        self._find_live()
        self.name = self._latest() if wanted is None else self._named(wanted)

    def is_live(self) -> bool:
        """Whether more may come. This also finds the pools that a run has opened meanwhile."""
        self._find_live()
        if (target := self._targets.get(self.name)) is None:
            # A pool over ssh, or on a dask cluster, has no private folder here.
            return any(run.name == self.name and run.state == "running" for run in recent_runs())
        if target.run:
            if time.monotonic() - self._asked_at < _ASK_EVERY:
                return True
            self._asked_at = time.monotonic()
        return target.is_live()

    def paths(self, job: str | None) -> list[str]:
        """The logs that exist, or only those of ``job``: a run's, then each driver's and jobs'."""
        found = []
        for place in self._places[self.name].values():
            if not place.path:
                continue
            if os.path.isfile(place.path) and job in (None, "driver", *self._aliases[self.name]):
                found.append(place.path)
            for prefix, folder in {"": place.path, **_site_folders(place)}.items():
                for path in sorted(glob.glob(f"{glob.escape(folder)}/*.log"), key=_order):
                    stem = os.path.basename(path).removesuffix(".log")
                    wanted = job in (None, prefix + stem) and not _NAME.fullmatch(stem)
                    if wanted and _belongs(path, place):
                        found.append(path)
        return list(dict.fromkeys(found))

    def _add(self, name: str, place: _Place, run: str | None = None) -> None:
        for owner in filter(None, (name, run)):
            self._places[owner][f"{name} {place.path}"] = place
        if run:
            self._in_runs.add(name)

    def _find_ended(self, options: Options) -> None:
        records = recent_runs()
        parents = [os.getcwd(), options.shared_dir, *(each.folder for each in records)]
        roots = [os.path.join(parent, LOG_ROOT) for parent in parents]
        roots += filter(None, [options.log_dir, *(each.logs for each in records)])
        for root in dict.fromkeys(roots):
            with contextlib.suppress(OSError):
                for entry in os.listdir(root):
                    if _NAME.fullmatch(name := entry.removesuffix(".log")):
                        self._add(name, _Place(os.path.join(root, entry)))
        for each in reversed(records):
            run, *jobs = each.aliases or [""]
            end = each.updated if each.state == "ended" else math.inf
            self._add(each.name, _Place(each.logs, each.started, end), run)
            self._aliases[run] += jobs

    def _find_live(self) -> None:
        self._targets = find_targets(self._shared_dir)
        for name, target in self._targets.items():
            if target.run:
                self._add(name, _Place(target.run.log))
                self._aliases[name] = target.aliases
                continue
            (pool,) = target.pools
            logs = pool.origin.get("logs") or "".join(pool.record["discard"][:1])
            self._add(name, _Place(logs, pool.origin.get("started", 0)), pool.origin.get("run"))

    def _latest(self) -> str:
        if live := live_names(self._targets):
            return only(live, "You have several live pools")
        places = (place for each in self._places.values() for place in each.values())
        folders = (folder for place in places for folder in _site_folders(place).values())
        of_sites = {os.path.basename(os.path.realpath(folder)) for folder in folders}
        if names := self._places.keys() - self._in_runs - of_sites:
            return max(names, key=lambda name: name.removeprefix("run-"))
        raise Error("No pool has run yet, or none has left logs or a record.")

    def _named(self, wanted: str) -> str:
        if name := match(wanted, {name: self._aliases[name] for name in self._places}):
            return name
        raise ConfigError(
            f"There is no pool or run {wanted!r}. `drmaapool jobs` lists the live ones, and "
            "`drmaapool report --list` those that have ended."
        )


def _site_folders(place: _Place) -> dict[str, str]:
    """The log folders of a pool's ``sites``, by what their jobs' ids begin with."""
    found = glob.glob(f"{glob.escape(place.path)}/{SITE_LOGS}*") if place.path else []
    return {f"{os.path.basename(path).removeprefix(SITE_LOGS)}:": path for path in sorted(found)}


def _belongs(path: str, place: _Place) -> bool:
    if os.path.basename(path) == "driver.log" or _NAME.fullmatch(os.path.basename(place.path)):
        return True
    with contextlib.suppress(OSError):
        return place.start - _CLOCK_ERROR <= os.path.getmtime(path) <= place.end + _CLOCK_ERROR
    return False


def _order(path: str) -> tuple[bool, int, str]:
    """The driver's log first, and job 9 before job 10."""
    return os.path.basename(path) != "driver.log", len(path), path
