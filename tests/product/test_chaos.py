import random

import pytest

from benchmarks.chaos.driver import answer
from benchmarks.chaos.faults import SHARES, schedule
from benchmarks.chaos.run import check_results, run
from tests.systems import require


@pytest.mark.timeout(600)
@pytest.mark.parametrize("system", ["slurm", "sge"])
def test_a_map_outlives_every_kind_of_fault(system):
    require(system)
    outcome = run(system, items=3000, faults=len(SHARES), seed=1)
    assert not outcome.problems, "\n".join([*outcome.problems, f"Logs: {outcome.folder}"])
    assert set(outcome.hits) == set(SHARES)
    assert outcome.delivered == 3000


def test_the_seed_fixes_the_schedule():
    plan = schedule(200, random.Random(1))
    assert plan == schedule(200, random.Random(1)) != schedule(200, random.Random(2))
    assert (len(plan), set(plan)) == (200, set(SHARES))


def results(*items, call=0):
    return [(item, answer(item), call) for item in items]


@pytest.mark.parametrize(
    ("lives", "words"),
    [
        ([(False, [*results(0, 1), (2, 0, 0)])], "wrong"),
        ([(False, results(0, 1, 1, 2))], "delivered twice"),
        ([(True, results(0, 2, 1))], "out of order"),
        ([(False, results(0, 1, 2)), (False, results(0, 2))], "missing"),
        ([(False, results(1)), (False, results(0, 1, 2, call=1))], "run again"),
    ],
)
def test_the_check_finds_each_kind_of_bad_result(lives, words):
    (problem,) = check_results(lives, 3)
    assert words in problem


def test_only_what_met_a_full_quota_may_run_again():
    lives = [(False, results(0, 1)), (False, results(0, 1, call=1))]
    (problem,) = check_results(lives, 2, unstored=results(0))
    assert problem.endswith("run again though delivered before: [1]")
