"""How a pool's ceiling is divided between its sites."""

from drmaapool import Resources
from drmaapool.jobs.scaling import JobLoad, Need
from drmaapool.sites.several.allotment import Offer, UsableJob, allot

SMALL, LARGE = Resources(cpus=1), Resources(cpus=8)


def offer(most, *shapes):
    return Offer(most, {shape: (shape, most) for shape in shapes or [SMALL]})


def jobs(site, count, *, busy=True, workers=1):
    return [UsableJob(site, workers, [SMALL], JobLoad(busy, workers * busy))] * count


def ceilings(waiting, offers, connected=(), ceiling=10):
    needs = {shape: Need(count, 0, ceiling) for shape, count in waiting.items()}
    return [each.ceiling for each in allot(needs, ceiling, offers, connected).values()]


def test_each_job_that_starts_lowers_what_the_other_sites_may_ask_for():
    offers = {"a": offer(100), "b": offer(6)}
    assert ceilings({SMALL: 500}, offers) == [10, 6]
    assert ceilings({SMALL: 500}, offers, jobs("a", 7)) == [10, 3]
    assert ceilings({SMALL: 500}, offers, jobs("a", 7) + jobs("b", 3)) == [7, 3]


def test_of_too_many_jobs_the_idle_ones_go_and_then_the_last():
    offers = {"a": offer(100), "b": offer(100)}
    assert ceilings({SMALL: 500}, offers, jobs("a", 8) + jobs("b", 8)) == [8, 2]
    assert ceilings({SMALL: 500}, offers, jobs("a", 8, busy=False) + jobs("b", 8)) == [2, 8]
    whole = jobs("a", 1, workers=10) + jobs("b", 1, workers=10)
    assert ceilings({SMALL: 500}, offers, whole) == [10, 0]


def test_a_lull_cancels_no_queued_job():
    assert ceilings({SMALL: 0}, {"a": offer(100), "b": offer(100)}) == [10, 10]


def test_a_shape_that_one_site_takes_gets_its_part_from_the_others():
    waiting, full = {SMALL: 500, LARGE: 500}, jobs("a", 10)
    assert ceilings(waiting, {"a": offer(100), "b": offer(100, LARGE)}, full) == [5, 5]
    assert ceilings(waiting, {"a": offer(100), "b": offer(2, LARGE)}, full) == [8, 2]
