"""How many commands a pool costs the batch system. docs/administrators.md rests on these."""

import time

import drmaapool
from tests.jobs.commands import Commands
from tests.routes import SLURM, GridEngine, on
from tests.systems import wait_until


@on(GridEngine("sge", "commands"), SLURM)
def test_connected_jobs_cost_no_commands(route, here, monkeypatch):
    monkeypatch.setattr("drmaapool.jobs.manager._SLOWEST_POLL", 0.2)
    commands = Commands(route.backend, here / "bin", monkeypatch)
    with drmaapool.Pool(2, **route.options) as pool:
        pool.cluster.scale(2)
        pool.cluster.wait_for_workers(2)
        entries = pool.cluster._manager.connected_jobs
        wait_until(lambda: all(entry.limit_known for entry in entries()))
        pool.map(time.sleep, [1, 1])
        before = commands.calls()
        pool.map(time.sleep, [0.01] * 400)
        assert commands.calls() == before
    assert before[commands.submit] == 1
