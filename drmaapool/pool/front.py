"""What `Pool` and `Executor` share: options in, work out."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from drmaapool import parsers
from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources, merge, needs_of
from drmaapool.options import Options, load_options
from drmaapool.pool.calls import Call, CallWork, Handle
from drmaapool.pool.edits import Imports
from drmaapool.pool.engine import Engine
from drmaapool.pool.maps import MapWork, Route, Sink, StreamWork
from drmaapool.pool.report import Report
from drmaapool.pool.results import IMapIterator, StreamSink
from drmaapool.pool.shapes import Shapes
from drmaapool.pool.spans import History
from drmaapool.pool.work import PackedFunction, Settings, label_of
from drmaapool.spelling import suggest
from drmaapool.units import format_duration
from drmaapool.worker.functions import import_path, pack_function

if TYPE_CHECKING:
    from drmaapool.pool.checkpoint import Checkpoint
    from drmaapool.pool.cluster import PoolCluster

W = TypeVar("W", bound=MapWork)

_CLUSTER_PROCESSES = 32


class MapOptions(TypedDict, total=False):
    """The keywords that every map method takes."""

    errors: Literal["raise", "return"]
    retries: int | None
    item_timeout: float | str | timedelta | None
    progress: bool | None
    resources: Resources | Callable[[Any], Resources | None] | None
    checkpoint: str | PathLike[str] | Checkpoint | None


class Front:
    """The part of a pool that runs in its callers' threads."""

    def __init__(
        self,
        processes: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        max_items: int | None,
        given: Mapping[str, Any],
        *,
        settle_in_thread: bool,
    ) -> None:
        options = load_options({**given, "processes": processes}, for_pool=True)
        if options.processes and options.workers_per_job > options.processes:
            options = dataclasses.replace(options, workers_per_job=options.processes)
        self._options = options
        self._first_path = set(import_path())
        self._initializer = initializer and functools.partial(initializer, *initargs)
        setup = self._pack(self._initializer) if self._initializer else None
        fleet = Fleet(options, "pool")
        capacity = fleet.backend.capacity()
        default = fleet.blueprint.room or (capacity[0] if capacity else _CLUSTER_PROCESSES)
        ceiling = options.processes or default
        engine = self._engine = Engine(fleet, ceiling, setup, max_items)
        self._shapes = Shapes(fleet.shape)
        self._imports = Imports(fleet.journal.warning)
        self._routes: dict[Resources | None, Route] = {}
        pack = functools.partial(_pack, self._first_path)
        callbacks = engine.callbacks if settle_in_thread else None
        self._calls = CallWork(self._settings({}, None), pack, callbacks, engine.wake)
        engine.add(self._calls)
        # A pool that nothing refers to finishes what it has, and then lets its jobs go.
        weakref.finalize(self, engine.close).atexit = False

    @property
    def cluster(self) -> PoolCluster:
        """The dask cluster that the pool runs on, with its jobs and their logs."""
        return self._engine.cluster()

    def report(self) -> Report:
        """What has been done so far, what failed, and what the workers used."""
        return self._engine.recorder.report(self._engine.fleet.jobs())

    def __repr__(self) -> str:
        engine = self._engine
        state = engine.fleet.summary() if engine.accepting else "closed"
        size = f"up to {engine.staffing.ceiling} workers on {engine.fleet.backend.name}"
        return f"<drmaapool.{type(self).__name__}, {size}; {state}>"

    def _ipython_display_(self) -> None:
        importlib.import_module("drmaapool.notebook").display(self)

    def _repr_html_(self) -> str:
        return str(importlib.import_module("drmaapool.notebook").html(self))

    def __reduce__(self) -> Any:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _pack(self, function: object) -> PackedFunction:
        return _pack(self._first_path, function)

    def _call(self, call: Call, handle: Handle) -> int:
        declared = needs_of(call[0])
        route = self._routes.get(declared)
        if route is None:
            route = self._routes[declared] = _route(self._shapes, self._options, declared, None)
        index = self._calls.add(call, route, handle)
        try:
            self._engine.cluster()
        except BaseException:
            self._calls.cancel(index, even_running=True)
            raise
        return index

    def _map(self, work: MapWork, items: Iterable[Any], sink: Sink) -> None:
        self._launch(work, lambda: work.start(items, sink))

    def _stream(
        self, work: StreamWork, items: Iterable[Any], *, ordered: bool, window: int | None = None
    ) -> IMapIterator[Any]:
        engine = self._engine

        def on_change() -> None:
            work.make_room()
            if sink.waiting:
                engine.wake()

        sink = StreamSink(ordered, on_change)
        least = window or 2 * engine.staffing.ceiling + 8
        self._launch(work, lambda: work.stream(items, sink, least, window))
        return IMapIterator(sink, work.cancel)

    def _launch(self, work: MapWork, start: Callable[[], None]) -> None:
        try:
            start()
            if not work.over:
                self._engine.add(work)
                self._engine.cluster()
        except BaseException:
            work.cancel()
            raise

    def _work(
        self,
        kind: type[W],
        function: Callable[..., Any],
        chunksize: int | None,
        options: MapOptions,
        *,
        star: bool = False,
    ) -> W:
        self._engine.check_running()
        settings = self._settings(options, chunksize)
        declared, asked = needs_of(function), options.get("resources")
        route = functools.partial(_route, self._shapes, self._options, declared)
        if not (asked is None or isinstance(asked, Resources) or callable(asked)):
            raise ConfigError(
                f"resources={asked!r} must be a Resources, or a function from an item to one."
            )
        route_of = None
        if callable(asked):
            remembered = functools.lru_cache(maxsize=1024)(functools.partial(route, exact=False))

            def route_of(item: Any) -> Route:
                needs = asked(item)
                if not (needs is None or isinstance(needs, Resources)):
                    raise ConfigError(f"`resources` returned {needs!r}, and not a Resources.")
                return remembered(needs)

        base = route(None if callable(asked) else asked)
        self._imports.check(checkpointed=options.get("checkpoint") is not None)
        packed = self._pack(function)
        store = None
        if (checkpoint := options.get("checkpoint")) is not None:
            from drmaapool.pool.checkpoint import open_store

            store = open_store(checkpoint, function, star=star, initializer=self._initializer)
        return kind(
            label_of(function),
            settings,
            function=packed,
            star=star,
            route=base,
            route_of=route_of,
            store=store,
            wake=self._engine.wake,
        )

    def _settings(self, given: MapOptions, chunksize: int | None) -> Settings:
        known = list(MapOptions.__annotations__)
        for name in given:
            if name not in known:
                raise ConfigError(f"A map has no `{name}`. {suggest(name, known, 'keywords')}")
        if given.get("errors", "raise") not in ("raise", "return"):
            raise ConfigError(f'errors={given["errors"]!r} must be "raise" or "return".')
        if chunksize is not None and (chunksize := operator.index(chunksize)) < 1:
            raise ValueError(f"Chunksize must be 1+, not {chunksize}")

        def pick(name: str, parse: Callable[[Any, str], Any]) -> Any:
            value = given.get(name)
            return getattr(self._options, name) if value is None else parse(value, name)

        return Settings(
            retries=pick("retries", parsers.parse_count_or_zero),
            timeout=pick("item_timeout", parsers.parse_time_limit),
            progress=pick("progress", parsers.parse_switch),
            chunksize=chunksize,
            return_errors=given.get("errors") == "return",
        )


def _pack(first_path: set[str], function: object) -> PackedFunction:
    return pack_function(function, [path for path in import_path() if path not in first_path])


def _route(
    shapes: Shapes,
    options: Options,
    declared: Resources | None,
    asked: Resources | None,
    *,
    exact: bool = True,
) -> Route:
    needs = merge(options.needs, declared, asked)
    if needs.duration and options.walltime and needs.duration >= options.walltime:
        raise ConfigError(
            f"A call with duration={format_duration(needs.duration)!r} cannot fit in a job with "
            f"walltime={format_duration(options.walltime)!r}. Raise `walltime`."
        )
    history = History(duration=needs.duration, cap=1) if needs.duration else History()
    return shapes.find(needs, exact=exact), history
