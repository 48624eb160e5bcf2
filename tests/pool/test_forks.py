"""A driver that forks: the child has pools of its own, and none of its parent's."""

from tests.scripts import run_script

SCRIPT = """
    import concurrent.futures, gc, glob, os, signal, sys, warnings, drmaapool
    from tests.pool import functions as f

    warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.

    def slow_after_first(n):
        return n if n < 3 else f.wait_for("go") and n

    def is_refused(use):
        try:
            use()
        except ValueError as error:
            return "forked child" in str(error)

    with (
        drmaapool.Pool(2, backend="local") as pool,
        drmaapool.Executor(1, backend="local") as executor,
    ):
        result = pool.apply_async(slow_after_first, [3])
        future = executor.submit(slow_after_first, 4)
        mapped = executor.map(slow_after_first, [5])
        results = pool.imap(slow_after_first, range(5), checkpoint="stored")
        assert next(results) == 0
        # So that dask has a thread for large messages.
        from distributed.utils import offload
        pool.cluster.sync(offload, abs, 1)
        folders, jobs = glob.glob("shared/*"), [job.id for job in pool.cluster.jobs()]

        if not (child := os.fork()):
            signal.alarm(120)
            uses = [
                lambda: pool.map(abs, [1]), lambda: pool.imap(abs, [1]), lambda: pool.apply(abs),
                pool.status, pool.report, lambda: pool.resize(1), lambda: pool.cluster,
                result.get, result.wait, result.ready, result.cancel,
                results.next, lambda: next(mapped),
                lambda: executor.submit(abs, 1), lambda: executor.map(abs, [1]),
                future.result, future.exception, future.done, future.cancel, future.stop,
                lambda: concurrent.futures.wait([future]),
                lambda: next(concurrent.futures.as_completed([future])),
            ]
            assert [at for at, use in enumerate(uses) if not is_refused(use)] == []
            del uses, results, mapped
            gc.collect()
            with drmaapool.Executor(1, backend="local") as own:
                assert own.submit(abs, -1).result() == 1
                assert own.cluster.sync(offload, abs, -2) == 2
            sys.exit()  # Through both of the parent's `with` blocks, and the exit hooks.

        assert os.waitpid(child, 0)[1] == 0
        assert glob.glob("shared/*") == folders
        open("go", "w").close()
        assert (result.get(), future.result(), *mapped, *results) == (3, 4, 5, 1, 2, 3, 4)
        assert pool.report().retried == 0
        assert [job.id for job in pool.cluster.jobs() if job.state == "running"][:1] == jobs[:1]
        done = pool.report().done
        assert pool.map(slow_after_first, range(5), checkpoint="stored") == list(range(5))
        assert pool.report().done == done
"""


def test_a_child_is_refused_its_parents_pool_and_opens_its_own(here):
    assert run_script(here, SCRIPT).stderr == ""
