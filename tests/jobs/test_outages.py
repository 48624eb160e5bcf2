"""While the batch system is down or talks nonsense, work goes on and no job goes astray."""

import pytest

import drmaapool
from tests.drivers import Driver, helper_of
from tests.jobs.commands import FAULTS, Commands
from tests.jobs.rigs import private_rig
from tests.jobs.work import gated_square, squares
from tests.routes import LOCAL, SGE, SLURM, GridEngine, on
from tests.systems import command, wait_until

SGE_COMMANDS = GridEngine("sge", "commands")


@pytest.fixture
def commands(route, here, monkeypatch):
    commands = Commands(route.backend, here / "bin", monkeypatch)
    yield commands
    commands.mend()


def states(pool):
    return sorted(job.state for job in pool.cluster.jobs())


def release(route, job_id):
    command(*(("qrls",) if route.backend == "sge" else ("scontrol", "release")), job_id)


def one_runs_and_one_waits(route, pool, here):
    """Start a map on a pool of held jobs, and return when it is at item 10."""
    pool.cluster.scale(2)
    first, _ = wait_until(pool.cluster.jobs)
    release(route, first.id)
    result = pool.map_async(gated_square, range(60))
    wait_until((here / "at-10").exists)
    return result


@on(SGE, SLURM)
def test_the_controller_goes_down_and_comes_back(route, here, caplog):
    with private_rig(route.backend, "MessageTimeout=3" if route is SLURM else "") as rig:
        with drmaapool.Pool(2, native=route.hold, **route.options) as pool:
            result = one_runs_and_one_waits(route, pool, here)
            rig("stop-controller")
            wait_until(lambda: "does not answer; work goes on" in caplog.text, 120)
            pool.cluster.scale(3)
            wait_until(lambda: "Cannot submit: the batch system does not" in caplog.text, 120)
            (here / "pass-10").touch()
            wait_until((here / "at-20").exists)
            assert states(pool) == ["pending", "running"]
            rig("start-controller")
            wait_until(lambda: len(pool.cluster.jobs()) == 3, 120)
            (here / "pass-all").touch()
            assert result.get(120) == squares(60)
            assert states(pool) == ["pending", "pending", "running"]
        assert pool.report().retried == 0
        # On Grid Engine a deleted job stays listed until its host has found the new controller.
        listing = ("squeue", "-h") if route is SLURM else ("qstat",)
        wait_until(lambda: not command(*listing).stdout, 120)
        wait_until(lambda: not any((here / "shared").iterdir()))


@on(SGE_COMMANDS, SLURM)
def test_commands_that_fail_hang_or_print_nonsense(route, here, commands, monkeypatch):
    monkeypatch.setattr("drmaapool.jobs.manager._SLOWEST_POLL", 0.5)
    with drmaapool.Pool(2, native=route.hold, **route.options) as pool:
        result = one_runs_and_one_waits(route, pool, here)
        for step, (name, fault) in enumerate(FAULTS.items(), 1):
            commands.sabotage(commands.status, f"echo >> {here}/{name}; {fault}")
            # Two answers without a job would be its end. A third call shows that both were read.
            (calls := here / name).touch()
            needed = 1 if name == "hang" else 3
            wait_until(lambda: len(calls.read_text()) >= needed)  # noqa: B023
            (here / f"pass-{step}0").touch()
            wait_until((here / f"at-{step + 1}0").exists)
            assert states(pool) == ["pending", "running"], name
            commands.mend()
        (here / "pass-all").touch()
        assert result.get(120) == squares(60)
        assert pool.report().retried == 0


@on(SGE_COMMANDS, SLURM)
def test_a_replacement_outlasts_refusals_and_a_cancel_is_repeated(route, here, commands):
    with drmaapool.Pool(1, **route.options) as pool:
        result = pool.map_async(gated_square, range(20))
        wait_until((here / "at-10").exists)
        before = commands.calls()[commands.submit]
        commands.sabotage(commands.submit, FAULTS["fail"])
        route.cancel(pool.cluster.jobs()[0].id)
        wait_until(lambda: commands.calls()[commands.submit] >= before + 4)
        assert "Munge encode failed" in repr(pool)
        (here / "pass-all").touch()
        commands.mend()
        assert result.get(120) == squares(20)
    with drmaapool.Pool(1, native=route.hold, **route.options) as pool:
        pool.map_async(abs, [1])
        (job,) = wait_until(pool.cluster.jobs)
        commands.sabotage(commands.cancel, f'rm "$fault"; {FAULTS["fail"]}')
    wait_until(lambda: not route.is_live(job.id))


@on(SGE_COMMANDS, SLURM)
@pytest.mark.parametrize("answer", ["exit 0", "kill -KILL $PPID; exit"], ids=["mute", "killed"])
def test_a_submission_whose_answer_is_lost_leaves_no_stray(route, here, commands, answer):
    commands.sabotage(commands.submit, f'rm "$fault"; "$real" "$@" > {here}/lost; {answer}')
    with drmaapool.Pool(2, native=route.hold, **route.options) as pool:
        result = pool.map_async(gated_square, range(10))
        jobs = wait_until(pool.cluster.jobs)
        number = int((here / "lost").read_text().partition(".")[0])
        strays = [f"{number}{'.' if route.backend == 'sge' else '_'}{index}" for index in (1, 2)]
        try:
            wait_until(lambda: not route.live(strays))
        finally:
            route.cancel(str(number))
        assert len(route.live([job.id for job in jobs])) == 2
        release(route, jobs[0].id)
        assert result.get(120) == squares(10)


@on(LOCAL, SGE, SLURM)
def test_a_killed_helper_costs_no_job_and_its_successor_cleans_up(route, here):
    script = f"""
        import drmaapool
        from tests.jobs.work import gated_square, squares

        with drmaapool.Pool(1, **{route.options}) as pool:
            assert pool.map(gated_square, range(20)) == squares(20)
            assert len(pool.cluster.jobs()) == 1
            pool.cluster.scale(2)
            pool.cluster.wait_for_workers(2)
            print(*(job.id for job in pool.cluster.jobs()))
    """
    driver = Driver(here, script)
    try:
        driver.wait_for((here / "at-10").exists)
        helper_of(driver.process.pid).kill()
        (here / "pass-all").touch()
        ids = driver.finish().split()
        assert len(ids) == 2
        wait_until(lambda: not route.live(ids) and not driver.processes())
        assert not list((here / "shared").iterdir())
    finally:
        driver.close()


@on(SGE, SLURM)
def test_when_the_drivers_machine_dies_its_jobs_end_by_themselves(route, here):
    script = f"""
        import drmaapool
        from tests.jobs.work import gated_square

        with drmaapool.Pool(2, native="{route.hold}", log_dir="logs", **{route.options}) as pool:
            result = pool.map_async(gated_square, range(20))
            while not (jobs := pool.cluster.jobs()):
                result.wait(0.05)
            print(*(job.id for job in jobs))
            result.get()
    """
    driver, ids = Driver(here, script), []
    try:
        ids = early, late = driver.wait_for(
            lambda: driver.output.endswith("\n") and driver.output.split()
        )
        release(route, early)
        driver.wait_for((here / "at-10").exists)
        driver.die_with_the_machine()
        wait_until(lambda: not route.is_live(early))
        assert route.is_live(late)
        release(route, late)
        wait_until(lambda: not route.is_live(late) and not driver.processes())
        assert "connection to the driver is gone" in (here / f"logs/{early}.log").read_text()
        assert "Connection refused" in (here / f"logs/{late}.log").read_text()
    finally:
        driver.close()
        for job_id in route.live(ids):
            route.cancel(job_id)
