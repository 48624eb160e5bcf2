"""The options of `Pool`, `Executor` and `Cluster`, and which source of a value wins."""

# ruff: noqa: RUF009  (`_option` returns a dataclass field, not a shared default)

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from drmaapool import parsers
from drmaapool.config import read_config
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources, parse_launcher
from drmaapool.settings import Setting, plain, section, spelt_in
from drmaapool.spelling import closest, other_tools_advice, suggest
from drmaapool.units import Duration, Size, parse_duration, parse_size, parse_timeout

if TYPE_CHECKING:
    from distributed import Security

    from drmaapool.backends.base import Backend

_PREFIX = "DRMAAPOOL_"
_NOT_OPTIONS = ("DRMAAPOOL_JOB_", "DRMAAPOOL_ARRAY_INDEX", "DRMAAPOOL_TEST_")
_ARGUMENT = "argument"
BACKEND_OPTIONS = ("parallel_environment", "memory_resource", "gpu_resource", "disk_resource")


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
    for name, text in parsers.parse_pairs(value, option).items():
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
    via: Literal["drmaa", "commands"] | None = _option(
        OptionSpec(parsers.parse_via, "ROUTE", "Submit through drmaa or through commands.")
    )
    cpus: int | None = _option(OptionSpec(parsers.parse_count, "N", "CPUs for one worker."))
    memory: Size | None = _option(OptionSpec(parse_size, "SIZE", "Memory for one worker."))
    gpus: int | None = _option(OptionSpec(parsers.parse_count_or_zero, "N", "GPUs for one worker."))
    disk: Size | None = _option(
        OptionSpec(parse_size, "SIZE", "Node-local scratch space for one worker.")
    )
    shared_memory: Size | None = _option(
        OptionSpec(parse_size, "SIZE", "Shared memory for one worker; it counts toward memory.")
    )
    walltime: Duration | None = _option(
        OptionSpec(parse_duration, "TIME", "The time limit of each job.")
    )
    queue: str | None = _option(OptionSpec(parsers.parse_text, "NAME", "The queue or partition."))
    account: str | None = _option(
        OptionSpec(parsers.parse_text, "NAME", "The account or project that pays.")
    )
    name: str = _option(
        OptionSpec(parsers.parse_text, "NAME", "The name of each job."), "drmaapool"
    )
    workers_per_job: int = _option(
        OptionSpec(parsers.parse_count, "N", "How many workers share one job."), 1
    )
    launcher: Resources | None = _option(
        OptionSpec(
            parse_launcher, "NEEDS", "What the driver keeps of an allocation, such as cpus=1."
        )
    )
    native: tuple[str, ...] = _option(
        OptionSpec(
            parsers.parse_words, "OPTIONS", "Extra submit options; they replace ours that clash."
        ),
        (),
    )
    backend_options: dict[str, str] = _option(
        OptionSpec(_parse_backend_options, "NAME=VALUE", "What only one backend knows."), dict
    )
    prologue: tuple[str, ...] = _option(
        OptionSpec(parsers.parse_lines, "LINE", "Shell lines to run before the worker."), ()
    )
    env: dict[str, str] = _option(
        OptionSpec(parsers.parse_variables, "NAME=VALUE", "Variables to set in each job."), dict
    )
    python: str | None = _option(
        OptionSpec(parsers.parse_program, "PATH", "The workers' interpreter.")
    )
    interface: str | None = _option(
        OptionSpec(parsers.parse_text, "NAME", "The network interface that the driver listens on.")
    )
    host: str | None = _option(
        OptionSpec(parsers.parse_text, "ADDRESS", "The address that the driver listens on.")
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
        OptionSpec(parsers.parse_text, "NAME", "The site profile to take options from.")
    )
    idle_timeout: float = _option(
        OptionSpec(parse_timeout, "TIME", "How long an idle job is kept."), 60.0
    )
    processes: int | None = _option(
        OptionSpec(parsers.parse_count, "N", "The most workers at once.", pool_only=True)
    )
    retries: int = _option(
        OptionSpec(
            parsers.parse_count_or_zero, "N", "How often a failing item is rerun.", pool_only=True
        ),
        0,
    )
    item_timeout: float | None = _option(
        OptionSpec(parsers.parse_time_limit, "TIME", "How long one item may run.", pool_only=True)
    )
    progress: bool | None = _option(
        OptionSpec(parsers.parse_switch, "BOOL", "Whether to show a progress bar.", pool_only=True)
    )
    max_memory: Size | None = _option(
        OptionSpec(
            parse_size, "SIZE", "The most memory for an item that ran out of it.", pool_only=True
        )
    )

    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Where each option's value came from: "argument", a variable, a file's line or "default"."""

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
    workers_per_job: int | None
    launcher: Resources | None
    native: str | Sequence[str] | None
    backend_options: Mapping[str, str] | None
    prologue: str | Sequence[str] | None
    env: Mapping[str, str | float | os.PathLike[str]] | None
    python: str | os.PathLike[str] | None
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
    item_timeout: float | str | timedelta | None
    progress: bool | None
    max_memory: str | Size | None


def load_options(given: Mapping[str, Any], *, for_pool: bool) -> Options:
    """Parse the arguments, and fill in the rest from the environment and the configuration."""
    arguments = _from_arguments(given, for_pool)
    variables = _from_environment()
    config = dict(read_config())
    profiles = section(config.pop("profiles", Setting(None, "")), "profiles")
    defaults = _from_section(config, "profiles")
    profile = _from_profile((defaults | variables | arguments).get("profile"), profiles)

    values: dict[str, Any] = {}
    sources = dict.fromkeys(SPECS, "default")
    for name, spec in SPECS.items():
        if spec.pool_only and not for_pool:
            continue
        for layer in (arguments, variables, profile, defaults):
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
    return _consistent(Options(**values, sources=sources))


def _consistent(options: Options) -> Options:
    if options.max_memory and options.memory and options.max_memory < options.memory:
        raise ConfigError(
            f"max_memory={options.max_memory!r} ({options.sources['max_memory']}) is less than "
            f"memory={options.memory!r} ({options.sources['memory']}). Raise `max_memory`."
        )
    return options


def _parse(name: str, setting: Setting) -> Any:
    if setting.source == _ARGUMENT:
        return SPECS[name].parse(setting.value, name)
    try:
        return SPECS[name].parse(plain(setting), name)
    except ConfigError as error:
        raise ConfigError(f"{setting.source}: {error}") from None


def _from_arguments(given: Mapping[str, Any], for_pool: bool) -> dict[str, Setting]:
    for name, value in given.items():
        if name not in SPECS:
            raise ConfigError(_unknown(name))
        if SPECS[name].pool_only and not for_pool and value is not None:
            advice = " Use `n_workers`, or `workers_per_job` for dask-jobqueue's `processes`."
            raise ConfigError(
                f"`{name}` is an option of Pool and Executor, not of Cluster."
                + (advice if name == "processes" else "")
            )
    return {name: Setting(value, _ARGUMENT) for name, value in given.items() if value is not None}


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


def _from_profile(choice: Setting | None, profiles: Mapping[str, Setting]) -> dict[str, Setting]:
    if choice is None or choice.value is None:
        return {}
    name = spelt_in(profiles, _parse("profile", choice))
    if name not in profiles:
        raise ConfigError(
            f"There is no profile {name!r} ({choice.source}). "
            f"{suggest(name, profiles, 'profiles')} "
            "Profiles go under `drmaapool: profiles:` in ~/.config/dask/drmaapool.yaml."
        )
    settings = _from_section(section(profiles[name], name))
    if "profile" in settings:
        raise ConfigError(f"{settings['profile'].source}: a profile cannot choose a `profile`.")
    return {
        option: Setting(setting.value, f"{setting.source} (profile {name})")
        for option, setting in settings.items()
    }


def _from_section(settings: Mapping[str, Setting], *other_keys: str) -> dict[str, Setting]:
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
