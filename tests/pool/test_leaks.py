"""A pool or cluster that has closed leaves nothing in its process."""

from tests.scripts import run_script

SCRIPT = """
    import functools, gc, operator, threading, tracemalloc, weakref, psutil, drmaapool
    from tests.dask_clusters import local_cluster
    from tests.systems import wait_until

    MB = 1024**2
    alive, kept = weakref.WeakSet(), []

    def large():
        return functools.partial(operator.getitem, bytes(30 * MB))

    def pool(**options):
        with drmaapool.Pool(1, **options) as pool:
            assert pool.map(large(), [0]) == [0]
            alive.update([pool, pool._engine])
            if "cluster" not in options:
                alive.update([pool.cluster, pool.cluster.scheduler])

    def executor_that_is_kept():
        with drmaapool.Executor(1, backend="local") as executor:
            kept.extend([executor, future := executor.submit(large(), 0)])
            assert future.result() == 0

    def cluster():
        with drmaapool.Cluster(1, backend="local") as cluster, cluster.get_client() as client:
            assert client.submit(abs, -1).result() == 1
            alive.update([cluster, cluster.scheduler])

    def counts():
        gc.collect()
        threads = [t for t in threading.enumerate() if "Offload" not in t.name]
        return len(threads), psutil.Process().num_fds(), len(alive)

    def check(shared):
        pool(cluster=shared)
        # dask's worker opens one more connection to the scheduler for its first heartbeat.
        (worker,) = shared.scheduler.workers.values()
        seen = worker.last_seen
        wait_until(lambda: worker.last_seen > seen)
        tracemalloc.start()
        before = counts()
        for _ in range(2):
            pool(backend="local")
            pool(cluster=shared)
        executor_that_is_kept()
        cluster()
        wait_until(lambda: all(map(operator.le, counts(), (*before[:2], 0))), 30)
        wait_until(lambda: counts() and tracemalloc.get_traced_memory()[0] < 25 * MB, 30)

    if __name__ == "__main__":
        with local_cluster(1) as shared:
            check(shared)
"""


def test_no_memory_thread_or_descriptor_stays(here):
    run_script(here, SCRIPT)
