"""The options of `Pool`, `Executor` and `Cluster`, and which source of a value wins."""

# ruff: noqa: RUF009  (`_option` returns a dataclass field, not a shared default)

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from drmaapool.config import parsers
from drmaapool.config.dask_config import read_config
from drmaapool.config.other_tools import other_tools_advice
from drmaapool.config.settings import Setting, plain, section, spellings, with_underscores
from drmaapool.config.sites import SiteEntry, parse_sites, sites_apply
from drmaapool.errors import ConfigError, closest, suggest
from drmaapool.limits import check_extent
from drmaapool.needs import Resources, parse_launcher
from drmaapool.sources.importer import SITE_VARIABLE
from drmaapool.units import (
    Duration,
    Size,
    parse_amount,
    parse_amount_or_zero,
    parse_count,
    parse_count_or_zero,
    parse_duration,
    parse_lines,
    parse_pairs,
    parse_path,
    parse_size,
    parse_text,
    parse_timeout,
    parse_variables,
    parse_words,
)

if TYPE_CHECKING:
    from distributed import Client, Security
    from distributed.deploy import Cluster as DaskCluster

    from drmaapool.backends.base import Backend

_PREFIX = "DRMAAPOOL_"
_NOT_OPTIONS = ("DRMAAPOOL_JOB_", "DRMAAPOOL_ARRAY_INDEX", "DRMAAPOOL_TEST_", SITE_VARIABLE)
_ARGUMENT = "argument"
_Shipped = str | os.PathLike[str] | ModuleType
# The options that mean something on a dask cluster of the user's. The others need jobs.
WITHOUT_JOBS = {
    *("cluster", "processes", "retries", "item_timeout", "progress", "profile", "log_dir"),
    *("cpus", "memory", "gpus", "disk", "shared_memory", "security", "shared_dir", "output"),
    *("max_failures", "ship"),
}
# These name things of one machine. With `ssh`, the site parses them.
_OF_A_MACHINE = ("python", "shared_dir", "interface", "host", "port")
_OF_THE_DRIVER = ("ssh", "cluster", "log_dir", "profile", "ship")
BACKEND_OPTIONS = (
    *("parallel_environment", "memory_resource", "gpu_resource", "disk_resource"),
    "resource_style",
)


@dataclass(frozen=True)
class OptionSpec:
    """How one option is read and described.

    Attributes:
        parse: Takes the value, which may be text, and the name to use in an error.
        metavar: What stands for the value in a usage line.
        help: One sentence.
        pool_only: Whether a `Cluster` has no use for it.
    """

    parse: Callable[[Any, str], Any]
    metavar: str
    help: str
    pool_only: bool = False


def _option(spec: OptionSpec, default: Any = None) -> Any:
    if callable(default):
        return field(default_factory=default, metadata={"spec": spec})
    return field(default=default, metadata={"spec": spec})


def _parse_backend_options(value: object, option: str) -> dict[str, str]:
    pairs = {}
    for name, text in parse_pairs(value, option).items():
        name = name.replace("-", "_")
        # Only a near miss is refused: a site's own backend may take other keys, like cpu_resource.
        meant = None if name in BACKEND_OPTIONS else closest(name, BACKEND_OPTIONS, 0.86)
        if meant and meant[0] == name[0].lower():
            raise ConfigError(f"{option} has no `{name}`. Did you mean `{meant}`?")
        pairs[name] = text
    return pairs


@dataclass(frozen=True)
class Options:
    """Every option, parsed. Sizes are bytes and times are seconds."""

    backend: str | Backend | None = _option(
        OptionSpec(parsers.parse_backend, "NAME", "The batch system; detected by default.")
    )
    ssh: str | None = _option(
        OptionSpec(parsers.parse_destination, "HOST", "The login node to submit from, for ssh.")
    )
    reconnect_timeout: float = _option(
        OptionSpec(
            parsers.parse_finite_time, "TIME", "How long a site waits for its driver's return."
        ),
        3600.0,
    )
    via: Literal["drmaa", "commands"] | None = _option(
        OptionSpec(parsers.parse_via, "ROUTE", "Submit through drmaa or through commands.")
    )
    cpus: int | None = _option(OptionSpec(parse_amount, "N", "CPUs for one worker."))
    memory: Size | None = _option(OptionSpec(parse_size, "SIZE", "Memory for one worker."))
    gpus: int | None = _option(OptionSpec(parse_amount_or_zero, "N", "GPUs for one worker."))
    disk: Size | None = _option(
        OptionSpec(parse_size, "SIZE", "Node-local scratch space for one worker.")
    )
    shared_memory: Size | None = _option(
        OptionSpec(parse_size, "SIZE", "Shared memory for one worker; it counts toward memory.")
    )
    walltime: Duration | None = _option(
        OptionSpec(parse_duration, "TIME", "The time limit of each job.")
    )
    queue: str | None = _option(OptionSpec(parse_text, "NAME", "The queue or partition."))
    account: str | None = _option(
        OptionSpec(parse_text, "NAME", "The account or project that pays.")
    )
    name: str = _option(OptionSpec(parse_text, "NAME", "The name of each job."), "drmaapool")
    workers_per_job: int | Literal["node"] = _option(
        OptionSpec(
            parsers.parse_workers_per_job, "N", 'How many workers share one job, or "node".'
        ),
        1,
    )
    launcher: Resources | None = _option(
        OptionSpec(
            parse_launcher, "NEEDS", "What the driver keeps of an allocation, such as cpus=1."
        )
    )
    native: tuple[str, ...] = _option(
        OptionSpec(parse_words, "OPTIONS", "Extra submit options; they replace ours that clash."),
        (),
    )
    backend_options: dict[str, str] = _option(
        OptionSpec(_parse_backend_options, "NAME=VALUE", "What only one backend knows."), dict
    )
    prologue: tuple[str, ...] = _option(
        OptionSpec(parse_lines, "LINE", "Shell lines to run before the worker."), ()
    )
    env: dict[str, str] = _option(
        OptionSpec(parse_variables, "NAME=VALUE", "Variables to set in each job."), dict
    )
    python: str | None = _option(
        OptionSpec(parsers.parse_program, "PATH", "The workers' interpreter.")
    )
    container: str | None = _option(
        OptionSpec(parse_path, "IMAGE", "An Apptainer or Singularity image for the workers.")
    )
    ship: tuple[str, ...] = _option(
        OptionSpec(parsers.parse_ship, "PATH", "A module, file or folder to send to the workers."),
        (),
    )
    interface: str | None = _option(
        OptionSpec(parse_text, "NAME", "The network interface that the driver listens on.")
    )
    host: str | None = _option(
        OptionSpec(parse_text, "ADDRESS", "The address that the driver listens on.")
    )
    port: range | None = _option(
        OptionSpec(parsers.parse_ports, "PORTS", "The driver's port, or a range to choose from.")
    )
    security: bool | Security = _option(
        OptionSpec(parsers.parse_security, "BOOL", "Whether to use TLS with fresh keys."), True
    )
    log_dir: str | None = _option(
        OptionSpec(parsers.parse_folder, "FOLDER", "Where to keep the jobs' logs.")
    )
    shared_dir: str = _option(
        OptionSpec(parsers.parse_folder, "FOLDER", "A folder that the nodes share, for job files."),
        lambda: os.path.abspath(os.path.expanduser("~/.drmaapool")),
    )
    profile: str | None = _option(
        OptionSpec(parse_text, "NAME", "The site profile to take options from.")
    )
    idle_timeout: float = _option(
        OptionSpec(parse_timeout, "TIME", "How long an idle job is kept."), 60.0
    )
    processes: int | None = _option(
        OptionSpec(parse_count, "N", "The most workers at once.", pool_only=True)
    )
    retries: int = _option(
        OptionSpec(parse_count_or_zero, "N", "How often a failing item is rerun.", pool_only=True),
        0,
    )
    max_failures: float | None = _option(
        OptionSpec(
            parsers.parse_count_limit,
            "N",
            "End a map once so many items have failed.",
            pool_only=True,
        )
    )
    item_timeout: float | None = _option(
        OptionSpec(parsers.parse_time_limit, "TIME", "How long one item may run.", pool_only=True)
    )
    progress: bool | None = _option(
        OptionSpec(parsers.parse_switch, "BOOL", "Whether to show a progress bar.", pool_only=True)
    )
    output: Literal["driver", "log"] | None = _option(
        OptionSpec(
            parsers.parse_output, "WHERE", "Where prints are shown: driver or log.", pool_only=True
        )
    )
    max_memory: Size | None = _option(
        OptionSpec(
            parse_size, "SIZE", "The most memory for an item that ran out of it.", pool_only=True
        )
    )
    cluster: Any = _option(
        OptionSpec(
            parsers.parse_cluster,
            "ADDRESS",
            "A dask cluster to run on, with no jobs.",
            pool_only=True,
        )
    )
    sites: tuple[SiteEntry, ...] = _option(
        OptionSpec(
            parse_sites, "NAMES", "Profiles or backends to run on together.", pool_only=True
        ),
        (),
    )

    layers: Layers | None = field(default=None, compare=False, repr=False)
    """With `sites`, the sources from which each site's options are completed."""

    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Where each option's value came from: "argument", a variable, a file's line or "default"."""

    at_site: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """With `ssh`, the paths and addresses that are meant for the site, as they were given."""

    def for_site(self) -> dict[str, Any]:
        """The options that were set and that hold at an `ssh` site too, less `at_site`."""
        set_here = [name for name, source in self.sources.items() if source != "default"]
        names = set(set_here) - {*_OF_A_MACHINE, *_OF_THE_DRIVER}
        return {name: getattr(self, name) for name in names}

    def as_arguments(self) -> dict[str, Setting]:
        """What `load_options` takes to give these options again, whatever is configured."""
        found = {
            name: Setting(None if source == "default" else getattr(self, name), source)
            for name, source in self.sources.items()
            if not (self.ssh and name in _OF_A_MACHINE)
        }
        found |= {name: Setting(value, _ARGUMENT) for name, value in self.at_site.items()}
        return found | {"profile": Setting(None, "")}

    @property
    def fewest_per_job(self) -> int:
        """The workers that a job is sure to have: one, if that depends on its node."""
        return 1 if self.workers_per_job == "node" else self.workers_per_job

    @property
    def needs(self) -> Resources:
        """What one worker needs."""
        return Resources(
            self.cpus, self.memory, self.gpus, self.disk, self.shared_memory, queue=self.queue
        )


SPECS: Mapping[str, OptionSpec] = {
    each.name: each.metadata["spec"] for each in fields(Options) if each.metadata
}


class ClusterOptions(TypedDict, total=False):
    """The options as a user may spell them, for ``**options: Unpack[ClusterOptions]``."""

    backend: str | Backend | None
    ssh: str | None
    reconnect_timeout: float | str | timedelta | None
    via: Literal["drmaa", "commands"] | None
    cpus: int | None
    memory: str | Size | None
    gpus: int | None
    disk: str | Size | None
    shared_memory: str | Size | None
    walltime: str | timedelta | Duration | None
    queue: str | None
    account: str | None
    name: str | None
    workers_per_job: int | Literal["node"] | None
    launcher: Resources | None
    native: str | Sequence[str] | None
    backend_options: Mapping[str, str] | None
    prologue: str | Sequence[str] | None
    env: Mapping[str, str | float | os.PathLike[str]] | None
    python: str | os.PathLike[str] | None
    container: str | os.PathLike[str] | None
    ship: _Shipped | Sequence[_Shipped] | None
    interface: str | None
    host: str | None
    port: int | str | tuple[int, int] | range | None
    security: bool | Security | None
    log_dir: str | os.PathLike[str] | None
    shared_dir: str | os.PathLike[str] | None
    profile: str | None
    idle_timeout: float | str | timedelta | None


class PoolOptions(ClusterOptions, total=False):
    """Those of a pool, less ``processes``, which is its first parameter."""

    retries: int | None
    max_failures: float | None
    item_timeout: float | str | timedelta | None
    progress: bool | None
    output: Literal["driver", "log"] | None
    max_memory: str | Size | None
    cluster: Client | DaskCluster | str | None
    sites: str | Sequence[str | Mapping[str, Any]] | Mapping[str, str | Mapping[str, Any]] | None


class Layers(NamedTuple):
    """The sources of options.

    Attributes:
        profiles: All that the configuration has.
        of_site: For one of the `sites`, its own options and its profile, which beat the rest.
    """

    arguments: dict[str, Setting]
    variables: dict[str, Setting]
    profile: dict[str, Setting]
    defaults: dict[str, Setting]
    profiles: Mapping[str, Setting]
    of_site: tuple[dict[str, Setting], ...] = ()

    @property
    def in_order(self) -> tuple[dict[str, Setting], ...]:
        """Each beats those after it."""
        return *self.of_site, self.arguments, self.variables, self.profile, self.defaults


def load_options(given: Mapping[str, Any], *, for_pool: bool, one_site: bool = False) -> Options:
    """Parse the arguments, and fill in the rest from the environment and the configuration."""
    arguments = _from_arguments(given, for_pool)
    variables = _from_environment()
    config = dict(read_config())
    profiles = section(config.pop("profiles", Setting(None, "")), "profiles")
    defaults = from_section(config, "profiles")
    profile = from_profile((defaults | variables | arguments).get("profile"), profiles)
    layers = Layers(arguments, variables, profile, defaults, profiles)
    if one_site or not (for_pool and sites_apply(layers.in_order)):
        for layer in layers.in_order:
            layer.pop("sites", None)
        return from_layers(layers, for_pool=for_pool)
    # What is given for the sites may not hold on this machine, which only drives them.
    own = Layers(dict(arguments), dict(variables), dict(profile), dict(defaults), profiles)
    for layer in own.in_order:
        for_sites = _OF_A_MACHINE if layer is own.arguments or layer is own.profile else ()
        for name in ("ssh", "cluster", *for_sites):
            layer.pop(name, None)
    return replace(from_layers(own, for_pool=True), layers=layers)


def from_layers(layers: Layers, *, for_pool: bool) -> Options:
    """Parse each option from the first layer that has it. This changes the layers."""
    at_site = _take_for_site(layers)
    values: dict[str, Any] = {}
    sources = dict.fromkeys(SPECS, "default")
    for name, spec in SPECS.items():
        if spec.pool_only and not for_pool:
            continue
        for layer in layers.in_order:
            if name not in layer:
                continue
            setting = layer[name]
            if setting.value is None:
                break  # A profile's null takes back the file's default.
            value = _parse(name, setting)
            if name in values:
                values[name] = value | values[name]
                sources[name] += f"; {setting.source}"
            else:
                values[name], sources[name] = value, setting.source
            if not isinstance(value, dict):
                break  # Only mappings add up: a script's `env` must not wipe out the site's.
    if for_pool and not layers.of_site:
        _prefer_inline(values, sources, layers.arguments, layers.variables)
    _keep_jobs_or_cluster(values, sources)
    return _consistent(Options(**values, sources=sources, at_site=at_site))


def _take_for_site(layers: Layers) -> dict[str, Any]:
    """With `ssh`, take out the paths and addresses that describe the site and not this machine.

    Those are the ones in the arguments, in the profile, or beside `ssh` itself.
    """
    chosen = next((layer for layer in layers.in_order if "ssh" in layer), None)
    if chosen is None or chosen["ssh"].value is None:
        return {}
    found: dict[str, Any] = {}
    for layer in layers.in_order:
        if layer is chosen or not (layer is layers.variables or layer is layers.defaults):
            for name in layer.keys() & set(_OF_A_MACHINE):
                setting = layer.pop(name)
                value = setting.value if setting.source == _ARGUMENT else plain(setting)
                check_extent(value, name)
                if name != "shared_dir" and value is not None:
                    _parse(name, setting)  # A bad value is refused before any login.
                if name in ("python", "shared_dir") and value is not None:
                    value = parse_path(value, name)
                found.setdefault(name, value)
    return found


def options_at_site(
    parsed: Mapping[str, Any], unparsed: Mapping[str, Any], *, for_pool: bool
) -> Options:
    """On a login node: the driver's options, on top of this machine's configuration."""
    own = load_options({**unparsed, "python": None}, for_pool=for_pool, one_site=True)
    # Jobs run this process's interpreter: the driver has chosen it, and checked its packages.
    # Beside the site's own `container`, its `python` names the interpreter in that image.
    in_image = own.container and "container" not in parsed
    own = replace(own, python=own.python if in_image else None)
    merged: dict[str, Any] = {name: getattr(Options, name) for name in _OF_THE_DRIVER} | {
        name: getattr(own, name) | value if isinstance(value, dict) else value
        for name, value in parsed.items()
    }
    sources = {**own.sources, **dict.fromkeys(parsed, _ARGUMENT)}
    return replace(own, **merged, sources=sources)


def _prefer_inline(
    values: dict[str, Any], sources: dict[str, str], *layers: Mapping[str, Setting]
) -> None:
    """``inline`` beats a script's own `backend` and `cluster`, so that it needs no edit."""
    for layer in layers:
        setting = layer.get("backend")
        if setting and setting.value is not None and _parse("backend", setting) == "inline":
            values["backend"], sources["backend"] = "inline", setting.source
            for name in ("cluster", "ssh", "sites"):
                values.pop(name, None)
                sources[name] = "default"
            return


def _keep_jobs_or_cluster(values: dict[str, Any], sources: dict[str, str]) -> None:
    """A pool submits jobs or has a `cluster`. Drop what the site's settings say of the other."""
    if "cluster" not in values:
        return
    for_jobs = [name for name in values if name not in WITHOUT_JOBS]
    given = [name for name in for_jobs if sources[name].startswith(_ARGUMENT)]
    if {"backend", "ssh"} & set(given) and sources["cluster"] != _ARGUMENT:
        for_jobs = ["cluster"]
    elif given:
        raise ConfigError(
            f"`{given[0]}` needs jobs of the pool's own, and with `cluster` ({sources['cluster']}) "
            "it submits none. Leave out one of the two, or set it up in the dask cluster."
        )
    for name in for_jobs:
        del values[name]
        sources[name] = "default"


def _consistent(options: Options) -> Options:
    if options.max_memory and options.memory and options.max_memory < options.memory:
        raise ConfigError(
            f"max_memory={options.max_memory!r} ({options.sources['max_memory']}) is less than "
            f"memory={options.memory!r} ({options.sources['memory']}). Raise `max_memory`."
        )
    return options


def _parse(name: str, setting: Setting) -> Any:
    given = setting.source == _ARGUMENT
    try:
        value = setting.value if given else plain(setting)
        check_extent(value, name)
        return SPECS[name].parse(value, name)
    except ConfigError as error:
        if given:
            raise
        raise ConfigError(f"{setting.source}: {error}") from None


def _from_arguments(given: Mapping[str, Any], for_pool: bool) -> dict[str, Setting]:
    for name, value in given.items():
        if name not in SPECS:
            raise ConfigError(_unknown(name))
        if SPECS[name].pool_only and not for_pool and value is not None:
            advice = other_tools_advice(name) or ""
            if name == "processes":
                advice = "Use `n_workers`, or `workers_per_job` for dask-jobqueue's `processes`."
            text = f"`{name}` is an option of Pool and Executor, not of Cluster. {advice}"
            raise ConfigError(text.rstrip())
    return {
        name: value if isinstance(value, Setting) else Setting(value, _ARGUMENT)
        for name, value in given.items()
        if value is not None
    }


def _from_environment() -> dict[str, Setting]:
    settings = {}
    for variable in os.environ:
        if not variable.startswith(_PREFIX) or variable.startswith(_NOT_OPTIONS):
            continue
        name, value = variable.removeprefix(_PREFIX).lower(), os.environ[variable]
        if not value.strip():
            continue
        if name in SPECS:
            settings[name] = Setting(value, variable)
        # Any other variable may be the user's own, or a later version's.
        elif other_tools_advice(name) or closest(name, SPECS, 0.8):
            raise ConfigError(f"{variable}: {_unknown(name)}")
    return settings


def from_profile(choice: Setting | None, profiles: Mapping[str, Setting]) -> dict[str, Setting]:
    if choice is None or choice.value is None:
        return {}
    name = _parse("profile", choice)
    name = spellings(profiles).get(with_underscores(name), name)
    if name not in profiles:
        raise ConfigError(
            f"There is no profile {name!r} ({choice.source}). "
            f"{suggest(name, profiles, 'profiles')} "
            "Profiles go under `drmaapool: profiles:` in ~/.config/dask/drmaapool.yaml."
        )
    settings = from_section(section(profiles[name], name))
    if "profile" in settings:
        raise ConfigError(f"{settings['profile'].source}: a profile cannot choose a `profile`.")
    return {
        option: Setting(setting.value, f"{setting.source} (profile {name})")
        for option, setting in settings.items()
    }


def from_section(settings: Mapping[str, Setting], *other_keys: str) -> dict[str, Setting]:
    for name, setting in settings.items():
        if name.replace("-", "_") not in SPECS:
            raise ConfigError(f"{setting.source}: {_unknown(name, *other_keys)}")
    return {name.replace("-", "_"): setting for name, setting in settings.items()}


def _unknown(name: str, *other_keys: str) -> str:
    if name.replace("-", "_") in BACKEND_OPTIONS:
        advice = "It goes inside `backend_options`."
    else:
        advice = other_tools_advice(name) or suggest(name, [*SPECS, *other_keys], "options")
    return f"There is no option {name!r}. {advice}"
