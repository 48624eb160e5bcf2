"""What a call needs: the `Resources` value, the `resources` decorator, and how they merge."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, cast, overload

from drmaapool.errors import ConfigError, suggest
from drmaapool.limits import check_extent
from drmaapool.units import (
    Duration,
    Size,
    Words,
    parse_amount,
    parse_amount_or_zero,
    parse_duration,
    parse_lines,
    parse_pairs,
    parse_path,
    parse_size,
    parse_text,
    parse_variables,
    parse_words,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])

NEEDS_ATTRIBUTE = "_drmaapool_needs"
_AMOUNTS = ("cpus", "memory", "gpus", "disk", "shared_memory", "duration")
SET_UP = ("native", "prologue", "env", "container")
"""The fields that add to the pool's options of the same names."""


class Variables(Mapping[str, str]):
    """Environment variables that cannot change. Their values may be secret, and are not shown."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: ..." for name in self) + "}"


@dataclass(frozen=True, init=False, repr=False)
class Resources:
    """What one call needs. A field that is ``None`` says nothing.

    Sizes and times are given with a unit (``"4GB"``, ``"2h"``), and read back as bytes and seconds.

    Attributes:
        cpus: CPUs on one node; with ``ranks``, for each rank.
        memory: Memory, counted as ``cpus`` is.
        gpus: GPUs, counted as ``cpus`` is.
        disk: Node-local scratch space.
        shared_memory: Room in ``/dev/shm``. It counts toward the job's memory.
        duration: The time that one call takes.
        queue: The queue or partition.
        ranks: How many ranks the call launches.
        nodes: How many nodes those ranks are spread over, evenly.
        launcher: What the process that launches the ranks gets to itself.
        native: Submit options, which follow the pool's.
        prologue: Shell lines, which run after the pool's.
        env: Variables, beside the pool's. Only their names are shown or recorded.
        container: An image, in place of the pool's.
        resumable: Whether the call saves its state, and so starts again when its job ends.
    """

    cpus: int | None = None
    memory: Size | None = None
    gpus: int | None = None
    disk: Size | None = None
    shared_memory: Size | None = None
    duration: Duration | None = None
    queue: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    launcher: Resources | None = None
    native: tuple[str, ...] | None = None
    prologue: tuple[str, ...] | None = None
    env: Mapping[str, str] | None = None
    container: str | None = None
    resumable: bool | None = None

    def __init__(
        self,
        cpus: int | None = None,
        memory: str | Size | None = None,
        gpus: int | None = None,
        disk: str | Size | None = None,
        shared_memory: str | Size | None = None,
        duration: str | timedelta | Duration | None = None,
        queue: str | None = None,
        ranks: int | None = None,
        nodes: int | None = None,
        launcher: Resources | None = None,
        *,
        native: str | Sequence[str] | None = None,
        prologue: str | Sequence[str] | None = None,
        env: Mapping[str, str | float | os.PathLike[str]] | None = None,
        container: str | os.PathLike[str] | None = None,
        resumable: bool | None = None,
    ) -> None:
        if resumable is not None:  # Without it, the pickle must stay as checkpoints have stored it.
            if not isinstance(resumable, bool):
                raise ConfigError(f"resumable={resumable!r} must be True or False.")
            object.__setattr__(self, "resumable", resumable)
        for name, value, parse in (
            ("cpus", cpus, parse_amount),
            ("memory", memory, parse_size),
            ("gpus", gpus, parse_amount_or_zero),
            ("disk", disk, parse_size),
            ("shared_memory", shared_memory, parse_size),
            ("duration", duration, parse_duration),
            ("queue", queue, parse_text),
            ("ranks", ranks, parse_amount),
            ("nodes", nodes, parse_amount),
            ("launcher", launcher, parse_launcher),
        ):
            object.__setattr__(self, name, None if value is None else parse(value, name))
        for name, given, read in (
            ("native", native, parse_words),
            ("prologue", prologue, parse_lines),
            ("env", env, _parse_env),
            ("container", container, parse_path),
        ):
            # One that is not stated stays out of the pickle, which checkpoints have fingerprinted.
            if given is not None:
                check_extent(given, name)
                if parsed := read(given, name):
                    object.__setattr__(self, name, parsed)
        if self.nodes and not self.ranks:
            raise ConfigError(f"nodes={nodes} needs `ranks`: how many ranks to spread over them.")
        if self.nodes and self.ranks and self.ranks % self.nodes:
            raise ConfigError(
                f"ranks={ranks} cannot be spread evenly over nodes={nodes}. "
                "Make `ranks` a multiple of `nodes`."
            )

    def __repr__(self) -> str:
        stated = ", ".join(f"{name}={value!r}" for name, value in _stated(self).items())
        return f"Resources({stated})"


class _Needs(TypedDict, total=False):
    cpus: int | None
    memory: str | Size | None
    gpus: int | None
    disk: str | Size | None
    shared_memory: str | Size | None
    duration: str | timedelta | Duration | None
    queue: str | None
    ranks: int | None
    nodes: int | None
    launcher: Resources | None
    native: str | Sequence[str] | None
    prologue: str | Sequence[str] | None
    env: Mapping[str, str | float | os.PathLike[str]] | None
    container: str | os.PathLike[str] | None
    resumable: bool | None


@overload
def resources(function: F, /, **needs: Unpack[_Needs]) -> F: ...
@overload
def resources(**needs: Unpack[_Needs]) -> Callable[[F], F]: ...
def resources(function: Any = None, /, **needs: Unpack[_Needs]) -> Any:
    """Say what one call of a function needs, with the fields of `Resources` as keywords.

    The result is called as the function is. The function passed in is not changed, so
    ``large = resources(memory="32GB")(analyse)`` leaves ``analyse`` as it was.
    """
    known = [field.name for field in fields(Resources)]
    for name in needs:
        if name not in known:
            meant = "duration" if name in ("walltime", "time") else name
            raise ConfigError(f"@resources has no `{name}`. {suggest(meant, known, 'fields')}")
    declared = Resources(**needs)
    if function is None:
        return functools.partial(_declare, needs=declared)
    return _declare(function, declared)


def needs_of(function: object) -> Resources | None:
    """What `resources` declared for a callable, or for the one that it wraps."""
    if type(function) is types.FunctionType and not function.__dict__:
        return None  # The usual case, and asked once for each `submit`.
    for _ in range(100):  # A proxy may claim to wrap something for ever.
        needs = getattr(function, NEEDS_ATTRIBUTE, None)
        if isinstance(needs, Resources):
            return needs
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and isinstance(type(function).__call__, types.FunctionType):
            function = type(function).__call__
        else:
            break
    return None


def merge(pool: Resources, declared: Resources | None, call: Resources | None) -> Resources:
    """Combine a pool's options, a function's decorator and a call's ``resources=``.

    Between the first two the larger amount wins, and otherwise the decorator. The call beats both,
    but its ``native``, ``prologue`` and ``env`` add to the decorator's.
    """
    if declared is None and call is None:
        return pool
    merged = _stated(pool)
    for name, value in _stated(declared).items():
        merged[name] = max(value, merged.get(name, value)) if name in _AMOUNTS else value
    return _overlaid(merged, _stated(call))


class WithNeeds:
    """A callable and its needs, for when the callable cannot be copied to carry them itself."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], needs: Resources) -> None:
        functools.update_wrapper(self, function, updated=())
        setattr(self, NEEDS_ATTRIBUTE, needs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        return types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Once this has taken the function's name, pickle can no longer find the function by it.
        if self.__module__ != "__main__" and has_its_name(self):
            return cast(str, vars(self)["__qualname__"])
        return WithNeeds, (self.__wrapped__, getattr(self, NEEDS_ATTRIBUTE))

    def __repr__(self) -> str:
        return f"<{self.__wrapped__!r} with {getattr(self, NEEDS_ATTRIBUTE)!r}>"


def _declare(function: Any, needs: Resources) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_declare(function.__func__, needs))
    if not callable(function):
        raise ConfigError(
            f"@resources takes a function, not {function!r}. "
            'Give needs by keyword: @resources(cpus=4, memory="8GB").'
        )
    needs = _overlaid(_stated(needs_of(function)), _stated(needs))
    # A copy of something that already has a name could not be pickled by that name.
    if not isinstance(function, types.FunctionType | type) or has_its_name(function):
        return WithNeeds(function, needs)
    carrier = function if isinstance(function, type) else _copy(function)
    setattr(carrier, NEEDS_ATTRIBUTE, needs)
    return carrier


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def has_its_name(function: Any) -> bool:
    """Whether pickle would find this very function or class under its name."""
    found = sys.modules.get(getattr(function, "__module__", ""))
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is function


def _stated(needs: Resources | None) -> dict[str, Any]:
    if needs is None:
        return {}
    return {name: value for name, value in vars(needs).items() if value is not None}


def _overlaid(earlier: dict[str, Any], later: dict[str, Any]) -> Resources:
    stated, both = earlier | later, earlier.keys() & later.keys()
    if "native" in both:
        stated["native"] = Words(earlier["native"] + later["native"])
    if "prologue" in both:
        stated["prologue"] = earlier["prologue"] + later["prologue"]
    if "env" in both:
        stated["env"] = {**earlier["env"], **later["env"]}
    return Resources(**stated)


def _parse_env(value: object, option: str) -> Variables:
    return Variables(parse_variables(value, option))


def parse_launcher(value: object, option: str) -> Resources:
    """A launcher's needs, also written as a mapping or as ``"cpus=1 memory=4GB"``."""
    check_extent(value, option)
    if isinstance(value, Mapping) or (isinstance(value, str) and "=" in value):
        pairs: dict[str, Any] = parse_pairs(value, option)
        known = ("cpus", "memory", "gpus")
        for name in pairs.keys() - set(known):
            raise ConfigError(f"{option} has no `{name}`. {suggest(name, known, 'fields')}")
        value = Resources(**pairs)
    if not isinstance(value, Resources):
        raise ConfigError(f"{option}={value!r} must be a Resources, like Resources(cpus=1).")
    if value.ranks or value.launcher:
        raise ConfigError(f"{option} is one process: it takes no `ranks`, `nodes` or `launcher`.")
    for name in SET_UP:
        if getattr(value, name):
            raise ConfigError(f"{option} shares its ranks' job. Give `{name}` beside `ranks`.")
    return value
