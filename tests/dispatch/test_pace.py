"""The rate and the time left, on a virtual clock."""

import heapq
import itertools

import pytest

from drmaapool.dispatch.pace import Pace
from drmaapool.status import MapStatus, describe_map, describe_pace


def rate_after(done, arrivals, durations, later=0.0):
    """The rate ``later`` seconds after ``done`` items, on workers that came at ``arrivals``."""
    pace, durations = Pace(), iter(durations)
    running = sorted((start + next(durations), start) for start in arrivals)
    for count in range(1, done + 1):
        now, start = running[0]
        pace.batch_ended(count, now - start, now)
        heapq.heapreplace(running, (now + next(durations), now))
    starts = [start for _, start in running if start <= now]
    return pace.rate(done, starts, now + later, held_back=False)


@pytest.mark.parametrize(
    "arrivals", [(0, 0, 0), (3600, 3600.1, 3600.2), (0, 1.7, 3.3), (0, 41, 42)]
)
@pytest.mark.parametrize("later", [0, 1])
def test_slow_items_in_bursts_and_after_waits(arrivals, later):
    rate = rate_after(12, arrivals, itertools.repeat(5), later)
    status = MapStatus(
        1, "f", True, 0, total=620, done=512, failed=0, restored=500, queued=105, rate=rate
    )
    assert describe_map(status) == "f: 512 of 620 items, 0.6 items/s, 3 min left"


def test_the_first_result_is_enough():
    assert Pace().rate(0, [0, 0, 0], 4, held_back=False) is None
    assert rate_after(1, (0, 0, 0), itertools.repeat(5)) == pytest.approx(0.6)


@pytest.mark.parametrize("done", [20, 500])
def test_workers_that_are_stuck_do_not_count(done):
    durations = itertools.chain([1e9, 1e9], itertools.repeat(5))
    assert rate_after(done, (0, 0, 0), durations) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize(("before", "after"), [(5, 20), (0.5, 0.1)])
def test_the_rate_follows_a_change(before, after):
    durations = itertools.chain([before] * 1000, itertools.repeat(after))
    assert rate_after(2000, (0, 0, 0), durations) == pytest.approx(3 / after, rel=0.05)


def test_a_slow_reader_sets_the_pace():
    pace = Pace()
    for count in range(1, 31):
        pace.batch_ended(count, 2, 30 * count)
    assert pace.rate(30, [], 910, held_back=True) == pytest.approx(1 / 30, rel=0.05)


def test_a_rate_is_given_in_a_unit_that_suits_it():
    said = [describe_pace(rate, None) for rate in (123456.7, 9.99, 0.05, 0.001, 0)]
    assert said == [["123,457 items/s"], ["10 items/s"], ["3 items/min"], ["3.6 items/h"], []]
