"""The report's figure for CPUs is true, or absent."""

import time

import drmaapool


def test_loading_a_function_does_not_count_as_its_calls(here):
    def spin(seconds):
        until = time.process_time() + seconds
        while time.process_time() < until:
            pass

    class SlowToLoad:
        def __reduce__(self):
            return spin, (0.2,)

    ballast = SlowToLoad()
    with drmaapool.Pool(1, backend="local") as pool:
        pool.map(lambda _: ballast, range(2))
        report = pool.report()
        assert report.usage[0].cpus < 1.05
        if report.usage[0].busy_seconds < 0.1:  # A busy machine may hold up any call.
            assert "while busy" not in repr(report) + report._repr_html_()
        pool.apply(spin, [0.2])
    assert 0 < pool.report().usage[0].cpus < 1.05
    assert "of 1 CPUs while busy" in repr(pool.report())
