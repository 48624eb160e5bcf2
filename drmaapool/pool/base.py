"""What `Pool` and `Executor` share: turning calls and maps into work for the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from drmaapool.backends.registry import INLINE
from drmaapool.config import parsers
from drmaapool.config.options import load_options
from drmaapool.config.site_options import all_shipped, has_a_cluster
from drmaapool.dispatch.sizing import HELD_BYTES
from drmaapool.dispatch.spans import History
from drmaapool.dispatch.work import Settings, label_of
from drmaapool.display import HasPanel, StatusSource, in_notebook
from drmaapool.errors import ConfigError, suggest
from drmaapool.needs import Resources, merge, needs_of
from drmaapool.pool.calls import Call, CallWork, Handle
from drmaapool.pool.engine import Engine
from drmaapool.pool.function_cache import FunctionCache
from drmaapool.pool.inline import InlineEngine, InlineFunctions
from drmaapool.pool.maps import MapWork, Route, Sink, StreamWork
from drmaapool.pool.module_cache import ModuleCache
from drmaapool.pool.printer import Printer, current_cell
from drmaapool.pool.report import Report
from drmaapool.pool.results import IMapIterator, MapOutput, StreamSink
from drmaapool.protocol.functions import bind_initializer
from drmaapool.protocol.shared_values import share
from drmaapool.sites.shapes import ShapeFinder
from drmaapool.sources.ship import read_shipment
from drmaapool.sources.tracebacks import keep_script
from drmaapool.system.files import identify_streams
from drmaapool.units import parse_count, parse_count_or_zero
from drmaapool.worker.in_driver import Setup, without_initialized_globals

if TYPE_CHECKING:
    from drmaapool.checkpoint import Checkpoint
    from drmaapool.sites.pool_cluster import PoolCluster
    from drmaapool.status import Status

W = TypeVar("W", bound=MapWork)

# Above this many bytes of unread results the dispatcher may have paused, and must be woken.
_WAKE_BYTES = HELD_BYTES // 2


class MapOptions(TypedDict, total=False):
    """The keywords that every map method takes."""

    errors: Literal["raise", "return"]
    retries: int | None
    max_failures: float | None
    item_timeout: float | str | timedelta | None
    progress: bool | None
    resources: Resources | Callable[[Any], Resources | None] | None
    checkpoint: str | PathLike[str] | Checkpoint | None


class BasePool(HasPanel):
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
        if options.processes and options.fewest_per_job > options.processes:
            options = dataclasses.replace(options, workers_per_job=options.processes)
        self._options = options
        keep_script()
        shipment = read_shipment(all_shipped(options))
        inline = options.backend == INLINE
        cache = InlineFunctions if inline else FunctionCache
        on_a_cluster = has_a_cluster(options)
        self._functions = cache(own_jobs=not on_a_cluster)
        self._initializer = bind_initializer(initializer, initargs) if initializer else None
        setup = self._functions.pack(self._initializer) if self._initializer else None
        here = Setup(options, self._initializer)
        engine = self._engine = (
            InlineEngine(options, here) if inline else Engine(options, setup, max_items, here)
        )
        engine.at_close.append(self._functions.clear)
        self._modules = ModuleCache(setup, shipment, engine.site.log.warning)
        self._route = functools.partial(_route, engine.site.shape_finder(options))
        self._show_output = options.output == "driver" if options.output else _output_is_watched()
        self._driver_streams = identify_streams() if on_a_cluster else ()
        notices: set[int] | None = None if self._show_output else set()
        self._new_printer = functools.partial(Printer, engine.site, engine.storage, notices)
        self._routes: dict[Resources | None, Route] = {}
        self._cell, self._cell_printer = current_cell(), self._new_printer()
        callbacks = engine.callbacks if settle_in_thread else None
        self._calls = CallWork(
            self._settings({}, None),
            self._functions.pack,
            self._modules,
            callbacks,
            engine.storage,
            engine.wake,
            engine.recorder.tallies.of,
        )
        engine.maps.add(self._calls)
        engine.add(self._calls)
        # A pool that nothing refers to finishes what it has, and then lets its jobs go.
        weakref.finalize(self, engine.close).atexit = False

    @property
    def cluster(self) -> PoolCluster:
        """The dask cluster that the pool runs on, with its jobs and their logs.

        With the option ``cluster``, it is that cluster's object if there is one, or else a client.
        """
        self._engine.check_process()
        return self._engine.cluster()

    def put(self, value: object) -> Any:
        """Return a handle that arrives in a call as ``value``, which travels once to each job.

        The handle may stand anywhere in a function, its arguments or an item. The value is pickled
        now. Its arrays arrive read-only, and the workers of one job share their memory. It is freed
        when the handle is dropped.
        """
        self._check_open()
        return share(value)

    def status(self) -> Status:
        """What is happening now: each map's counts, the running items, the jobs, and any waits.

        It asks the batch system nothing, and works from any thread and after the pool has closed.
        """
        return self._engine.status()

    def resize(self, n: int) -> None:
        """Make ``n`` the most workers at once. Any thread may call it, also during a map.

        Workers beyond a lower ceiling finish their batch first. A floor that `cluster` was given
        is lowered with it.
        """
        self._engine.check_process()
        self._engine.resize(parse_count(n, "n"))

    def report(self) -> Report:
        """What has been done so far, what failed, and what the workers used."""
        self._engine.check_process()
        return self._engine.recorder.report()

    def __repr__(self) -> str:
        engine = self._engine
        state = engine.site.summary() if engine.accepting and not engine.inherited else "closed"
        size = f"up to {engine.size} workers on {engine.site.describe()}"
        return f"<drmaapool.{type(self).__name__}, {size}; {state}>"

    def _status_source(self) -> StatusSource:
        return self._engine.status_source(type(self).__name__)

    def __reduce__(self) -> Any:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _check_open(self) -> None:
        self._engine.check_running()

    def _call(self, call: Call, handle: Handle) -> int:
        """Queue a single call, and return its number."""
        declared = needs_of(call[0])
        if (cell := current_cell()) is not self._cell:
            self._cell, self._cell_printer, self._routes = cell, self._new_printer(), {}
        route = self._routes.get(declared)
        if route is None:
            shape, history = self._route(declared, None)
            route = self._routes[declared] = shape, history._replace(printer=self._cell_printer)
        self._modules.refresh(idle=self._calls.idle)
        engine, call = self._engine, self._calls.snapshot(call)
        with engine.lock:
            if not engine.accepting:
                engine.check_running()
            index = self._calls.add(call, route, handle)
        try:
            engine.start(self._calls)
        except BaseException:
            self._calls.cancel(index, even_running=True)
            raise
        return index

    def _map(self, work: MapWork, items: Iterable[Any], sink: Sink) -> None:
        self._start_map(work, lambda: work.start(items, sink))

    def _stream(
        self, work: StreamWork, items: Iterable[Any], *, ordered: bool, window: int | None = None
    ) -> IMapIterator[Any]:
        engine = self._engine

        def on_change() -> None:
            work.make_room()
            if sink.waiting or sink.held_bytes > _WAKE_BYTES:
                engine.wake(work)

        sink = StreamSink(ordered, on_change)
        sink.inline = isinstance(engine, InlineEngine)
        work.cancel_input = items._cancel if isinstance(items, MapOutput) else None
        self._start_map(work, lambda: work.stream(items, sink, engine.possible, window))
        return IMapIterator(sink, work.cancel)

    def _start_map(self, work: MapWork, start: Callable[[], None]) -> None:
        try:
            start()
            self._engine.maps.add(work)
            self._engine.recorder.tallies.of(work)
            if work.over:
                self._engine.check_running()  # Or its callback may have come too late to run.
            else:
                self._engine.add(work)
                self._engine.start(work)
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
        """Check a map's keywords, pickle its function and open its checkpoint."""
        self._engine.check_running()
        settings = self._settings(options, chunksize)
        declared, asked = needs_of(function), options.get("resources")
        route = functools.partial(self._route, declared)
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
        packed = self._functions.pack(function)
        modules = self._modules.for_map(packed, checkpointed=options.get("checkpoint") is not None)
        store = None
        if (checkpoint := options.get("checkpoint")) is not None:
            from drmaapool.checkpoint import open_store

            with without_initialized_globals():
                store = open_store(
                    checkpoint,
                    function,
                    star=star,
                    initializer=self._initializer,
                    sources=modules.snapshot.sources,
                    shares_files=self._engine.site.shares_files,
                    workdir=self._engine.site.workdir,
                )
        return kind(
            label_of(function),
            settings,
            function=packed,
            original_function=function,
            modules=modules,
            star=star,
            route=base,
            route_of=route_of,
            store=store,
            storage=self._engine.storage,
            printer=self._new_printer(),
            wake=self._engine.wake,
        )

    def _settings(self, given: MapOptions, chunksize: int | None) -> Settings:
        known = list(MapOptions.__annotations__)
        for name in given:
            if name not in known:
                raise ConfigError(f"A map has no `{name}`. {suggest(name, known, 'keywords')}")
        if given.get("errors", "raise") not in ("raise", "return"):
            raise ConfigError(f'errors={given["errors"]!r} must be "raise" or "return".')
        return_errors = given.get("errors") == "return"
        if given.get("max_failures") is not None and not return_errors:
            raise ConfigError(
                '`max_failures` needs errors="return". Without that, the first failure is raised.'
            )
        if chunksize is not None and (chunksize := operator.index(chunksize)) < 1:
            raise ValueError(f"Chunksize must be 1+, not {chunksize}")

        def pick(name: str, parse: Callable[[Any, str], Any]) -> Any:
            value = given.get(name)
            return getattr(self._options, name) if value is None else parse(value, name)

        return Settings(
            retries=pick("retries", parse_count_or_zero),
            timeout=pick("item_timeout", parsers.parse_time_limit),
            progress=pick("progress", parsers.parse_switch),
            chunksize=chunksize,
            return_errors=return_errors,
            max_failures=pick("max_failures", parsers.parse_count_limit) if return_errors else None,
            show_output=self._show_output,
            driver_streams=self._driver_streams,
        )


def _output_is_watched() -> bool:
    """True if standard output is a terminal or a notebook's cell."""
    with contextlib.suppress(Exception):
        return in_notebook() or sys.stdout.isatty()
    return False


def _route(
    find_shape: ShapeFinder,
    declared: Resources | None,
    asked: Resources | None,
    *,
    exact: bool = True,
) -> Route:
    """The shape of job for a call, from the pool's, the function's and the map's needs."""
    needs = merge(Resources(), declared, asked)
    history = History(duration=needs.duration, cap=1) if needs.duration else History()
    if needs.resumable:
        history = History(resumable=True, cap=1)  # It need not fit in one job.
    return find_shape(declared, asked, exact), history
