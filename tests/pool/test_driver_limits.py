"""The driver's open files and memory, each in a process of its own."""

import pytest

from tests.scripts import run_script

MEASURED = """
    import itertools, time, drmaapool
    from tests.systems import wait_until

    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) // 1024 for line in status if "VmHWM" in line)

    def until_still(count):
        # Workers take turns between maps, so these pass only after the other has had many.
        readings = []
        while len(set(readings[-10:])) != 1 or len(readings) < 10:
            pool.map(time.sleep, [0.02] * 2)
            readings.append(count())

    with drmaapool.Pool(2, backend="local") as pool:
        pool.map(abs, range(100))
        before = peak()
        {}
        print(peak() - before)
"""

PROGRAMS = {
    "results that grow, and a paused consumer": """
        results = pool.imap(lambda n: (n, b"x" * 10**6 * (n >= 2000)), range(3000))
        assert [n for n, _ in itertools.islice(results, 1990)] == list(range(1990))
        until_still(lambda: pool.report().timeline[0].items + peak())
        assert [n for n, _ in results] == list(range(1990, 3000))
    """,
    "items that grow": """
        items = ((n, b"x" * 10**6 * (n >= 20_000)) for n in range(21_500))
        assert sum(pool.imap(lambda item: time.sleep(len(item[1]) / 1e9) or 1, items)) == 21_500
    """,
    "a map of items that are large only when pickled": """
        class Large:
            def __reduce__(self):
                return bytes, (b"x" * 10**6,)

        assert sum(pool.map(len, [b""] * 5000 + [Large() for _ in range(1500)])) == 1500 * 10**6
    """,
    "calls whose arguments are": """
        class Large:
            def __reduce__(self):
                return bytes, (b"x" * 10**6,)

        calls = [pool.apply_async(len, [Large() if n >= 5000 else b""]) for n in range(6500)]
        assert sum(call.get() for call in calls) == 1500 * 10**6
    """,
    "failing items that are large": """
        items = (bytes([n % 256]) * 100_000 for n in range(10_000))
        assert sum(1 for _ in pool.imap(lambda _: 1 / 0, items, errors="return")) == 10_000
        first, *_, last = pool.report().failures
        assert first.item == bytes([first.index]) * 100_000
        assert last.item == "<bytes, too large to keep>"
        assert type(last.error) is ZeroDivisionError and "Traceback" in str(last.error.__cause__)
    """,
    "errors that are large, or that hold their callers' variables": """
        def fail(item):
            raise ValueError("x" * item)

        assert sum(1 for _ in pool.imap(fail, [200_000] * 1500, errors="return")) == 1500
        assert "ValueError: xxx" in str(pool.report().failures[-1].error)

        def attempt(data):
            try:
                pool.apply(fail, [1])
            except ValueError:
                pass

        for _ in range(300):
            attempt(b"x" * 3 * 10**6)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_is_in_flight_is_bounded_in_bytes(here, name):
    assert int(run_script(here, MEASURED.format(PROGRAMS[name])).stdout) < 500


FILES = """
    import resource, drmaapool
    from tests.systems import wait_until

    resource.setrlimit(resource.RLIMIT_NOFILE, (128, {hard}))
    with drmaapool.Pool(40, backend="local", prologue="exec sleep 600") as pool:
        pool.map_async(abs, range(100))
        print(len(wait_until(pool.cluster.jobs)), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


def test_the_soft_limit_on_open_files_is_raised(here):
    result = run_script(here, FILES.format(hard=1024))
    jobs, soft = map(int, result.stdout.split())
    assert (jobs, soft > 3 * 40 + 64, result.stderr) == (40, True, "")


def test_a_hard_limit_that_is_too_low_is_explained(here):
    result = run_script(here, FILES.format(hard=128))
    jobs = int(result.stdout.split()[0])
    assert 5 < jobs < 22
    assert result.stderr.count(f"Only {jobs} of 40 jobs") == 1
    assert "`workers_per_job`" in result.stderr
