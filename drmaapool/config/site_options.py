"""The options of each of a pool's ``sites``."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from drmaapool.backends.registry import INLINE, is_built_in
from drmaapool.config.options import (
    SPECS,
    WITHOUT_JOBS,
    Layers,
    Options,
    from_layers,
    from_profile,
    from_section,
)
from drmaapool.config.settings import Setting, spellings, with_underscores
from drmaapool.config.sites import SiteEntry, as_name
from drmaapool.errors import ConfigError

# Of the options that only pools have, a site may have these.
_OF_A_SITE = ("processes", "cluster")
_OF_THE_POOL = {name for name, spec in SPECS.items() if spec.pool_only} - set(_OF_A_SITE)
# These need jobs, and what a call returns may depend on them.
_CHANGE_A_CALL = {"env", "prologue", "container"}


def options_of_sites(pool: Options) -> dict[str, Options]:
    """Each site's options by its name. The site's own beat the pool's, whatever their source."""
    found: dict[str, Options] = {}
    chosen = {entry.name for entry in pool.sites}
    for number, entry in enumerate(pool.sites, 1):
        assert pool.layers is not None
        try:
            options = _load(entry, pool.layers, pool.sources["sites"])
        except ConfigError as error:
            label = entry.name or (entry.given if isinstance(entry.given, str) else number)
            raise ConfigError(f"Site {label}: {error}") from None
        usual = as_name(_usual_name(entry, options))
        names = itertools.chain([usual], (f"{usual}-{n}" for n in itertools.count(2)))
        name = entry.name or next(n for n in names if n not in found and n not in chosen)
        most = min(filter(None, (options.processes, pool.processes)), default=0)
        if 0 < most < options.fewest_per_job:
            options = dataclasses.replace(options, workers_per_job=most)
        found[name] = options
    return found


def has_a_cluster(pool: Options) -> bool:
    """True if the pool, or one of its sites, runs on a dask cluster of the user's."""
    return any(each.cluster is not None for each in (pool, *options_of_sites(pool).values()))


def all_shipped(pool: Options) -> tuple[str, ...]:
    """What the pool's ``ship`` and its sites' name. A call may run anywhere, so all get all."""
    entries = (entry for site in options_of_sites(pool).values() for entry in site.ship)
    return tuple(dict.fromkeys([*pool.ship, *entries]))


def shared_dir_here(pool: Options) -> str:
    """Where the pool's own private folder is: beside that of its first site on this machine."""
    sites = options_of_sites(pool).values()
    return next((site for site in sites if site.ssh is None), pool).shared_dir


def _load(entry: SiteEntry, pool: Layers, source: str) -> Options:
    given = _own_options(entry, pool.profiles)
    own = from_section({name: Setting(value, source) for name, value in given.items()})
    for name in own.keys() & _OF_THE_POOL:
        raise ConfigError(f"`{name}` holds for the whole pool. Give it beside `sites`.")
    profile = from_profile(own.get("profile"), pool.profiles)
    if "sites" in profile and profile["sites"].value is not None:
        raise ConfigError(f"{profile['sites'].source}: a site cannot have `sites` of its own.")
    profile = {name: setting for name, setting in profile.items() if name not in _OF_THE_POOL}
    # The pool's profile may describe another cluster, whose account and queue do not hold here.
    inherits_profile = "sites" in pool.profile or not (isinstance(entry.given, str) or profile)
    cluster = (profile | own).get("cluster")
    usable = SPECS.keys() if cluster is None or cluster.value is None else WITHOUT_JOBS
    for name in sorted(pool.arguments.keys() & _CHANGE_A_CALL - usable - own.keys()):
        raise ConfigError(
            f"`{name}` cannot reach a dask cluster, so calls would run there without it. Give it "
            f"to the other sites only, or add {name!r}: None to this one."
        )
    inherited = usable - {*_OF_THE_POOL, *_OF_A_SITE, "profile"}
    arguments, variables, pools_profile, defaults = (
        {name: setting for name, setting in layer.items() if name in inherited}
        for layer in pool.in_order
    )
    pools_profile = pools_profile if inherits_profile else {}
    layers = Layers(arguments, variables, pools_profile, defaults, pool.profiles, (own, profile))
    options = from_layers(layers, for_pool=True)
    if options.backend == INLINE:
        raise ConfigError('backend="inline" has no workers to add to a pool. Use "local".')
    return options


def _own_options(entry: SiteEntry, profiles: Mapping[str, Setting]) -> Mapping[str, object]:
    given = entry.given
    if not isinstance(given, str):
        return given
    if is_built_in(given) and with_underscores(given) not in spellings(profiles):
        return {"backend": given, "ssh": None}
    return {"profile": given}


def _usual_name(entry: SiteEntry, options: Options) -> str:
    if isinstance(entry.given, str):
        return entry.given
    if options.profile:
        return options.profile
    if options.ssh:
        return options.ssh.removeprefix("ssh://").rpartition("@")[2]
    if options.cluster is not None:
        return "dask"
    return str(getattr(options.backend, "name", options.backend) or "here")
