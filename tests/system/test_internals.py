"""Each private name that drmaapool relies on still does what it is used for."""

import ast
import asyncio
import concurrent.futures
import gc
import threading
import weakref
from pathlib import Path

import pytest

import drmaapool
from drmaapool.system import internals
from tests.scripts import run_script

pytestmark = pytest.mark.compat


def test_the_exit_hook_can_still_use_a_thread_pool(here):
    script = """
        from drmaapool.system.internals import run_before_threads_exit
        from concurrent.futures import ThreadPoolExecutor

        run_before_threads_exit(lambda: print(ThreadPoolExecutor().submit(abs, -1).result()))
    """
    assert run_script(here, script).stdout == "1\n"


def lazy_future():
    future = concurrent.futures.Future()
    internals.use_lazy_condition(future)
    return future


def test_a_future_keeps_no_condition_but_ours():
    def conditions(future):
        return [each for each in vars(future).values() if isinstance(each, threading.Condition)]

    assert len(conditions(concurrent.futures.Future())) == 1
    assert conditions(lazy_future()) == []


@pytest.mark.parametrize("make", [lazy_future, concurrent.futures.Future])
def test_a_result_can_be_read_before_any_other_thread_sees_it(make):
    future, seen = make(), []

    def look():
        other = threading.Thread(target=lambda: seen.append(future._condition.acquire(False)))
        other.start()
        other.join()
        seen.append(future.result())

    internals.call_before_result_is_seen(future, look)
    future.set_result(7)
    assert seen == [False, 7]


def test_a_lazy_future_costs_the_collector_less():
    def objects(make):
        gc.collect()
        before, futures = len(gc.get_objects()), [make() for _ in range(1000)]
        return (len(gc.get_objects()) - before) / len(futures)

    assert objects(lazy_future) < objects(concurrent.futures.Future) - 3


@pytest.mark.parametrize(
    "wait",
    [
        lambda future: future.result(60),
        lambda future: concurrent.futures.wait([future], 60).done.pop().result(),
        lambda future: next(concurrent.futures.as_completed([future], 60)).result(),
    ],
    ids=["result", "wait", "as_completed"],
)
def test_a_lazy_future_wakes_whoever_waits(wait):
    future = lazy_future()
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(0.001)
    threading.Timer(0.01, future.set_result, [7]).start()
    assert wait(future) == 7


def test_dask_keeps_its_adapter_and_its_loop_where_we_look():
    from distributed import LocalCluster

    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        assert not internals.is_adaptive(cluster)
        assert cluster.adapt(maximum=0) is cluster._adaptive
        assert internals.is_adaptive(cluster)
        assert callable(cluster._loop_runner.start) and callable(cluster._loop_runner.stop)


def test_dask_starts_and_closes_a_cluster_through_the_methods_that_we_extend(here):
    async def main():
        async with drmaapool.Cluster(backend="local", asynchronous=True) as cluster:
            assert cluster.scheduler_info["address"] == cluster.scheduler_address
        assert cluster.status_report().state == "closed"

    asyncio.run(main())
    with drmaapool.Cluster(backend="local") as cluster:
        pass
    assert cluster.scheduler.status.name == "closed"


def test_a_cluster_follows_its_workers_when_a_second_object_does_too(here):
    async def main():
        async with drmaapool.Cluster(backend="local", asynchronous=True) as cluster:
            comm = await cluster.scheduler_comm.live_comm()
            await comm.write({"op": "subscribe_worker_status"})
            await comm.read()
            cluster.scale(1)
            await cluster.wait_for_workers(1, timeout=120)
            assert (await comm.read())[0][0] == "add"
            await comm.close()

    asyncio.run(main())


def test_dasks_thread_for_large_messages_is_revived_in_a_forked_child(here):
    script = """
        import asyncio, os, signal
        from distributed.utils import offload
        from drmaapool.system.internals import revive_offload_thread

        async def use():
            return await offload(abs, -1)

        asyncio.run(use())
        if not os.fork():
            signal.alarm(60)
            revive_offload_thread()
            os._exit(asyncio.run(use()) - 1)
        print(os.wait()[1])
    """
    assert run_script(here, script).stdout == "0\n"


def test_dask_forgets_the_owners_of_its_handlers():
    from distributed import core

    class Owner:
        def handle(self, comm): ...

    owner = Owner()
    assert core._expects_comm(owner.handle) and core.has_keyword(owner.handle, "comm")
    reference = weakref.ref(owner)
    del owner
    internals.forget_handlers()
    assert reference() is None


def test_no_other_module_uses_these_names():
    names = {"_register_atexit", "_adaptive", "_loop_runner", "_SubParsersAction"}
    names |= {"_offload_executor", "_expects_comm", "_msg_callback", "shell_channel_thread"}
    for path in set(Path(drmaapool.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}:
        nodes = ast.walk(ast.parse(path.read_text()))
        used = {getattr(node, "attr", None) or getattr(node, "value", None) for node in nodes}
        assert not names & used, path
