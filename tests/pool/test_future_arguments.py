"""Futures as arguments of `Executor.submit`."""

import collections
import concurrent.futures
import functools
import gc
import logging
import threading
import types
import weakref
from concurrent.futures import CancelledError, Future
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import drmaapool
from tests.pool.functions import Stubborn, add, announce_and_wait, identity, invert, square, throw
from tests.systems import wait_until

Pair = collections.namedtuple("Pair", "left right")
LONG = 3000  # Well past the recursion limit.


@pytest.fixture(scope="module", params=["local", "inline"])
def executor(request):
    executor = drmaapool.Executor(1, backend=request.param)
    yield executor
    executor.terminate_workers()


def finished(value):
    future = Future()
    future.set_result(value)
    return future


def chain(executor, head, length):
    futures = [head]
    for _ in range(length):
        futures.append(executor.submit(add, futures[-1], 1))
    return futures[1:]


@pytest.mark.compat
@pytest.mark.parametrize("early", [False, True])
def test_a_future_arrives_as_its_value_wherever_it_stands(executor, early):
    def shapes(x):
        nested = {"deep": [(x, {x: [x]})]}
        return [x, nested, Pair(1, x), {x}, collections.deque([x]), types.SimpleNamespace(x=x)]

    future = finished(7) if early else Future()
    call = executor.submit(lambda *args, **kwargs: (args, kwargs), *shapes(future), key=future)
    if not early:
        assert not call.done() and not call.running()
        future.set_result(7)
    args, kwargs = call.result(60)
    assert (list(args), kwargs, type(args[2])) == (shapes(7), {"key": 7}, Pair)


def test_a_container_that_holds_itself_still_does(executor):
    loop = [executor.submit(square, 3)]
    loop.append(loop)
    assert executor.submit(lambda x: (x[0], x[1] is x), loop).result(60) == (9, True)
    assert isinstance(loop[0], Future)


def test_futures_of_other_executors_and_handles_mix(executor):
    with (
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        drmaapool.Executor(backend="inline") as other,
    ):
        gate = Future()
        parts = [threads.submit(square, 2), other.submit(square, gate), executor.put(10)]
        total = executor.submit(sum, [*parts, finished(executor.put(100))])
        gate.set_result(3)
    assert total.result(60) == 123


def test_later_changes_to_arguments_and_results_do_not_reach_the_call(executor):
    gate, late, early, own = Future(), Future(), finished(np.zeros(2)), [1]
    late.add_done_callback(lambda future: future.result().append("changed"))
    call = executor.submit(lambda *args: args, own, late, early, gate)
    own.append("changed")
    early.result()[:] = 1
    late.set_result([2])
    gate.set_result(None)
    own, late, early, _ = call.result(60)
    assert (own, late, list(early)) == ([1], [2], [0, 0])


@pytest.mark.parametrize("value", [[], [[]]])
def test_each_call_has_its_own_copy_of_a_result(executor, value):
    future = Future()
    calls = [executor.submit(lambda x: x.append(0) or len(x), future) for _ in range(200)]
    future.set_result(value)
    assert {call.result(60) for call in calls} == {len(value) + 1}


def test_futures_are_found_when_there_is_no_room_for_copies(monkeypatch):
    for module in "calls", "awaited":
        monkeypatch.setattr(f"drmaapool.pool.{module}.HELD_BYTES", 0)
    with drmaapool.Executor(backend="inline") as executor:
        call = executor.submit(identity, [future := Future()])
        future.set_result([[1]])
    assert call.result() == [[[1]]]


def test_a_long_chain_and_a_wide_fan_in_finish(executor):
    # Only inline calls run one another, and could recurse.
    length = LONG if "inline" in repr(executor) else 200
    links = chain(executor, head := Future(), length)
    total = executor.submit(sum, links)
    head.set_result(0)
    assert total.result(120) == sum(range(length + 1))


def test_a_failure_is_the_direct_cause_all_down_a_chain(executor):
    before = executor.report().failed
    head = executor.submit(invert, gate := Future())
    links = chain(executor, head, LONG)
    gate.set_result(0)
    error = links[-1].exception(120)
    assert (type(error), error.args) == (ZeroDivisionError, head.exception().args)
    assert all(link.exception().__cause__ is head.exception() for link in links)
    assert len(error.__notes__) == 1 and not hasattr(head.exception(), "__notes__")
    counts = executor.status().maps[-1]
    assert (counts.total, counts.done, counts.failed) == (LONG + 1, LONG + 1, 1)
    assert (counts.skipped, executor.report().failed - before) == (LONG, 1)
    (failure,) = executor.report().failures[before:]
    assert failure.item == (0,)
    with pytest.raises(ZeroDivisionError):
        failure.rerun()


@pytest.mark.parametrize("error", [BrokenProcessPool("of another"), Stubborn(1, 2), SystemExit(3)])
def test_the_first_failure_ends_the_wait_and_only_that_call(executor, error):
    call = executor.submit(add, Future(), failing := Future())
    failing.set_exception(error)
    assert type(call.exception(60)) is type(error) and call.exception().__cause__ is error
    assert executor.submit(square, 2).result(60) == 4


def test_cancelling_passes_down_a_chain_and_not_up(executor):
    first, second, *rest = chain(executor, head := Future(), LONG)
    assert second.cancel()
    for read in rest[-1].result, rest[-1].exception:
        with pytest.raises(CancelledError) as raised:
            read(120)
        assert "arguments was cancelled" in str(raised.value.__cause__)
    with pytest.raises(CancelledError) as raised:
        second.result()
    assert raised.value.__cause__ is None
    assert not concurrent.futures.wait(rest, 60).not_done
    assert all(each.cancelled() for each in rest)
    head.set_result(1)
    assert first.result(60) == 2


def test_results_are_freed_when_their_futures_are_dropped(executor):
    head = Future()
    middle = executor.submit(np.ones, head)
    last = executor.submit(np.sum, middle)
    never = Future()
    cancelled = executor.submit(add, middle, never)
    head.set_result(5)
    assert last.result(60) == 5 and cancelled.cancel()
    array = weakref.ref(middle.result())
    del middle
    wait_until(lambda: gc.collect() is None or array() is None)


def test_a_waiting_call_asks_for_no_job_and_says_why_it_waits(caplog):
    caplog.set_level(logging.INFO, "drmaapool")
    with drmaapool.Executor(1, backend="local") as executor:
        call = executor.submit(square, gate := Future())
        try:
            wait_until(lambda: "Waiting for the futures" in caplog.text)
            status = executor.status()
            assert not status.jobs and not executor.report().jobs
            assert status.waiting == ("Calls that wait for futures in their arguments: 1.",)
            executor.shutdown(wait=False)
        finally:
            gate.set_result(3)
    assert call.result(0) == 9


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_shutdown_can_cancel_the_waiting_calls(backend):
    executor = drmaapool.Executor(1, backend=backend)
    links = chain(executor, head := Future(), 50)
    executor.shutdown(cancel_futures=True)
    assert all(link.cancelled() for link in links)
    head.set_result(0)


def test_terminating_cancels_what_waits_for_a_running_call(tmp_path):
    executor = drmaapool.Executor(1, backend="local")
    running = executor.submit(announce_and_wait, tmp_path / "gate")
    waiting = executor.submit(identity, running)
    wait_until((tmp_path / "gate.started").exists)
    executor.terminate_workers()
    assert waiting.cancelled() and isinstance(running.exception(60), BrokenProcessPool)


def test_ctrl_c_ends_the_waiting_calls():
    with pytest.raises(KeyboardInterrupt), drmaapool.Executor(1, backend="local") as executor:
        links = chain(executor, Future(), 3)
        raise KeyboardInterrupt
    assert all("terminated" in str(link.exception(60)) for link in links)


def test_a_map_takes_futures_as_items(executor):
    gate = Future()
    listed = executor.map(square, [1, gate], timeout=60)
    generated = executor.map(add, range(3), (executor.submit(add, gate, n) for n in range(3)))
    nested = executor.map(sum, [(gate, 1), (2, 3)])
    gate.set_result(10)
    assert (list(listed), list(generated), list(nested)) == ([1, 100], [10, 12, 14], [11, 5])
    with pytest.raises(concurrent.futures.TimeoutError):
        list(executor.map(square, [Future()], timeout=0))
    with pytest.raises(drmaapool.ConfigError, match="over futures takes no `retries`"):
        executor.map(square, [gate], retries=1)


def test_a_future_elsewhere_is_refused_with_advice(pool):
    with drmaapool.Executor(1, backend="local") as executor:
        future = executor.submit(square, 2)
        for attempt in (
            lambda: executor.submit(functools.partial(add, future)).result(),
            lambda: list(executor.map(square, [future], buffersize=1)),
            lambda: executor.put([future]),
            lambda: pool.map(square, [future]),
            lambda: pool.apply(square, (future,)),
        ):
            with pytest.raises(TypeError, match="cannot pickle a future") as caught:
                attempt()
            text = " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
            assert "only from the arguments of `Executor.submit`" in text


def test_an_unsendable_argument_is_blamed_and_not_the_future_beside_it(executor):
    with pytest.raises(TypeError, match="lock") as caught:
        executor.submit(add, Future(), threading.Lock())
    assert "`args[1]`" in caught.value.__notes__[0]


class Counted(list):
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return list, (self[:],)


def appended(values):
    values.append(0)
    return len(values)


@pytest.mark.parametrize("room", [0, 2**20], ids=["beyond the bound", "within it"])
def test_calls_of_one_batch_share_no_result_or_argument(here, monkeypatch, room):
    for module in "calls", "awaited":
        monkeypatch.setattr(f"drmaapool.pool.{module}.HELD_BYTES", room)
    monkeypatch.setattr(Counted, "pickled", 0)
    with drmaapool.Executor(1, backend="local") as executor:
        first = Future()
        later = [executor.submit(appended, first) for _ in range(200)]
        first.set_result(Counted([[]]))
        plain = [[]]
        later += [executor.submit(appended, plain) for _ in range(200)]
        assert {future.result(60) for future in later} == {2}
    assert not room or Counted.pickled == 1


@pytest.mark.compat
def test_a_result_that_cannot_be_pickled_is_named(here):
    with drmaapool.Executor(1, backend="local") as executor:
        first = Future()
        later = executor.submit(len, first)
        first.set_result({"lock": threading.Lock()})
        (note,) = later.exception(60).__notes__
    assert note.startswith("`future.result()['lock']` is of type _thread.lock.")


def test_a_call_whose_own_process_pool_breaks_does_not_break_the_executor(executor):
    failed = executor.submit(throw, BrokenProcessPool("a child has died"))
    assert isinstance(executor.submit(square, failed).exception(), BrokenProcessPool)
    assert executor.submit(square, 3).result() == 9


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_callback_may_shut_down_while_a_call_waits_for_its_future(backend):
    with drmaapool.Executor(1, backend=backend) as executor:
        first = executor.submit(square, gate := Future())
        first.add_done_callback(lambda _: executor.shutdown())
        second = executor.submit(square, first)
        gate.set_result(3)
        assert second.result(60) == 81


def test_calls_that_are_all_skipped_are_in_the_report(executor):
    def skipped():
        return sum(each.skipped for each in executor.report().maps)

    before, failed = skipped(), Future()
    failed.set_exception(ValueError())
    for _ in range(5):
        assert type(executor.submit(square, failed).exception(60)) is ValueError
    assert skipped() - before == 5
