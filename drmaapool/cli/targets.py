"""Which pool or ``drmaapool run`` a user means."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from drmaapool.backends import Unavailable
from drmaapool.cli.pools import FoundPool, find_pools, without_sites
from drmaapool.errors import ConfigError
from drmaapool.run.follow import is_abandoned
from drmaapool.run.script_run import ScriptRun, find_script_runs

_CHOICES_SHOWN = 10


@dataclass(frozen=True)
class Target:
    """A pool, or a ``drmaapool run`` with the pools that its script has open."""

    name: str
    pools: list[FoundPool]
    run: ScriptRun | None = None

    @property
    def aliases(self) -> list[str]:
        """The ids of a run's jobs."""
        return self.run.state().jobs if self.run else []

    def is_live(self) -> bool:
        if self.run is None or any(pool.is_live for pool in self.pools):
            return any(pool.is_live for pool in self.pools)
        with contextlib.suppress(Unavailable, OSError):
            return not is_abandoned(self.run)
        return True


def find_targets(shared_dir: str) -> dict[str, Target]:
    """Each pool and run that has a private folder, by name."""
    pools = without_sites(find_pools(shared_dir))
    targets = {pool.name: Target(pool.name, [pool]) for pool in pools}
    for run in find_script_runs(shared_dir):
        own = [pool for pool in pools if pool.origin.get("run") == run.name]
        targets[run.name] = Target(run.name, own, run)
    return targets


def live_names(targets: Mapping[str, Target]) -> list[str]:
    """The names of those that are live. A run stands for its pools."""
    in_runs = {pool.name for each in targets.values() if each.run for pool in each.pools}
    return [name for name, each in targets.items() if name not in in_runs and each.is_live()]


def match(wanted: str, aliases: Mapping[str, Collection[str]]) -> str | None:
    """The name that is ``wanted``, has it as an alias, or begins so, as its last part may."""
    if not wanted:
        raise ConfigError("The name is empty. `drmaapool jobs` lists the names.")
    exact = [name for name, others in aliases.items() if wanted in (name, *others)]
    # A number alone is more likely a job's id or a forgotten argument than a part of a name.
    loose = [
        name
        for name in aliases
        if wanted == name[-6:]
        or (not wanted.isdecimal() and (name.startswith(wanted) or name[-6:].startswith(wanted)))
    ]
    return only(exact or loose, f"{wanted!r} fits several") if exact or loose else None


def only(names: Collection[str], problem: str) -> str:
    """The one name, or else an error that lists them."""
    first, *others = ordered = sorted(names)
    if others:
        more = ", ..." if len(ordered) > _CHOICES_SHOWN else ""
        raise ConfigError(f"{problem}. Name one of: {', '.join(ordered[:_CHOICES_SHOWN])}{more}")
    return first
