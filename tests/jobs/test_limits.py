"""A site's limits slow the submissions down. Only what can never run is an error."""

from collections import Counter

import pytest

import drmaapool
from tests.jobs.rigs import private_rig
from tests.jobs.work import gated_square, squares
from tests.routes import SGE, SLURM, GridEngine, on
from tests.systems import command, wait_until

SGE_COMMANDS = GridEngine("sge", "commands")


def ids_of(pool):
    return [job.id for job in pool.cluster.jobs()]


@on(SGE, SGE_COMMANDS, SLURM)
def test_an_array_above_the_limit_is_split(route, here):
    settings = {"sge": "max_aj_tasks=3", "slurm": "MaxArraySize=4"}[route.backend]
    with private_rig(route.backend, settings):
        with drmaapool.Pool(7, native=route.hold, **route.options) as pool:
            pool.map_async(abs, range(100))
            wait_until(lambda: len(ids_of(pool)) >= 7)
            ids = ids_of(pool)
            assert len(route.live(ids)) == 7
        wait_until(lambda: not route.live(ids))
    arrays = Counter(job_id.replace("_", ".").partition(".")[0] for job_id in ids)
    assert sorted(arrays.values()) == [1, 3, 3]


@pytest.mark.parametrize(
    "route",
    # Slurm's limits for one user need accounting, which the rig lacks. At its limit for all users
    # sbatch itself waits, and an ended job keeps its place for up to a minute.
    [SGE, SGE_COMMANDS, pytest.param(SLURM, marks=[pytest.mark.slow, pytest.mark.timeout(500)])],
    ids=lambda route: route.name,
    indirect=True,
)
def test_at_the_job_limit_a_map_waits_and_says_why(route, here, caplog):
    # Slurm stops one short of its MaxJobCount.
    settings, words = {
        "sge": ("max_u_jobs=3", ("qsub", "-terse", "-h", "-b", "y", "true")),
        "slurm": ("MaxJobCount=4 MinJobAge=2", ("sbatch", "--parsable", "-H", "--wrap=true")),
    }[route.backend]
    with private_rig(route.backend, settings), drmaapool.Pool(1, **route.options) as pool:
        others = [command(*words).stdout.strip() for _ in range(3)]
        assert len(route.live(others)) == 3
        result = pool.map_async(gated_square, range(10))
        wait_until(lambda: "your job limit is reached" in repr(pool), 150)
        assert not ids_of(pool)
        route.cancel(others[0])
        assert result.get(300) == squares(10)
    assert caplog.text.count("Cannot submit: your job limit is reached") == 1
