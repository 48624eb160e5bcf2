"""The ledger, the policies and the dispatcher together, on a virtual clock.

The simulation itself fails a test if an item ends twice or with another's result, if more jobs
are asked for than the work or the ceiling allows, or if anything is left waiting.
"""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulator.cluster import Conditions
from benchmarks.simulator.maps import BAD_ITEMS, MapPlan
from benchmarks.simulator.run import Simulation
from drmaapool import ItemCrashed, ItemTimeout, Resources, WorkerStartError

DAY = 86400
SHAPES = [Resources(), Resources(gpus=1)]
ERRORS = {
    "raises": RuntimeError,
    "crashes": ItemCrashed,
    "kills its job": ItemCrashed,
    "endless": (ItemTimeout, ItemCrashed),
}


@st.composite
def maps(draw, kinds):
    seconds = draw(st.sampled_from([0.0001, 0.05, 2]))
    items = draw(st.integers(1, 20_000 if seconds < 0.01 else 200))
    bad = st.dictionaries(st.integers(0, items - 1), st.sampled_from(kinds), max_size=3)
    return MapPlan(
        items,
        seconds,
        name=draw(st.sampled_from("fgh")),
        start=draw(st.sampled_from([0, 5, 100])),
        shape=draw(st.sampled_from(SHAPES)),
        retries=draw(st.integers(0, 2)),
        bad=draw(bad),
    )


@st.composite
def scenarios(draw):
    conditions = Conditions(
        workers=draw(st.integers(1, 24)),
        workers_per_job=draw(st.sampled_from([1, 1, 2, 5])),
        queue_wait=draw(st.sampled_from([1, 40])),
        walltime=draw(st.sampled_from([None, 200, 600])),
        between_preemptions=draw(st.sampled_from([math.inf, 1000])),
        between_resets=draw(st.sampled_from([math.inf, 60])),
        no_start=draw(st.integers(0, 1)),
        no_items=draw(st.integers(0, 1)),
        idle_timeout=draw(st.sampled_from([0, 60])),
    )
    kinds = [kind for kind in BAD_ITEMS if conditions.walltime or kind != "endless"]
    return conditions, draw(st.lists(maps(kinds), min_size=1, max_size=4)), draw(st.integers(0, 99))


@settings(max_examples=150)
@given(scenarios())
def test_every_item_ends_once_and_only_bad_ones_fail(scenario):
    conditions, plans, seed = scenario
    for work in Simulation(conditions, plans, seed).run(limit=DAY).maps:
        assert (work.error, work.counts.done) == (None, work.plan.items)
        bad = {index: kind for index, kind in work.plan.bad.items() if kind != "slow"}
        assert set(bad) <= set(work.errors)
        if not conditions.no_items:
            assert set(work.errors) == set(bad)
            assert all(isinstance(work.errors[at], ERRORS[kind]) for at, kind in bad.items())


def test_a_map_takes_little_longer_than_its_items_on_all_workers():
    done = Simulation(Conditions(200, 10, queue_wait=1), [MapPlan(60_000, 1)]).run(DAY)
    assert done.maps[0].ended_at < 1.05 * 300


@pytest.mark.parametrize("names", ["fg", "ff"])
@pytest.mark.parametrize("workers", [1, 2, 9])
def test_maps_that_share_a_pool_take_fair_turns(names, workers):
    plans = [MapPlan(10_000 * workers, 0.01, names[0]), MapPlan(400 * workers, 0.1, names[1], 10)]
    _, second = Simulation(Conditions(workers, queue_wait=1), plans).run(DAY).maps
    # Alone it would take 40 s, and with half the pool 80 s.
    assert 60 < second.ended_at - 10 < 105


@pytest.mark.parametrize(("names", "workers"), [("fgh", 1), ("fghij", 2)])
def test_equal_maps_end_together_however_few_the_workers(names, workers):
    plans = [MapPlan(4000, 0.01, name) for name in names]
    done = Simulation(Conditions(workers, queue_wait=1), plans).run(DAY)
    ends = [work.ended_at for work in done.maps]
    assert min(ends) > 0.9 * max(ends)


@pytest.mark.parametrize(("names", "workers"), [("f", 1), ("f", 50), ("fh", 1), ("fhij", 2)])
def test_a_lone_call_behind_long_maps_waits_for_one_batch(names, workers):
    plans = [MapPlan(100_000 * workers, 0.001, name) for name in names]
    plans.append(MapPlan(1, 0.001, "g", start=49))
    call = Simulation(Conditions(workers, queue_wait=1), plans).run(DAY).maps[-1]
    assert call.ended_at - 50 < 0.3


def test_walltimes_and_broken_connections_make_no_item_run_twice():
    conditions = Conditions(12, 3, walltime=300, between_resets=100)
    done = Simulation(conditions, [MapPlan(2000, 10, declared=True)]).run(DAY)
    assert (done.reruns, done.maps[0].errors) == (0, {})
    assert len(done.cluster.ledger.jobs) > 20


def test_a_host_where_items_fail_is_left_out_after_a_few():
    conditions = Conditions(16, hosts=4, no_items=1, queue_wait=1)
    done = Simulation(conditions, [MapPlan(8000, 3)]).run(DAY)
    assert done.cluster.ever_excluded == {"n0"}
    # Its further chances, of which this map has time for two, cost no item.
    assert done.maps[0].ended_at > 1000
    assert 0 < len(done.maps[0].errors) < 30


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("seconds", [0.05, 3])
@pytest.mark.parametrize("workers", [2, 9])
@pytest.mark.parametrize(
    "bad",
    [
        dict.fromkeys(range(20, 26), "raises"),
        dict.fromkeys(range(20, 120), "raises"),
        dict.fromkeys(range(20, 40), "crashes"),
        dict.fromkeys(range(0, 200, 2), "raises"),
        {19: "slow"} | dict.fromkeys(range(20, 32), "raises"),
    ],
    ids=["six", "a hundred", "crashes", "every other", "beside a slow item"],
)
def test_bad_inputs_in_a_row_exclude_no_host(bad, workers, seconds, retries):
    for seed in range(2):
        conditions = Conditions(workers, hosts=50, queue_wait=0.01)
        done = Simulation(conditions, [MapPlan(200, seconds, retries=retries, bad=bad)], seed)
        assert not done.run(DAY).cluster.ever_excluded
        assert set(done.maps[0].errors) == {at for at, kind in bad.items() if kind != "slow"}


@pytest.mark.parametrize("seed", range(3))
def test_a_function_that_always_fails_does_not_exclude_the_host_that_it_runs_on(seed):
    broken = MapPlan(30, 0.5, "g", start=10, bad=dict.fromkeys(range(30), "raises"))
    conditions = Conditions(2, hosts=50, queue_wait=0.01)
    done = Simulation(conditions, [MapPlan(400, 0.5), broken], seed).run(DAY)
    assert not done.cluster.ever_excluded
    assert [len(work.errors) for work in done.maps] == [0, 30]


@pytest.mark.parametrize("flaky", [0.05, 0.3])
def test_items_that_fail_at_random_on_every_host_exclude_none(flaky):
    conditions = Conditions(8, hosts=4, queue_wait=1, flaky=flaky)
    done = Simulation(conditions, [MapPlan(3000, 1, retries=20)]).run(DAY)
    assert (done.cluster.ever_excluded, done.maps[0].errors) == (set(), {})
    assert done.reruns > 100


@pytest.mark.parametrize(("fault", "host"), [("no_items", "n0"), ("no_start", "n1")])
def test_a_host_that_is_repaired_is_used_again(fault, host):
    conditions = Conditions(8, hosts=2, queue_wait=1, walltime=200, repaired=500, **{fault: 1})
    done = Simulation(conditions, [MapPlan(3000, 5, retries=1)]).run(DAY)
    ledger = done.cluster.ledger
    assert (done.cluster.ever_excluded, ledger.excluded, done.maps[0].errors) == ({host}, {}, {})
    assert any(job.host == host and (job.connected or 0) > 1200 for job in ledger.jobs.values())


def test_a_cluster_where_no_job_starts_is_an_error():
    (work,) = Simulation(Conditions(4, no_start=8), [MapPlan(100, 1)]).run(DAY).maps
    assert isinstance(work.error, WorkerStartError)


def test_a_walltime_that_leaves_no_time_is_an_error():
    (work,) = Simulation(Conditions(2, walltime=2), [MapPlan(100, 10)]).run(DAY).maps
    assert work.error or len(work.errors) == 100
